"""The crops, flips and normalisation that both loaders apply."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MEAN = (0.485 * 255, 0.456 * 255, 0.406 * 255)
DEVIATION = (0.229 * 255, 0.224 * 255, 0.225 * 255)
_ATTEMPTS = 100
_ASPECTS = (3 / 4, 4 / 3)
#: Area and aspect for each attempt; then the crop's two offsets, and the flip.
DRAWS_PER_IMAGE = 2 * _ATTEMPTS + 3


@dataclass(frozen=True)
class Transform:
    """Chooses crops and flips from random numbers that it is given, so both loaders agree."""

    size: int
    #: Evaluation resizes the short side to this, then cuts out the centre.
    eval_resize: int
    min_crop_area: float
    bicubic: bool = False

    def random_crops(
        self, shapes: NDArray[np.int64], draws: NDArray[np.float64]
    ) -> NDArray[np.int32]:
        """Return the top, left, height and width of a crop for each height and width.

        It is the first attempt that fits, or else the whole image.
        """
        shares = self.min_crop_area + (1 - self.min_crop_area) * draws[:, :_ATTEMPTS]
        areas = shapes.prod(axis=1, keepdims=True) * shares
        aspects = _ASPECTS[0] * (_ASPECTS[1] / _ASPECTS[0]) ** draws[:, _ATTEMPTS : 2 * _ATTEMPTS]
        attempts = np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)).round()
        fits = ((attempts >= 1) & (attempts <= shapes[:, None])).all(axis=2)
        chosen = attempts[np.arange(len(shapes)), fits.argmax(axis=1)]
        sizes = np.where(fits.any(axis=1, keepdims=True), chosen, shapes)
        corners = np.floor((shapes - sizes + 1) * draws[:, -3:-1])
        return np.concatenate([corners, sizes], axis=1).astype(np.int32)

    def random_flips(self, draws: NDArray[np.float64]) -> NDArray[np.int32]:
        return (draws[:, -1] < 0.5).astype(np.int32)

    def centre_crops(self, shapes: NDArray[np.int64]) -> NDArray[np.int32]:
        """Return each crop's top and left, and the resized image's height and width.

        They are those of torchvision's `Resize` and `CenterCrop`.
        """
        sizes = shapes * self.eval_resize // shapes.min(axis=1, keepdims=True)
        corners = np.round((sizes - self.size) / 2)
        return np.concatenate([corners, sizes], axis=1).astype(np.int32)
