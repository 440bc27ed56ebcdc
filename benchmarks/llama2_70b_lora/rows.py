"""Defines the rows of tokens that the benchmark trains on and scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The label of a token that the loss leaves out.
UNSCORED = -100


class Rows(NamedTuple):
    """Sequences of one length, as two arrays of the shape (rows, max_length)."""

    input_ids: NDArray[np.int32]
    #: They are not shifted, so position t predicts the label at t + 1.
    labels: NDArray[np.int32]
