"""Decides which of a run's checkpoints stay. No other file is ever removed or replaced."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmark.data.weights.torch_files import load_torch_file
from trainmark.files import free_bytes
from trainmark.records.run_folder import saved_checkpoints, step_of
from trainmark.train.checkpoints import files

# The logs go on growing beside a checkpoint.
_MARGIN = 1.02


def belongs_to_run(contents: Any, path: Path, seed: int) -> bool:
    """Return whether the run with this seed saved these contents under this name."""
    state = contents.get("state") if isinstance(contents, dict) else None
    if not isinstance(state, dict):
        return False
    return state.get("seed") == seed and step_of(path) in (None, state.get("step"))


class Retention:
    """Keeps the newest good checkpoint always, and the one before it while there is room.

    Every rank records what was saved, but only one at a time may touch the files.
    """

    def __init__(self, folder: Path, seed: int, note: Callable[[str], None]) -> None:
        self._folder, self._seed, self._note = folder, seed, note
        #: The checkpoint that was last saved or restored.
        self.newest: Path | None = None
        self._previous: Path | None = None
        self._written: set[Path] = set()
        self._was_full = False

    def record_saved(self, path: Path) -> None:
        if step_of(path) is not None:
            self._previous, self.newest = self.newest, path
            self._written.add(path)

    def prepare_for(self, path: Path) -> None:
        """Free the name of a checkpoint that is about to be written, and make room for it."""
        files.remove_unfinished(self._folder)
        if self._is_of_run(path):
            files.remove(path)
        elif os.path.lexists(path):
            aside = files.set_aside(path)
            self._note(f"{path} is no checkpoint of this run, and is kept as {aside.name}.")
        if self._was_full:
            self.drop_spares()
        elif self.newest:
            self.make_room(files.size_on_disk(self.newest))

    def make_room(self, needed_bytes: int) -> None:
        """Remove spare checkpoints until the disk has room for `needed_bytes`."""
        for spare in self._spares():
            if free_bytes(self._folder) < _MARGIN * needed_bytes:
                files.remove(spare)

    def drop_spares(self) -> bool:
        """Remove all but the newest good checkpoint, and return whether there were any others.

        It is called after a write found no room, as under a quota that the free space hides.
        """
        self._was_full = True
        files.remove_unfinished(self._folder)
        spares = self._spares()
        for spare in spares:
            files.remove(spare)
        return bool(spares)

    def prune(self) -> None:
        """Remove all checkpoints but the newest two."""
        for spare in self._spares():
            if spare != self._previous:
                files.remove(spare)

    def remove_written(self) -> None:
        """Remove the checkpoints that this process saved."""
        for path in self._written:
            files.remove(path)

    def reclaimable_bytes(self) -> int:
        """Remove what a killed save left behind, and return the size of the run's checkpoints."""
        files.remove_unfinished(self._folder)
        return sum(map(files.size_on_disk, self._checkpoints()))

    def _checkpoints(self) -> list[Path]:
        return [path for path in saved_checkpoints(self._folder) if self._is_of_run(path)]

    def _spares(self) -> list[Path]:
        """List all but the newest good checkpoint. Later ones are damaged, and come first."""
        spares = [path for path in self._checkpoints() if path != self.newest]
        return sorted(spares, key=lambda path: self.newest is not None and path < self.newest)

    def _is_of_run(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if path in self._written:
            return True
        try:
            return belongs_to_run(load_torch_file(path, device="meta"), path, self._seed)
        except Exception:  # a damaged pickle can raise anything
            return False
