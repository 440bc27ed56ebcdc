"""Judges the class numbers in shards, which do not say what they count."""

from dataclasses import dataclass

import numpy as np

from trainmark.data.images.formats.base import Index
from trainmark.wording import counted

#: A sample of this many labels from a set that has all classes reaches past this share of them.
_TELLING_SAMPLE, _REACHED_SHARE = 200, 0.9


@dataclass(frozen=True)
class Numbering:
    split: str
    #: Rows of a stored number and an ImageNet label, as `ShardSet.stored_labels` gives them.
    labels: Index
    #: The size of the split, of which `labels` may be a sample.
    images: int

    @property
    def is_renumbered(self) -> bool:
        """Whether an ImageNet id shows that the numbers are not ImageNet's labels."""
        numbers, named = self.labels.T
        return bool(((named >= 0) & (numbers != named)).any())

    def warning(self, outputs: int, by_id: bool) -> str | None:
        """`by_id` says that a record's ImageNet id overrides its number."""
        numbers, named = self.labels.T
        if by_id and (named >= 0).all():
            if not self.is_renumbered:
                return None
            return (
                f"The {self.split} shards number their classes in a way of their own, so the "
                "labels are taken from the ImageNet id of each image."
            )
        used = np.unique(numbers[numbers >= 0])
        if len(used) in (0, outputs) or used[-1] >= outputs:
            return None
        if len(numbers) == self.images:
            found = f"use {len(used):,} of the model's {outputs:,} labels, up to {used[-1]:,}"
        elif len(numbers) >= _TELLING_SAMPLE and used[-1] < _REACHED_SHARE * outputs:
            found = (
                f"have no label above {used[-1]:,} in {counted(len(numbers), 'image')} from all "
                f"over them, but the model has {outputs:,} labels"
            )
        else:
            return None
        return (
            f"The {self.split} shards {found}. If they are a subset that was numbered anew, "
            "weights that were trained on other data score about 0 on them. Keep the labels of "
            "the whole set, or train with --set num_classes at the subset's count."
        )
