"""Loads batches of images onto the device, through DALI or through PIL (`--loader torch`).

Both give the same samples, crops and flips.
"""

import itertools
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from trainmark.data.dali import run_graph
from trainmark.data.images import dali
from trainmark.data.images.sets import ImageSet
from trainmark.data.images.transform import DEVIATION, DRAWS_PER_IMAGE, MEAN, Transform
from trainmark.data.prefetch import prefetch, to_device
from trainmark.data.sampling import Indices, SampleOrder, evaluation_batches
from trainmark.plan.plan import Plan


class Seat(Protocol):
    rank: int
    world_size: int
    cores: int


class Consumer(Protocol):
    plan: Plan
    device: torch.device

    @property
    def ranks(self) -> Seat: ...

    def loader_workers(self, on_gpu: int) -> int: ...

    def sample_order(self, train_samples: int) -> SampleOrder: ...


#: The most loader processes beside a GPU: those that read files for DALI, and those that decode.
_READERS, _DECODERS = 6, 16
_DALI_THREADS = 8
#: The random numbers for each image's crop and flip, or None for the centre crop.
Draws = NDArray[np.float64] | None


class EncodedBatch(NamedTuple):
    """A batch of image files for DALI, with the crop and flip of each."""

    indices: Indices
    #: The files, end to end; `starts` has one more entry than there are files.
    data: torch.Tensor
    starts: Indices
    crops: NDArray[np.int32]
    flips: NDArray[np.int32]
    labels: Indices

    def files(self) -> list[NDArray[np.uint8]]:
        return np.split(self.data.numpy(), self.starts[1:-1])


class DecodedBatch(NamedTuple):
    """A batch of cropped images on the host."""

    #: Bytes in the shape batch x height x width x RGB.
    pixels: torch.Tensor
    labels: Indices


def read_encoded(
    images: ImageSet, transform: Transform, indices: Indices, draws: Draws
) -> EncodedBatch:
    """Read one batch for DALI, in a loader process."""
    samples = [images.read(index) for index in indices]
    files, shapes = [], np.empty((len(indices), 2), np.int64)
    for row, (index, (encoded, _)) in enumerate(zip(indices, samples, strict=True)):
        file, shapes[row] = images.for_dali(index, encoded)
        files.append(file)
    if draws is None:
        crops, flips = transform.centre_crops(shapes), np.zeros(len(indices), np.int32)
    else:
        crops, flips = transform.random_crops(shapes, draws), transform.random_flips(draws)
    data = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
    starts = np.cumsum([0, *map(len, files)])
    labels = np.array([label for _, label in samples])
    return EncodedBatch(indices, data, starts, crops, flips, labels)


def read_decoded(
    images: ImageSet, transform: Transform, indices: Indices, draws: Draws
) -> DecodedBatch:
    """Read, decode, crop and flip one batch with PIL, in a loader process."""
    size = transform.size
    resample = Image.Resampling.BICUBIC if transform.bicubic else Image.Resampling.BILINEAR
    pixels, labels = np.empty((len(indices), size, size, 3), np.uint8), np.empty_like(indices)
    for row, index in enumerate(indices):
        encoded, labels[row] = images.read(index)
        image = images.decode(index, encoded)
        shape = np.array([[image.height, image.width]])
        if draws is None:
            top, left, height, width = transform.centre_crops(shape)[0].tolist()
            image = image.resize((width, height), resample)
            image = image.crop((left, top, left + size, top + size))
        else:
            image_draws = draws[row : row + 1]
            top, left, height, width = transform.random_crops(shape, image_draws)[0].tolist()
            image = image.crop((left, top, left + width, top + height))
            image = image.resize((size, size), resample)
            if transform.random_flips(image_draws)[0]:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels[row] = np.asarray(image)
    return DecodedBatch(torch.from_numpy(pixels), labels)


class Batch(NamedTuple):
    """Images and their labels on the device."""

    #: They are normalised, and in channels-last memory.
    images: torch.Tensor
    labels: torch.Tensor


Batches = Generator[Batch, None, None]
#: Gives the images of the batch with this number, and their random numbers.
Choose = Callable[[int], tuple[Indices, Draws]]
#: A benchmark's DALI pipeline. The last argument says whether it augments.
MakePipeline = Callable[[Plan, torch.device, Transform, bool], dali.Pipeline]


