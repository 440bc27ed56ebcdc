"""Saves and restores everything that the rest of a run depends on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainmark.data.weights.torch_files import is_intact, load_torch_file
from trainmark.errors import InputError, RunError
from trainmark.launch.ranks import Ranks
from trainmark.records.run_folder import checkpoint_name, saved_checkpoints
from trainmark.train.checkpoints import files
from trainmark.train.checkpoints.retention import Retention, belongs_to_run
from trainmark.train.clock import Clock
from trainmark.train.parallelism import TrainingState
from trainmark.train.state import RunState
from trainmark.train.trainer import Trainer
from trainmark.wording import counted

FORMAT_VERSION = 1


class Checkpoints:
    """Saves and restores the checkpoints in one folder. All ranks call its methods together.

    A checkpoint is one file, `step_<n>.pt`. A sharded model's tensors lie in a folder beside it,
    which is written first: the checkpoint exists only once that file does. The schedule and the
    position in the data need no saving, since both follow from the step.
    """

    def __init__(self, folder: Path, trainer: Trainer, note: Callable[[str], None]) -> None:
        self._folder, self._trainer, self._note = folder, trainer, note
        self._ranks: Ranks = trainer.workload.ranks
        self._shard_count = trainer.parallelism.weight_shards
        self.retention = Retention(folder, trainer.workload.seed, note)

    def save(self, state: RunState, clock: Clock, required: bool, name: str = "") -> None:
        """Save a checkpoint. If that fails, end the run only if the checkpoint is `required`.

        A checkpoint with a `name` is kept; of the others, only the newest two are.
        """
        ranks, path = self._ranks, self._folder / (name or checkpoint_name(state.step))
        if ranks.from_main(lambda: self._is_saved(path)):
            return
        ranks.from_main(lambda: self.retention.prepare_for(path))
        failure = self._write_together(path, state, clock)
        if isinstance(failure, files.NoRoomError) and ranks.from_main(self.retention.drop_spares):
            failure = self._write_together(path, state, clock)
        if failure is None:
            self.retention.record_saved(path)
            if ranks.is_main:
                self.retention.prune()
            return
        ranks.from_main(lambda: files.remove_unfinished(self._folder))
        if required:
            raise failure
        self._note(str(failure))

    def save_alone(self, state: RunState, clock: Clock) -> None:
        """Save a checkpoint from this rank alone, since the others may be stuck.

        Their generators are not saved, so after a resume they draw new random numbers.
        """
        path = self._folder / checkpoint_name(state.step)
        # A checkpoint that all ranks saved together is better.
        if self._is_saved(path):
            return
        training = self._training_state()
        rank_state = _rank_state(training, self._ranks.device)
        per_rank = [{**rank_state, "cpu_random": None, "gpu_random": None}] * self._ranks.world_size
        per_rank[self._ranks.rank] = rank_state
        contents = self._main_contents(training, per_rank, state, clock)
        self.retention.prepare_for(path)
        failure = files.write_file(path, contents)
        if isinstance(failure, files.NoRoomError) and self.retention.drop_spares():
            failure = files.write_file(path, contents)
        if failure is None:
            self.retention.record_saved(path)
            self.retention.prune()

    def _is_saved(self, path: Path) -> bool:
        return path == self.retention.newest and path.exists()

    def _training_state(self) -> TrainingState:
        trainer = self._trainer
        return trainer.parallelism.give_state(trainer.model, trainer.optimizer)

    def _write_together(self, path: Path, state: RunState, clock: Clock) -> RunError | None:
        """Write any shards and then the main file. All ranks get the same failure, if any."""
        ranks, trainer = self._ranks, self._trainer
        about_shards: dict[str, Any] = {}
        if self._shard_count:
            from trainmark.train.checkpoints.sharded import save_shards

            outcome = save_shards(path, trainer.model, trainer.optimizer, ranks, self._shard_count)
            if isinstance(outcome, RunError):
                return outcome
            about_shards = {"weight_shards": self._shard_count, "index_sha256": outcome}
        training = self._training_state()
        per_rank = ranks.gather_on_main(_rank_state(training, ranks.device))

        def write_main_file() -> RunError | None:
            contents = self._main_contents(training, per_rank, state, clock)
            return files.write_file(path, contents | about_shards)

        return ranks.from_main(write_main_file)

    def _main_contents(
        self, training: TrainingState, per_rank: list[dict[str, Any]], state: RunState, clock: Clock
    ) -> dict[str, Any]:
        elapsed_s, phases_s = clock.settle()
        workload = self._trainer.workload
        return {
            "format_version": FORMAT_VERSION,
            "model": training.model,
            "optimizer": training.optimizer,
            "metadata": workload.weights_metadata(),
            "global_batch_size": workload.recipe.global_batch_size,
            "scaler": self._trainer.scaler.state_dict(),
            "ranks": per_rank,
            "state": state.to_dict(),
            "elapsed_s": elapsed_s,
            "phases_s": phases_s,
        }

    def restore_newest(self, clock: Clock) -> RunState:
        """Restore this run's newest checkpoint that is not damaged."""
        for path in reversed(self._ranks.from_main(lambda: saved_checkpoints(self._folder))):
            outcome = self._restore_if_of_this_run(path, clock)
            if isinstance(outcome, RunState):
                self.retention.newest = path
                return outcome
            self._note(f"{outcome}; falling back to the checkpoint before it.")
        raise InputError(f"{self._folder} holds no whole checkpoint. Start a new run.")

    def restore_from(self, path: Path, clock: Clock) -> RunState:
        """Restore the named checkpoint, which may be another run's."""
        outcome = self._restore(self._read_main_file(path), path, clock)
        if isinstance(outcome, RunState):
            return outcome
        raise InputError(f"{outcome}. Copy the checkpoint again.")

    def _restore_if_of_this_run(self, path: Path, clock: Clock) -> RunState | str:
        if not self._ranks.from_main(lambda: is_intact(path)):
            return f"{path} is damaged"
        contents = self._read_main_file(path)
        if not belongs_to_run(contents, path, self._trainer.workload.seed):
            return f"{path} is damaged, as a part of it is from another step, rank or run"
        return self._restore(contents, path, clock)

    def _read_main_file(self, path: Path) -> dict[str, Any]:
        # The file of a run on one rank holds the whole model, of which a shard needs only a part.
        contents = load_torch_file(path, mmap=bool(self._shard_count))
        if not isinstance(contents, dict) or contents.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{path} is no checkpoint of this trainmark. Upgrade, or name another."
            )
        return contents

    def _restore(self, contents: dict[str, Any], path: Path, clock: Clock) -> RunState | str:
        """Load a checkpoint, and return the run's state, or else what is wrong with its shards."""
        trainer, ranks = self._trainer, self._ranks
        self._check_can_continue(contents, path)
        if self._involves_shards(contents):
            from trainmark.train.checkpoints.sharded import load_in_any_layout

            damage = load_in_any_layout(path, contents, trainer.model, trainer.optimizer)
            if first_damage := next(filter(None, ranks.gather(damage)), None):
                # Or the GPU would hold two sets of it while the next checkpoint is loaded.
                trainer.optimizer.state.clear()
                return first_damage
        else:
            rank_state = contents["ranks"][ranks.rank]
            training = TrainingState(
                model=contents["model"],
                optimizer=contents["optimizer"],
                buffers=rank_state["buffers"],
                optimizer_shard=rank_state["optimizer_shard"],
            )
            trainer.parallelism.take_state(trainer.model, trainer.optimizer, training, path)
        if contents["scaler"]:
            trainer.scaler.load_state_dict(contents["scaler"])
        saved_ranks = len(contents["ranks"])
        if saved_ranks == ranks.world_size:
            self._restore_rank_state(contents["ranks"][ranks.rank])
        clock.carry_over(contents["elapsed_s"], contents["phases_s"])
        state = RunState.from_dict(contents["state"])
        state.extra_device_s += (saved_ranks - ranks.world_size) * contents["elapsed_s"]
        return state

    @torch.no_grad()
    def _restore_rank_state(self, rank_state: dict[str, Any]) -> None:
        """Restore what differs between ranks: their buffers and their random generators."""
        device = self._ranks.device
        for name, buffer in rank_state["buffers"].items():
            self._trainer.model.get_buffer(name).copy_(buffer)
        if rank_state["cpu_random"] is not None:
            torch.set_rng_state(rank_state["cpu_random"])
        if device.type == "cuda" and rank_state["gpu_random"] is not None:
            torch.cuda.set_rng_state(rank_state["gpu_random"], device)

    def _involves_shards(self, contents: dict[str, Any]) -> bool:
        return bool(self._shard_count or contents.get("weight_shards"))

    def _check_can_continue(self, contents: dict[str, Any], path: Path) -> None:
        """Refuse another global batch. Only a sharded model may change its number of ranks."""
        plan = self._trainer.workload.plan
        saved_ranks, saved_batch = len(contents["ranks"]), contents["global_batch_size"]
        was_zero = contents["optimizer"] is None and not contents.get("weight_shards")
        is_zero = self._trainer.parallelism.shards_optimizer and not self._shard_count
        ranks_fit = saved_ranks == plan.world_size or self._involves_shards(contents)
        if not ranks_fit or saved_batch != plan.recipe.global_batch_size or was_zero != is_zero:
            raise InputError(
                f"{path} was saved by {counted(saved_ranks, 'rank')} at a global batch of "
                f"{saved_batch}, {'with' if was_zero else 'without'} ZeRO. "
                "Continue it in the same way."
            )


def _rank_state(training: TrainingState, device: torch.device) -> dict[str, Any]:
    return {
        "buffers": training.buffers,
        "optimizer_shard": training.optimizer_shard,
        "cpu_random": torch.get_rng_state(),
        "gpu_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }
