"""Saves and restores everything that the rest of a run depends on."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainmark.data.weights.torch_files import load_torch_file
from trainmark.errors import InputError, RunError
from trainmark.launch.ranks import Ranks
from trainmark.plan.checkpoint_names import checkpoint_name, saved_checkpoints
from trainmark.train.checkpoints import files as files
from trainmark.train.checkpoints.retention import Retention, belongs_to_run
from trainmark.train.clock import Clock
from trainmark.train.parallelism import TrainingState
from trainmark.train.state import RunState
from trainmark.train.trainer import Trainer
from trainmark.wording import counted

FORMAT_VERSION = 1


class Checkpoints:
    """The schedule and the position in the data need no saving: both follow from the step."""

    def __init__(self, folder: Path, trainer: Trainer, note: Callable[[str], None]) -> None:
        self._folder, self._trainer, self._note = folder, trainer, note
        self._ranks: Ranks = trainer.workload.ranks
        self._shards = trainer.parallelism.weight_shards
        self.retention = Retention(folder, trainer.workload.seed, note)

    def save(self, state: RunState, clock: Clock, required: bool, name: str = "") -> None:
        """A periodic save that fails costs nothing yet, so only a `required` one ends the run.

        A checkpoint with a `name` is kept; of the others, only the newest two.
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
        """Without the other ranks, which may be stuck. They will draw new random numbers."""
        path = self._folder / checkpoint_name(state.step)
        # One that all ranks saved together is the better.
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
        """The ranks of the first copy write shards, before the main file says that all is there."""
        ranks, training, failure = self._ranks, self._training_state(), None
        sharding: dict[str, Any] = {}
        if self._shards:
            # It tells this save from any other, even of the same step, run or seed.
            save_id = ranks.from_main(lambda: secrets.token_hex(8))
            sharding = {"weight_shards": self._shards, "save_id": save_id}
            label = _shard_label(save_id, state.seed, state.step, ranks.rank)
            if ranks.rank < self._shards:
                shard = {"label": label, "tensors": training.optimizer_shard}
                failure = files.write_file(files.shard_file(path, ranks.rank), shard)
            training = training._replace(optimizer_shard=None)
        gathered = ranks.gather_on_main((_rank_state(training, ranks.device), failure))

        def write_main_file() -> RunError | None:
            per_rank, failures = zip(*gathered, strict=True)
            first_failure: RunError | None = next(filter(None, failures), None)
            contents = self._main_contents(training, list(per_rank), state, clock) | sharding
            return first_failure or files.write_file(path, contents)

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
        ranks = self._ranks
        for path in reversed(ranks.from_main(lambda: saved_checkpoints(self._folder))):
            parts = [path] * ranks.is_main
            parts += [files.shard_file(path, ranks.rank)] * (ranks.rank < self._shards)
            if all(ranks.gather(all(map(files.is_whole, parts)))):
                contents = _read_main_file(path)
                is_ours = belongs_to_run(contents, path, self._trainer.workload.seed)
                if is_ours and (state := self._restore(contents, path, clock)):
                    self.retention.newest = path
                    return state
                cause = "is damaged, as a part of it is from another step, rank or run"
            else:
                cause = "is damaged"
            self._note(f"{path} {cause}; falling back to the checkpoint before it.")
        raise InputError(f"{self._folder} holds no whole checkpoint. Start a new run.")

    def restore_from(self, path: Path, clock: Clock) -> RunState:
        if state := self._restore(_read_main_file(path), path, clock):
            return state
        raise InputError(f"{path} has a shard from another step, rank or run. Copy it again.")

    def _restore(self, contents: dict[str, Any], path: Path, clock: Clock) -> RunState | None:
        """None if a shard does not belong to the main file."""
        trainer = self._trainer
        _check_fits(contents, trainer, path)
        rank_state = contents["ranks"][self._ranks.rank]
        shard = self._read_shard(contents, path) if self._shards else rank_state["optimizer_shard"]
        if self._shards and shard is None:
            return None
        training = TrainingState(
            contents["model"], contents["optimizer"], rank_state["buffers"], shard
        )
        trainer.parallelism.take_state(trainer.model, trainer.optimizer, training, path)
        if contents["scaler"]:
            trainer.scaler.load_state_dict(contents["scaler"])
        if rank_state["cpu_random"] is not None:
            torch.set_rng_state(rank_state["cpu_random"])
        if self._ranks.device.type == "cuda" and rank_state["gpu_random"] is not None:
            torch.cuda.set_rng_state(rank_state["gpu_random"], self._ranks.device)
        clock.carry_over(contents["elapsed_s"], contents["phases_s"])
        return RunState.from_dict(contents["state"])

    def _read_shard(self, contents: dict[str, Any], path: Path) -> dict[str, Any] | None:
        """This rank's tensors. None on all ranks if any rank's shard is a foreign one."""
        number, state = self._ranks.rank % self._shards, contents["state"]
        shard: dict[str, Any] = load_torch_file(files.shard_file(path, number))
        if "save_id" not in contents:
            return shard if self._are_of_one_step(shard) else None
        label = _shard_label(contents["save_id"], state["seed"], state["step"], number)
        return shard["tensors"] if all(self._ranks.gather(shard.get("label") == label)) else None

    def _are_of_one_step(self, shard: dict[str, Any]) -> bool:
        """Earlier releases wrote no labels, but the optimizer counts its steps in each shard."""
        counts = [float(tensors.get("step", 0)) for tensors in shard.values()]
        all_counts = self._ranks.gather(None if "label" in shard else counts)
        return None not in all_counts and all(other == counts for other in all_counts)


def _shard_label(save_id: str, seed: int, step: int, rank: int) -> dict[str, Any]:
    return {"save_id": save_id, "seed": seed, "step": step, "rank": rank}


def _read_main_file(path: Path) -> dict[str, Any]:
    contents = load_torch_file(path)
    if not isinstance(contents, dict) or contents.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is no checkpoint of this trainmark. Upgrade, or name another.")
    return contents


def _check_fits(contents: dict[str, Any], trainer: Trainer, path: Path) -> None:
    plan = trainer.workload.plan
    if (shards := contents.get("weight_shards", 0)) != trainer.parallelism.weight_shards:
        raise InputError(
            f"{path} has its weights in {shards or 1} shards. Continue it with as many."
        )
    plan_shape = plan.world_size, plan.recipe.global_batch_size
    ranks, batch = len(contents["ranks"]), contents["global_batch_size"]
    is_sharded = contents["optimizer"] is None
    if (ranks, batch) != plan_shape or is_sharded != trainer.parallelism.shards_optimizer:
        raise InputError(
            f"{path} was saved by {counted(ranks, 'rank')} at a global batch of {batch}, "
            f"{'with' if is_sharded else 'without'} ZeRO. Continue it in the same way."
        )


def _rank_state(training: TrainingState, device: torch.device) -> dict[str, Any]:
    return {
        "buffers": training.buffers,
        "optimizer_shard": training.optimizer_shard,
        "cpu_random": torch.get_rng_state(),
        "gpu_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }
