"""Looks after a run's folder: one writer, room on the disk, and a checkpoint on a bad day."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from trainmark.data.weights.reading import were_written_by_trainmark
from trainmark.errors import InputError
from trainmark.files import free_bytes, write_json
from trainmark.folder_lock import FolderLock
from trainmark.hardware.device import synchronize
from trainmark.launch.failures import Failure
from trainmark.launch.ranks import JoinedRanks
from trainmark.plan.estimates import peak_bytes, saves_periodically
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Footprint
from trainmark.records.reader import read_result
from trainmark.records.run_folder import RunFolder, step_of
from trainmark.records.run_sets import SetPlace
from trainmark.train.checkpoints.manager import Checkpoints
from trainmark.train.clock import Clock
from trainmark.train.observers.events import Observer, Stepped
from trainmark.train.state import RunState
from trainmark.train.trainer import Trainer
from trainmark.wording import counted, format_bytes

_RESERVE_BYTES, _RESERVE_BYTES_PER_RANK = 64 << 10, 1 << 10
#: What a run's end writes into `checkpoints/`.
_WEIGHTS = re.compile(r"(model(-[0-9]{5}-of-[0-9]{5})?|encoder)\.safetensors")
_BESIDE_WEIGHTS = (
    "config.json",
    "model.safetensors.index.json",
    "vocab.txt",
    "tokenizer_config.json",
)


class RunGuard(Observer):
    """Locks a run's folder while it is entered, watches its disk, and saves after a failure."""

    def __init__(
        self, plan: Plan, ranks: JoinedRanks, place: SetPlace | None, used_folder: Path | None
    ) -> None:
        """Guard `used_folder`, which is that of an earlier attempt, or else a new folder."""
        self._plan, self._ranks = plan, ranks
        self._place, self._used_folder = place, used_folder
        self.has_earlier_attempt = used_folder is not None
        self._runs_after = place.runs_after if place and plan.options.runs > 1 else 0
        self._held = ExitStack()
        #: Only rank 0 has one.
        self._lock: FolderLock | None = None

    def __enter__(self) -> Self:
        with ExitStack() as unless_locked:
            unless_locked.push(self._held)
            self.folder = self._ranks.from_main(self._lock_folder)
            unless_locked.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _lock_folder(self) -> RunFolder:
        options, used = self._plan.options, self._used_folder
        folder = RunFolder(used) if used else RunFolder.create_next(options.out)
        self._lock = self._held.enter_context(FolderLock(folder.path))
        if self._place and not used:
            # At once, so that the set finds this folder again if the run is killed in its set-up.
            write_json(folder.set_place, self._place.model_dump())
            write_json(folder.config, self._plan.describe())
        if folder.result.exists():
            earlier = read_result(folder.path)
            # A run without a target has no finish line, so --max-steps may always extend it.
            goes_further = not earlier.targets and (options.max_steps or 0) > earlier.steps
            if earlier.status == "success" and not goes_further:
                raise InputError(f"{folder.path} has already finished. Start a new run.")
        return folder

    def reopen(self, state: RunState, output_files: Iterable[str]) -> None:
        """Keep all that this attempt will write again, except weights that trainmark wrote."""
        checkpoints = self.folder.checkpoints
        weights = [path for path in checkpoints.glob("*") if _WEIGHTS.fullmatch(path.name)]
        others = [path for path in weights if not were_written_by_trainmark(path)]
        others += [checkpoints / name for name in _BESIDE_WEIGHTS]
        others += [self.folder.path / name for name in output_files]
        self.folder.reopen(state.step, state.evaluated_step, others)

    def check_room(self, footprint: Footprint, used_bytes: int) -> None:
        """Refuse a run whose checkpoints will not fit. Its earlier ones free `used_bytes`."""
        more = self._runs_after
        needed = peak_bytes(footprint, 1 + more)
        available = free_bytes(self.folder.checkpoints) + used_bytes
        if available < needed and saves_periodically(self._plan):
            weights = f" and the weights of {counted(more, 'more run')}" if more else ""
            raise InputError(
                f"{self.folder.path.parent} has room for {format_bytes(available)}, but two "
                f"checkpoints{weights} take {format_bytes(needed)}. Free space, or choose another "
                "--out. To train without them, and lose the run if it is killed, give "
                "--set engine.checkpoint_minutes=0 and no --checkpoint-every."
            )

    def discard(self) -> None:
        """Remove the folder of a run that never began, unless others have put files there."""
        self._held.close()
        with suppress(OSError):
            if self._place:
                self.folder.set_place.unlink()
                self.folder.config.unlink()
            self.folder.checkpoints.rmdir()
            self.folder.path.rmdir()

    def reserve_room(self) -> None:
        """Hold some room on the disk, so that a result can be written when the rest is full."""
        self._held.callback(self.give_back_room)
        size = _RESERVE_BYTES + _RESERVE_BYTES_PER_RANK * self._plan.world_size
        with suppress(OSError):
            # Random, or a file system that compresses would reserve nothing.
            self.folder.reserve.write_bytes(os.urandom(size))

    def give_back_room(self) -> None:
        if not self.has_lost_folder:
            with suppress(OSError):
                self.folder.reserve.unlink()

    def stepped(self, step: Stepped) -> None:
        if self._lock:
            self._lock.check()

    @property
    def has_lost_folder(self) -> bool:
        return self._lock is not None and self._lock.was_taken

    @property
    def how_to_resume(self) -> str:
        later = "run" if self._runs_after == 1 else counted(self._runs_after, "run")
        rest = f", and the {later} after it," if self._runs_after else ""
        return f"Continue it{rest} with --resume {shlex.quote(str(self.folder.path))}"

    @property
    def how_to_extend(self) -> str:
        """The advice to resume this run alone, as a longer schedule must not spread to its set."""
        alone = " --runs 1" if self._place else ""
        return f"Continue it with --resume {shlex.quote(str(self.folder.path))}{alone}"

    def rescue(
        self,
        failure: Failure,
        trainer: Trainer,
        checkpoints: Checkpoints,
        state: RunState,
        clock: Clock,
    ) -> None:
        """Save a checkpoint after a failure that left the model intact, and say so in `failure`."""
        if self.has_lost_folder or state.data is None:
            return
        train_samples = state.data.train_samples
        if self._ranks.have_failed_together:
            self._ranks.from_main(lambda: self._restore_folder(train_samples))
            with clock.phase("checkpoint"):
                checkpoints.save(state, clock, required=False)
        elif not trainer.parallelism.shards_optimizer:
            # First, so that a rank whose last step can never finish is not the one to save.
            synchronize(self._ranks.device)
            if not self._ranks.may_rescue():
                return
            self._restore_folder(train_samples)
            with suppress(OSError), clock.phase("checkpoint"):
                checkpoints.save_alone(state, clock)
        failure.args = (f"{failure} {self._describe_saved(checkpoints, state.step)}",)

    def _restore_folder(self, train_samples: int) -> None:
        """Make the folder and its config again, since their removal may be the failure."""
        with suppress(OSError):
            self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
            if self._place and not self.folder.set_place.exists():
                write_json(self.folder.set_place, self._place.model_dump())
            if not self.folder.config.exists():
                write_json(self.folder.config, self._plan.describe(train_samples))

    def _describe_saved(self, checkpoints: Checkpoints, step: int) -> str:
        newest = checkpoints.retention.newest
        if newest is None or not newest.exists():
            return "No checkpoint could be saved, so the run must start again."
        if (saved_step := step_of(newest)) == step:
            return f"Step {step:,} is saved. {self.how_to_resume}"
        return f"Step {step:,} could not be saved, but step {saved_step:,} is. {self.how_to_resume}"
