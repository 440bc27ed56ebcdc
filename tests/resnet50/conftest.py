import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def picture():
    """Return a function that writes a smooth picture, which differs with the seed."""

    def write(path, seed=0, size=(50, 40), mode="RGB", form="JPEG"):
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
        image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
        image.convert(mode).save(path, form)
        return path

    return write


@pytest.fixture
def folders(tmp_path, picture):
    """Write 24 training and 101 validation images in three classes."""
    for split, count in (("train", 24), ("val", 101)):
        for index in range(count):
            name = ("ant", "bee", "cat")[index % 3]
            picture(tmp_path / "set" / split / name / f"{index}.JPEG", index, (40 + index, 45))
    return tmp_path / "set"
