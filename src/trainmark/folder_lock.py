"""Allows one writer for a folder, also across the hosts of a shared file system.

Such file systems disagree about locks, so this one is a file that its holder keeps touching.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import SoftFileLease, Timeout

from trainmark.errors import InputError, RunError, explain
from trainmark.processes import is_zombie

LOCK_FILE = ".writer"
#: A lock from another host is dead once it has been seen untouched for this long.
_LEASE_S = 30.0
_TOUCH_EVERY_S = 2.0


class FolderLock:
    """Holds a folder for this process, or refuses with the name of the one that has it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LOCK_FILE
        self._lease = SoftFileLease(
            self._path,
            lease_duration=_LEASE_S,
            heartbeat_interval=_TOUCH_EVERY_S,
            thread_local=False,
        )

    def __enter__(self) -> Self:
        first = self._touched_at()

        def is_alive() -> bool:
            owner = self._lease.owner
            # The library has freed the lock of a dead process on this host, but not a zombie's.
            if owner and owner.hostname == socket.gethostname() and not is_zombie(owner.pid):
                return True
            return self._touched_at() not in (first, None)

        try:
            self._lease.acquire(timeout=2 * _LEASE_S, poll_interval=0.2, cancel_check=is_alive)
        except Timeout:
            owner = self._lease.owner
            who = f"Process {owner.pid} on {owner.hostname}" if owner else "Another process"
            raise InputError(
                f"{who} is still writing {self._folder}. Let it finish, or stop it first."
            ) from None
        except OSError as error:
            raise InputError(explain(error, self._folder)) from None
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):
            self._lease.release()

    @property
    def was_taken(self) -> bool:
        """Whether another process took the lock, having found this one silent for too long."""
        return self._lease.compromise is not None and self._path.exists()

    def check(self) -> None:
        """Raise an error if the lock or its folder has been lost."""
        if self._lease.compromise is None:
            return
        if self.was_taken:
            raise RunError(
                f"Another process has taken over {self._folder} while this one was suspended. "
                "It goes on with the run."
            )
        raise RunError(
            f"{self._folder} was removed, moved or cut off while the run was writing it, so its "
            "log is lost. Leave a run's folder in place until the run has ended."
        )

    def _touched_at(self) -> int | None:
        with suppress(OSError):
            return self._path.stat().st_mtime_ns
        return None
