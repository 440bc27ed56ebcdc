"""Saves and restores everything that the rest of a run depends on."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainmark.engine.clock import Clock
from trainmark.engine.ranks import Ranks
from trainmark.engine.state import RunState
from trainmark.engine.trainer import Trainer
from trainmark.engine.weights import load_torch_file
from trainmark.errors import InputError, RunError
from trainmark.files import replacing

FORMAT_VERSION = 1
_KEPT = 2


class Checkpoints:
    """The schedule and the position in the data need no saving: both follow from the step."""

    def __init__(self, folder: Path, ranks: Ranks, note: Callable[[str], None]) -> None:
        self._folder, self._ranks, self._note = folder, ranks, note

    def save(self, trainer: Trainer, state: RunState, clock: Clock, required: bool) -> None:
        """A periodic save that fails costs nothing yet, so only a `required` one ends the run."""
        per_rank = self._ranks.gather(_rank_state(trainer))
        if not self._ranks.is_main:
            return
        elapsed_s, phases_s = clock.settle()
        contents = {
            "format_version": FORMAT_VERSION,
            "model": trainer.model.state_dict(),
            "optimizer": trainer.optimizer.state_dict(),
            "scaler": trainer.scaler.state_dict(),
            "ranks": per_rank,
            "state": state.to_dict(),
            "elapsed_s": elapsed_s,
            "phases_s": phases_s,
        }
        path = self._folder / f"step_{state.step:09d}.pt"
        try:
            with replacing(path) as partial, partial.open("wb") as file:
                torch.save(contents, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            message = f"Cannot write {path}: {cause}. Earlier checkpoints are whole; free space."
            if required:
                raise RunError(message) from None
            self._note(message)
            return
        for old in [item for item in self._saved() if item <= path][:-_KEPT]:
            old.unlink()

    def restore(self, trainer: Trainer, clock: Clock) -> RunState:
        path = self._ranks.from_main(self._newest_whole)
        contents = load_torch_file(path)
        if contents.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer trainmark. Upgrade to read it.")
        own = contents["ranks"][self._ranks.rank]
        trainer.model.load_state_dict({**contents["model"], **own["buffers"]})
        trainer.optimizer.load_state_dict(contents["optimizer"])
        trainer.scaler.load_state_dict(contents["scaler"])
        torch.set_rng_state(own["cpu_random"])
        if self._ranks.device.type == "cuda" and own["gpu_random"] is not None:
            torch.cuda.set_rng_state(own["gpu_random"], self._ranks.device)
        clock.carry_over(contents["elapsed_s"], contents["phases_s"])
        return RunState.from_dict(contents["state"])

    def _saved(self) -> list[Path]:
        return saved_checkpoints(self._folder)

    def _newest_whole(self) -> Path:
        for path in reversed(self._saved()):
            if _is_whole(path):
                return path
            self._note(f"{path} is damaged; falling back to the checkpoint before it.")
        raise InputError(
            f"{self._folder} holds no whole checkpoint. Start a new run, "
            "with --checkpoint-every if it may be killed without warning."
        )


def saved_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step_*.pt"))


def _rank_state(trainer: Trainer) -> dict[str, Any]:
    device, saved = trainer.workload.device, trainer.model.state_dict()
    buffers = {name: value.cpu() for name, value in trainer.model.named_buffers() if name in saved}
    return {
        "buffers": buffers,
        "cpu_random": torch.get_rng_state(),
        "gpu_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _is_whole(path: Path) -> bool:
    """`torch.load` ignores the archive's checksums, so it would accept flipped bytes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return False
