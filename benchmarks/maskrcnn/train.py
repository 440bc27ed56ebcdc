"""How Mask R-CNN is trained: the starting weights, the optimizer, the losses and evaluation.

The hyperparameters are in benchmark.toml, and the learning-rate schedule is `group_learning_rate`
in recipe.py.
"""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Tunable, Workload
from trainmark.benchmarks.maskrcnn import dali
from trainmark.benchmarks.maskrcnn.batch import Batch, Detections
from trainmark.benchmarks.maskrcnn.data import (
    Dataset,
    Split,
    boxes_only,
    missing_masks,
    open_dataset,
)
from trainmark.benchmarks.maskrcnn.loader import Batches, SceneLoader
from trainmark.benchmarks.maskrcnn.model import Detector
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.benchmarks.maskrcnn.scoring import Results, Scorer, to_results
from trainmark.benchmarks.maskrcnn.synthetic import batches_of_every_shape, synthetic_batch
from trainmark.benchmarks.maskrcnn.weights import Pretrained, read_pretrained
from trainmark.data.extent import Extent
from trainmark.data.prefetch import prefetch
from trainmark.data.weights.reading import load_exactly
from trainmark.errors import InputError
from trainmark.files import replacing
from trainmark.plan.departures import (
    Departure,
    DepartureCode,
)
from trainmark.plan.recipe import Schedule
from trainmark.progress_bar import occasional_lines
from trainmark.train.optimizers import Sgd

_REFERENCE_BACKBONE = "R-50.pkl"
#: As in the reference, biases learn twice as fast, and get no weight decay.
_BIAS_LR_MULTIPLE = 2
#: The most processes that turn predicted masks into run lengths, beside a GPU.
_PASTERS = 12


