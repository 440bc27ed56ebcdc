"""The DALI graph: decode, resize, flip, normalise and pad, on the GPU if there is one."""

from typing import Any, NamedTuple

from trainmark.benchmarks.maskrcnn.batch import SIZE_MULTIPLE
from trainmark.data.images.transform import DEVIATION, MEAN

INPUTS = 3


class Colours(NamedTuple):
    """What a backbone expects of its input."""

    is_bgr: bool
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


CAFFE = Colours(True, (102.9801, 115.9465, 122.7717), (1.0, 1.0, 1.0))
TORCHVISION = Colours(False, MEAN, DEVIATION)


def graph(colours: Colours, on_gpu: bool, encoded: Any, size: Any, flip: Any) -> list[Any]:
    """Return the DALI nodes that make a padded batch of the three inputs."""
    from nvidia.dali import fn, types

    image = fn.decoders.image(
        encoded,
        device="mixed" if on_gpu else "cpu",
        output_type=types.BGR if colours.is_bgr else types.RGB,
        adjust_orientation=False,
    )
    image = fn.resize(image, size=fn.cast(size, dtype=types.FLOAT))
    image = fn.crop_mirror_normalize(
        image, mirror=flip, mean=colours.mean, std=colours.deviation, output_layout="HWC"
    )
    return [fn.pad(image, axes=[0, 1], align=SIZE_MULTIPLE)]
