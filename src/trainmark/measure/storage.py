"""Times cold reads of training samples."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trainmark.data.extent import Extent
from trainmark.files import evict


def read_cold(extents: Sequence[Extent], readers: int, seconds: float) -> tuple[float, float]:
    """Samples and bytes a second, with as many reads at once as the loader makes."""
    for path in {extent.path for extent in extents}:
        evict(path)
    started = time.perf_counter()

    def read(extent: Extent) -> tuple[float, int]:
        if time.perf_counter() - started > seconds:
            return 0, 0
        with open(extent.path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(extent.offset)
            return extent.samples, len(file.read(extent.length))

    with ThreadPoolExecutor(readers) as pool:
        samples, sizes = zip(*pool.map(read, extents), strict=True)
    elapsed = time.perf_counter() - started
    return sum(samples) / elapsed, sum(sizes) / elapsed
