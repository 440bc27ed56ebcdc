"""Says, once and early, when a run is waiting for its data."""

from collections.abc import Callable

from trainmark.train.observers.events import Observer, Stepped

_WINDOW_S = 30.0
_STARVED_SHARE = 0.2


class StarvationWatch(Observer):
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._since: Stepped | None = None
        self._has_said = False

    def stepped(self, step: Stepped) -> None:
        # The wait for the first batch includes opening the data, so it does not count.
        self._since = self._since or step
        seconds = step.at.elapsed_s - self._since.at.elapsed_s
        if seconds < _WINDOW_S or self._has_said:
            return
        share = (step.data_wait_s - self._since.data_wait_s) / seconds
        self._since, self._has_said = step, share > _STARVED_SHARE
        if self._has_said:
            self._note(
                f"Warning: the run is starved of data: it waited for {share:.0%} of the last "
                f"{seconds:.0f} s. `trainmark diagnose` with the same options says why."
            )
