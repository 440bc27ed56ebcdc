import json

import pytest
from small_models import SMALL


@pytest.fixture
def config(tmp_path):
    """Writes a small model's config.json into a folder of its own, and returns the file."""

    def write(family, folder=None, **changes):
        path = tmp_path / (folder or family) / "config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"model_type": family, **SMALL.get(family, {}), **changes}))
        return path

    return write