class MaskRcnn(Workload[MaskRcnnRecipe, Batch]):
    """Mask R-CNN R50-FPN on COCO, trained as the MLPerf reference trains it."""

    auto_tuning = Tunable(operators=True, compile=True)
    output_file_names = ("bbox.json", "segm.json")
    _results: dict[str, Results] | None = None

    def build_model(self) -> nn.Module:
        # Shapes vary from batch to batch, and cuDNN would tune each new one on the clock.
        torch.backends.cudnn.benchmark = False
        source = self._weights_source()
        pretrained = read_pretrained(source) if source else None
        is_caffe = pretrained.is_caffe if pretrained else True
        self._colours = dali.CAFFE if is_caffe else dali.TORCHVISION
        self._known_ids = pretrained.category_ids if pretrained else ()
        model = Detector(self.recipe, is_caffe)
        if pretrained:
            self._load(model, pretrained, source)
        is_reference_backbone = pretrained and is_caffe and pretrained.is_backbone_only
        if not (is_reference_backbone or self.plan.options.quick):
            self.departures.append(
                Departure(
                    DepartureCode.UNOFFICIAL_WEIGHTS,
                    f"the run does not start from the reference's {_REFERENCE_BACKBONE}",
                )
            )
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def _weights_source(self) -> str | Path | None:
        options, data = self.plan.options, self.plan.data
        if options.weights or options.quick or data is None or self.purpose == "measure":
            return options.weights
        if (found := self.plan.starting_weights) and self.recipe.starts_from_pretrained():
            self.note(f"Starting from {found}.")
            return found
        self.note("Starting from a random backbone.")
        return None

    def _load(self, model: Detector, pretrained: Pretrained, source: object) -> None:
        if not pretrained.is_backbone_only:
            load_exactly(model, pretrained.tensors, source)
        elif self.purpose == "evaluate":
            raise InputError(f"{source} is not a Mask R-CNN from trainmark. Name a run folder.")
        else:
            load_exactly(
                model.backbone, pretrained.tensors, source, lambda name: name == "is_caffe"
            )

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {
                "params": [p for p in trained if p.ndim > 1],
                "weight_decay": self.recipe.weight_decay,
            },
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
        ]
        return Sgd(groups, self.recipe.learning_rate, self.recipe.momentum)

    def adjust_optimizer(self, optimizer: Optimizer, step: int, schedule: Schedule) -> float:
        weights, biases = optimizer.param_groups
        weights["lr"] = learning_rate = self.recipe.learning_rate_at(step, schedule)
        biases["lr"] = self.recipe.group_learning_rate(step, _BIAS_LR_MULTIPLE)
        return learning_rate

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, Detector)
        model.compile_pyramid()

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        seed = [number, self.ranks.rank]
        return synthetic_batch(self.recipe, self._colours, batch_size, seed, self.device)

    def extra_warm_up_batches(self) -> Iterator[Batch]:
        """Yield a batch of each usual shape, since cuDNN plans each convolution anew for it."""
        if self.device.type == "cuda":
            size = self.plan.batch_size
            yield from batches_of_every_shape(self.recipe, self._colours, size, self.device)

    def open_data(self) -> DataSummary:
        self.data, summary = self.ranks.from_main(self._index)
        self._known_ids = self.data.category_ids
        if left_out := self.data.left_out:
            listed = ", ".join(
                f"{count:,} {kind.replace('_', ' ')}" for kind, count in left_out.items()
            )
            self.note(f"Left out of training: {listed}.")
        return summary

    def _index(self) -> tuple[Dataset, DataSummary]:
        with_train, recipe = self.purpose != "evaluate", self.recipe
        data, truth = open_dataset(
            self.plan.data,
            recipe.num_classes,
            with_train,
            self._known_ids,
            recipe.crowds_are_instances,
        )
        if data.without_masks and self.purpose == "train" and "mask_ap" in recipe.targets:
            raise InputError(boxes_only(data.without_masks[0]))
        if warning := missing_masks(truth):
            self.note(warning)
        self._scorer = Scorer(truth.document, truth.name)
        summary = DataSummary(
            len(data.train or ()),
            len(data.val),
            data.fingerprint(),
            data.unofficial_because,
            data.left_out,
        )
        return data, summary

    def loader(self, split: Split) -> SceneLoader:
        """Return a loader that resizes the images, and in training flips half of them."""
        return SceneLoader(self, split, self._colours)

    def train_batches(self, first: int) -> Batches:
        assert self.data.train is not None
        return self.loader(self.data.train).training(first)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """Return the sum of the proposal network's two losses and the heads' three."""
        return torch.stack(list(model(batch).values())).sum()

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0)._replace(targets=None))

    def evaluate(self, model: nn.Module) -> Evaluation:
        """Detect objects in each rank's share of the images, and score them all on rank 0."""
        val, found = self.data.val, {}
        report = occasional_lines("Evaluating", self.note)
        with closing(self.loader(val).evaluation()) as batches:
            for batch in batches:
                per_image = zip(batch.indices, batch.sizes, model(batch), strict=True)
                for index, size, detections in per_image:
                    found[index] = Detections(*(part.cpu() for part in detections)), size
                report(len(found), math.ceil(len(val) / self.ranks.world_size))

        def encode(index: int) -> tuple[int, Results, Results]:
            detections, resized = found[index]
            original = tuple(val.sizes[index].tolist())
            boxes, masks = to_results(
                detections, val.ids[index], resized, original, self.data.category_ids
            )
            return index, boxes, masks

        # Pasting masks is mostly Python, so only processes can share it out.
        workers = self.loader_workers(_PASTERS)
        encoded = list(prefetch(encode, list(found), workers if workers > 1 else 0))
        shares = self.ranks.gather_on_main(encoded)
        return self.ranks.from_main(
            lambda: self._score([image for share in shares for image in share])
        )

    def _score(self, images: list[tuple[int, Results, Results]]) -> Evaluation:
        images.sort(key=lambda image: image[0])
        self._results = {
            "bbox": [result for _, boxes, _ in images for result in boxes],
            "segm": [result for _, _, masks in images for result in masks],
        }
        if self.purpose == "evaluate":
            self._write_results()
        metrics = {"box_ap": self._scorer.average_precision(self._results["bbox"], "bbox")}
        if self._scorer.has_masks:
            metrics["mask_ap"] = self._scorer.average_precision(self._results["segm"], "segm")
        return Evaluation(metrics, len(images))

    def _write_results(self) -> None:
        if self.output_folder and self._results:
            for kind, results in self._results.items():
                with replacing(self.output_folder / f"{kind}.json") as partial:
                    partial.write_bytes(msgspec.json.encode(results))

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        self._write_results()
        super().save_weights(model, folder)

    def weights_metadata(self) -> dict[str, str]:
        return {"category_ids": json.dumps(self._known_ids)}

    def stored_samples(self, count: int) -> list[Extent]:
        return self.data.train.images.extents(count) if self.data.train else []
