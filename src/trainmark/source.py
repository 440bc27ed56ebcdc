"""Where trainmark's own code lies, and a digest that tells one state of it from another."""

import functools
import hashlib
from importlib import resources
from pathlib import Path

#: These lie inside the package in a wheel, and beside `src/` in a checkout.
BUNDLED = ("benchmarks", "platforms", "slurm", "containers")
PACKAGE = Path(__file__).parent


def bundled_folders() -> dict[str, Path]:
    root = Path(str(resources.files("trainmark.benchmarks"))).resolve().parent
    return {name: root / name for name in BUNDLED}


@functools.cache
def source_digest() -> str:
    """Hash the Python files, alike in a wheel and in a checkout.

    Configs and launch scripts are left out: sites edit them, and a run stores what they gave it.
    """
    files = {
        path.relative_to(PACKAGE): path
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in BUNDLED
    }
    for folder in bundled_folders().values():
        files |= {path.relative_to(folder.parent): path for path in folder.rglob("*.py")}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        if not any(part.startswith(".") for part in name.parts):
            digest.update(f"{name}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
