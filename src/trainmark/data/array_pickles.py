"""Reads pickles of NumPy arrays without executing anything that they name."""

import pickle
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainmark.errors import InputError

_NUMBER_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_OBJECT_TYPE = "O8"


class PickledArray:
    """Stands in for NumPy's own unpickling, which trusts the file's account of its memory."""

    #: The contents of an array of numbers.
    array: NDArray[Any]
    #: The contents of an array of objects, in one list.
    objects: list[Any]

    def __init__(self, *ignored: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        if kind.dtype.hasobject:
            self.objects = list(data)
            return
        raw = data.encode("latin1") if isinstance(data, str) else data
        self.array = np.frombuffer(raw, kind.dtype).reshape(shape, order="F" if is_fortran else "C")


class _PickledType:
    def __init__(self, code: str, *flags: Any) -> None:
        if code not in (*_NUMBER_TYPES, _OBJECT_TYPE):
            raise pickle.UnpicklingError(f"an array of type {code}")
        self.dtype = np.dtype(object if code == _OBJECT_TYPE else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArraysOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes], fix: str) -> None:
        super().__init__(file, encoding="latin1")
        self._fix = fix

    def find_class(self, module: str, name: str) -> Any:
        admitted = {
            ("numpy", "_reconstruct"): PickledArray,
            ("numpy", "ndarray"): PickledArray,
            ("numpy", "dtype"): _PickledType,
            # How Python 3 writes bytes in the old protocols.
            ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
        }
        if found := admitted.get((module.partition(".")[0], name)):
            return found
        raise InputError(
            f"The pickle asks for {module}.{name}, which could execute code. "
            f"Only arrays are admitted: {self._fix}."
        )


def unpickle_arrays(file: IO[bytes], fix: str) -> Any:
    """Return Python's plain values, with a `PickledArray` for each array.

    Any other class is an `InputError` that ends with `fix`. A damaged file may raise anything.
    """
    return _ArraysOnly(file, fix).load()
