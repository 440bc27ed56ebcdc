import json
import tarfile

import pytest

from record_release import ARCHIVES, RECORDED_IN, release_name


@pytest.fixture(params=ARCHIVES, ids=release_name)
def release(request, cli, tmp_path):
    """What a release promised. The files that it wrote lie in the current folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for config in tmp_path.glob("runs/*/run_0/config.json"):
        config.write_text(config.read_text().replace(str(RECORDED_IN), str(tmp_path)))
    return json.loads((tmp_path / "expected.json").read_text())
