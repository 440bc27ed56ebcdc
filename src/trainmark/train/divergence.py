"""Decides when a run has diverged. All ranks get the same readings, and decide alike."""

import math

from trainmark.train.monitor import Reading
from trainmark.train.tensor_shards import local
from trainmark.train.trainer import Trainer

# At this scale gradients are not being magnified any more, so lowering it further cannot help.
_LOWEST_LOSS_SCALE = 1.0
_SKIPPED_IN_A_ROW = 4


class DivergenceWatch:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._bad_in_a_row = 0

    def seen_in(self, reading: Reading) -> str | None:
        """What happened, and what to try."""
        self._bad_in_a_row = 0 if math.isfinite(reading.loss) else self._bad_in_a_row + 1
        if self._bad_in_a_row and not self._was_harmless():
            return self._explain(f"The loss became {reading.loss}", reading)
        if reading.loss_scale < _LOWEST_LOSS_SCALE:
            return self._explain("Gradients overflow fp16 at every loss scale", reading)
        return None

    def _was_harmless(self) -> bool:
        """Loss scaling skips a step that overflows, but it may spoil a norm's statistics."""
        trainer = self._trainer
        if not trainer.scaler.is_enabled() or self._bad_in_a_row > _SKIPPED_IN_A_ROW:
            return False
        tensors = trainer.model.state_dict().values()
        spoilt = sum(not local(tensor).isfinite().all() for tensor in tensors)
        return not trainer.workload.ranks.sum([spoilt])[0]

    def _explain(self, cause: str, reading: Reading) -> str:
        plan = self._trainer.workload.plan
        precision = ", or --precision bf16 or fp32" if plan.precision == "fp16" else ""
        return (
            f"{cause} at step {reading.step:,}, with learning rate "
            f"{reading.learning_rate:.4g} (base {plan.recipe.learning_rate:g}) and global batch "
            f"{plan.recipe.global_batch_size}. Try a lower --set learning_rate=..., "
            f"or a larger --global-batch-size{precision}."
        )
