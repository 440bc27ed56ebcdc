"""`data fetch`: unpacks COCO's archives, and verifies the backbone."""

import zipfile
from pathlib import Path
from typing import Any

from trainmark.plan.plan import Plan
from trainmark.progress_bar import showing_progress

_BACKBONE = "R-50.pkl"
_WANTED = ("train2017/", "val2017/", "annotations/instances_")


def arrange_data(plan: Plan, files: dict[str, Path], scratch: Path, out: Path) -> dict[str, Any]:
    from trainmark.benchmarks.maskrcnn.weights import read_caffe_backbone

    # It has no published checksum, so it is verified by reading it.
    read_caffe_backbone(files[_BACKBONE])
    unpacked = sum(_unzip(path, out) for path in files.values() if path.suffix == ".zip")
    return {"unpacked_files": unpacked}


def _unzip(path: Path, out: Path) -> int:
    with zipfile.ZipFile(path) as archive, showing_progress(f"Unpacking {path.name}") as report:
        names = [name for name in archive.namelist() if name.startswith(_WANTED)]
        names = [name for name in names if not name.endswith("/")]
        for done, name in enumerate(names, start=1):
            archive.extract(name, out)
            report(done, len(names))
    return len(names)