class ImageLoader:
    """Gives one rank its batches of a set, with the loader that the plan names."""

    def __init__(
        self,
        workload: Consumer,
        images: ImageSet,
        transform: Transform,
        make_pipeline: MakePipeline,
    ) -> None:
        self._workload, self._images, self._transform = workload, images, transform
        self._make_pipeline = make_pipeline
        self._plan, self._device = workload.plan, workload.device
        self._mean, self._deviation = (
            to_device(torch.tensor(value * transform.size), self._device)
            for value in (MEAN, DEVIATION)
        )

    def training(self, first: int, augment: bool = True) -> Batches:
        """Yield training batches without end, from number `first` on."""
        order = self._workload.sample_order(len(self._images))

        def choose(number: int) -> tuple[Indices, Draws]:
            draws = order.uniforms(number, DRAWS_PER_IMAGE) if augment else None
            return order.indices(number), draws

        return self._load(choose, itertools.count(first), training=augment)

    def evaluation(self) -> Batches:
        """Yield this rank's share of the set once, as centre crops."""
        ranks, size = self._workload.ranks, self._plan.eval_batch_size
        share = evaluation_batches(len(self._images), size, ranks.rank, ranks.world_size)
        if share:
            numbers = range(len(share))
            yield from self._load(lambda number: (share[number], None), numbers, training=False)

    def _load(self, choose: Choose, numbers: Iterable[int], training: bool) -> Batches:
        if self._plan.loader == "dali":
            return self._through_dali(choose, numbers, training)
        return self._through_torch(choose, numbers)

    def _through_dali(self, choose: Choose, numbers: Iterable[int], training: bool) -> Batches:
        plan, images, device = self._plan, self._images, self._device
        encoded = prefetch(
            lambda number: read_encoded(images, self._transform, *choose(number)),
            numbers,
            self._workload.loader_workers(_READERS),
        )

        def name_damaged(batch: EncodedBatch) -> None:
            for index, file in zip(batch.indices, batch.files(), strict=True):
                images.decode(index, file.tobytes())

        pipeline = self._make_pipeline(plan, device, self._transform, training)
        outputs = run_graph(
            pipeline.graph,
            encoded,
            partial(_feed, training),
            dali.inputs(training),
            max(plan.batch_size, plan.eval_batch_size),
            device,
            min(self._workload.ranks.cores, _DALI_THREADS),
            name_damaged,
            pipeline.queue_depth,
        )
        with closing(outputs):
            for batch, (pixels,) in outputs:
                yield self._batch(pixels, batch.labels)

    def _through_torch(self, choose: Choose, numbers: Iterable[int]) -> Batches:
        device = self._device
        decoded = prefetch(
            lambda number: read_decoded(self._images, self._transform, *choose(number)),
            numbers,
            self._workload.loader_workers(_DECODERS),
            pin_memory=device.type == "cuda",
        )
        with closing(decoded):
            for batch in decoded:
                # Bytes cross the bus, a quarter of the size of floats.
                yield self._batch(to_device(batch.pixels, device), batch.labels)

    def _batch(self, pixels: torch.Tensor, labels: Indices) -> Batch:
        """Make a batch of the pixels, and normalise them unless DALI has done so."""
        if pixels.dtype == torch.uint8:
            # Whole rows at a time: broadcasting over just three channels does not vectorise.
            parts: list[Any] = [pixels.flatten(2), self._mean, self._deviation]
            # On a CPU, torch's threads would go on spinning while the loader needs the cores.
            rows, mean, deviation = parts if pixels.is_cuda else [part.numpy() for part in parts]
            rows = rows - mean
            rows /= deviation
            pixels = torch.as_tensor(rows).view(pixels.shape)
        return Batch(pixels.permute(0, 3, 1, 2), to_device(labels, self._device))


def synthetic_images(workload: Consumer, count: int, size: int, classes: int, seed: int) -> Batch:
    """Return random images in the type and memory format that the plan's loader delivers."""
    plan, device = workload.plan, workload.device
    random = torch.Generator(device).manual_seed(seed)
    images = torch.randn((count, size, size, 3), generator=random, device=device)
    labels = torch.randint(classes, (count,), generator=random, device=device)
    half = plan.loader == "dali" and device.type == "cuda" and plan.precision == "fp16"
    return Batch((images.half() if half else images).permute(0, 3, 1, 2), labels)


def _feed(training: bool, batch: EncodedBatch) -> list[Any]:
    """Return the values of a DALI graph's inputs."""
    corners, sizes = (np.ascontiguousarray(half) for half in np.hsplit(batch.crops, 2))
    inputs = [batch.files(), corners, sizes]
    return [*inputs, batch.flips] if training else inputs
