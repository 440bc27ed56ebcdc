"""What Mask R-CNN gives the loop."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from trainmark.benchmarks.maskrcnn import dali
from trainmark.benchmarks.maskrcnn.batch import Batch, Detections
from trainmark.benchmarks.maskrcnn.data import Dataset, boxes_only, missing_masks, open_dataset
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
from trainmark.plan.recipe import Schedule
from trainmark.progress_bar import occasional_lines
from trainmark.train.optimizers import Sgd
from trainmark.train.workload import DataSummary, Evaluation, Tunable, Workload

_REFERENCE_BACKBONE = "R-50.pkl"
_BIAS_RATE_MULTIPLE = 2
_PASTERS = 12


class MaskRcnn(Workload[MaskRcnnRecipe, Batch]):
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
        if not (
            self.plan.options.quick or (pretrained and is_caffe and pretrained.is_backbone_only)
        ):
            self.departures.append(
                f"the run does not start from the reference's {_REFERENCE_BACKBONE}"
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
        weights["lr"] = rate = self.recipe.group_rate(step, 1)
        biases["lr"] = self.recipe.group_rate(step, _BIAS_RATE_MULTIPLE)
        return rate

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, Detector)
        model.compile_pyramid()

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        seed = [number, self.ranks.rank]
        return synthetic_batch(self.recipe, self._colours, batch_size, seed, self.device)

    def extra_warm_up_batches(self) -> Iterator[Batch]:
        """cuDNN plans each convolution anew for each shape."""
        if self.device.type == "cuda":
            size = self.plan.batch_size
            yield from batches_of_every_shape(self.recipe, self._colours, size, self.device)

    def open_data(self) -> DataSummary:
        self._data, summary = self.ranks.from_main(self._index)
        self._known_ids = self._data.category_ids
        if left_out := self._data.left_out:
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
        sizes = len(data.train or ()), len(data.val)
        return data, DataSummary(*sizes, data.fingerprint(), data.unofficial_because, data.left_out)

    def train_batches(self, first: int) -> Batches:
        assert self._data.train is not None
        return SceneLoader(self, self._data.train, self._colours).training(first)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.stack(list(model(batch).values())).sum()

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0)._replace(targets=None))

    def evaluate(self, model: nn.Module) -> Evaluation:
        val, found = self._data.val, {}
        report = occasional_lines("Evaluating", self.note)
        with closing(SceneLoader(self, val, self._colours).evaluation()) as batches:
            for batch in batches:
                for index, size, own in zip(batch.indices, batch.sizes, model(batch), strict=True):
                    found[index] = Detections(*(part.cpu() for part in own)), size
                report(len(found), math.ceil(len(val) / self.ranks.world_size))

        def encode(index: int) -> tuple[int, Results, Results]:
            (detections, resized), original = found[index], tuple(val.sizes[index].tolist())
            image = val.ids[index], resized, original
            return index, *to_results(detections, *image, self._data.category_ids)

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
        return self._data.train.images.extents(count) if self._data.train else []
