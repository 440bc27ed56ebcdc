"""The DALI operators from which a benchmark builds its graph, on the GPU if there is one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainmark.data.images.transform import DEVIATION, MEAN, Transform


class Decoding(NamedTuple):
    """The settings of DALI's image decoder. The defaults are DALI's."""

    on_gpu: bool
    hardware_share: float = 0.65
    #: The decoder reserves memory for images of this width and height, instead of growing.
    largest: tuple[int, int] = (0, 0)


class Pipeline(NamedTuple):
    """A benchmark's DALI graph, and how many batches it prepares ahead."""

    #: Takes the nodes that `inputs` counts, and returns the images.
    graph: Callable[..., list[Any]]
    queue_depth: int = 2


def inputs(training: bool) -> int:
    """Return how many inputs a graph has: files, crop corners, sizes and, in training, flips."""
    return 4 if training else 3


def random_crop(
    transform: Transform, decoding: Decoding, encoded: Any, corner: Any, size: Any, flip: Any
) -> Any:
    """Decode only the crop, and resize it. On a GPU, the flip is left to `normalise`."""
    from nvidia.dali import fn, types

    options, side = _decoder_options(decoding), transform.size
    image = fn.decoders.image_slice(encoded, start=corner, shape=size, axes=[0, 1], **options)
    # A negative width flips, at no cost.
    width = side if decoding.on_gpu else fn.cast(side - 2 * side * flip, dtype=types.FLOAT)
    return fn.resize(image, resize_x=width, resize_y=side, interp_type=_interpolation(transform))


def centre_crop(
    transform: Transform, decoding: Decoding, encoded: Any, corner: Any, size: Any
) -> Any:
    """Decode the image, resize it to `size`, and cut out the square at `corner`."""
    from nvidia.dali import fn, types

    image = fn.decoders.image(encoded, **_decoder_options(decoding))
    size = fn.cast(size, dtype=types.FLOAT)
    image = fn.resize(image, size=size, interp_type=_interpolation(transform))
    return fn.slice(image, start=corner, shape=[transform.size] * 2, axes=[0, 1])


def normalise(image: Any, half: bool, flip: Any = 0) -> Any:
    """Normalise and flip on a GPU. On a CPU do nothing, since the loader is faster there."""
    from nvidia.dali import fn, types

    if image.device == "cpu":
        return image
    dtype = types.FLOAT16 if half else types.FLOAT
    return fn.crop_mirror_normalize(
        image, mirror=flip, mean=MEAN, std=DEVIATION, dtype=dtype, output_layout="HWC"
    )


def _decoder_options(decoding: Decoding) -> dict[str, Any]:
    # EXIF rotation is ignored, as in the reference and in torchvision.
    if not decoding.on_gpu:
        return {"device": "cpu", "adjust_orientation": False}
    return {
        "device": "mixed",
        "adjust_orientation": False,
        "hw_decoder_load": decoding.hardware_share,
        "preallocate_width_hint": decoding.largest[0],
        "preallocate_height_hint": decoding.largest[1],
    }


def _interpolation(transform: Transform) -> Any:
    from nvidia.dali import types

    return types.INTERP_CUBIC if transform.bicubic else types.INTERP_LINEAR
