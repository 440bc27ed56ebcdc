"""Initialises the adapters, and reads those that a run has saved."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from trainmark import InputError, local_rows, local_shard
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama
from trainmark.data.weights.reading import Tensors, read_weights, were_written_by_trainmark

#: The keys of the metadata in which weights and checkpoints name the base that they adapt.
BASE_SOURCE, BASE_FINGERPRINT, BASE_PRECISION = "base_weights", "base_fingerprint", "base_precision"


@torch.no_grad()
def initialise(model: AdaptedLlama, seed: int) -> None:
    """Draw each A uniformly and set each B to 0, as peft does. Any layout draws the same."""
    random = torch.Generator().manual_seed(seed)
    for name, weight in model.adapters.items():
        if ".lora_B." in name:
            local_shard(weight).zero_()
            continue
        bound = 1 / math.sqrt(weight.shape[1])
        drawn = torch.empty(weight.shape).uniform_(-bound, bound, generator=random)
        local_shard(weight).copy_(drawn[local_rows(weight)])


class SavedAdapters(NamedTuple):
    """The final weights of a run, or those of a checkpoint."""

    path: Path
    tensors: Tensors
    #: Where the run found its base, or "" if that was random.
    base_source: str
    base_fingerprint: str
    base_precision: str

    def refuse_other_base(self, fingerprint: str) -> None:
        if fingerprint != self.base_fingerprint:
            origin = f", which lay in {self.base_source}" if self.base_source else ""
            raise InputError(
                f"{self.path} adapts other base weights{origin}. Put those back, or name the "
                "folder of data that holds them with --data."
            )

    @torch.no_grad()
    def load(self, model: AdaptedLlama) -> None:
        shapes = {name: weight.shape for name, weight in model.adapters.items()}
        if shapes != {name: tensor.shape for name, tensor in self.tensors.items()}:
            raise InputError(
                f"The adapters in {self.path} do not fit the model. Set --model and lora_rank to "
                "match them."
            )
        for name, weight in model.adapters.items():
            local_shard(weight).copy_(self.tensors[name][local_rows(weight)])


def read_adapters(path: Path) -> SavedAdapters | None:
    """Return the adapters in a file that a run wrote, or None if it holds something else."""
    # A base model is not read whole, only to find that it is one.
    if path.suffix != ".pt" and not were_written_by_trainmark(path):
        return None
    tensors, metadata = read_weights(path)
    if BASE_FINGERPRINT not in metadata:
        return None
    base = (metadata[key] for key in (BASE_SOURCE, BASE_FINGERPRINT, BASE_PRECISION))
    return SavedAdapters(path, tensors, *base)
