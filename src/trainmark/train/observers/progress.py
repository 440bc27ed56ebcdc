"""Tells the user on standard error how a run is going, and whether it waits for its data."""

import sys
from collections.abc import Callable
from datetime import datetime, timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from trainmark.plan.plan import Plan
from trainmark.train.observers.events import Evaluated, Moment, Observer, RunStart, Stepped
from trainmark.wording import counted, format_duration, format_metrics, format_throughput

_LINE_EVERY_S, _BAR_EVERY_S = 10, 0.25
_YEAR_S = 365 * 86400
# A run is starved if it waits for data for this share of a window of this length.
_STARVED_SHARE, _WINDOW_S = 0.2, 30.0


class StarvationWatch(Observer):
    """Warns, once and early, when a run is waiting for its data."""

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
        self._since = step
        if share > _STARVED_SHARE:
            self._has_said = True
            self._note(
                f"Warning: the run is starved of data: it waited for {share:.0%} of the last "
                f"{seconds:.0f} s. `trainmark diagnose` with the same options says why."
            )


class Progress(Observer):
    """Shows the loss, the throughput and a forecast: a bar on a terminal, lines elsewhere."""

    def __init__(self, plan: Plan, gpu_view: Callable[[], str] = lambda: "") -> None:
        self._plan, self._gpu_view = plan, gpu_view
        self._live: Live | None = None
        self._max_steps = self._target_step = 0
        self._shown_s = -float("inf")
        #: Where this attempt began. Earlier ones may have had another number of ranks.
        self._first_step, self._first_s = 0, 0.0

    def run_started(self, start: RunStart) -> None:
        plan, self._max_steps = self._plan, start.schedule.max_steps
        self._target_step = _target_step(start)
        if start.at.step:
            self._first_step, self._first_s = start.at.step, start.at.elapsed_s
        resumed = f", resumed after step {start.at.step:,}" if start.at.step else ""
        groups, group_size = plan.layout.data_parallel_size, plan.layout.context_parallel_size
        holders = counted(groups, "device")
        if group_size > 1:
            holders = f"{counted(groups, 'group')} of {group_size} devices"
        self.noted(
            f"{plan.benchmark.manifest.title} on {plan.platform.name}: global batch "
            f"{plan.recipe.global_batch_size} = {holders} x "
            f"{plan.batch_size} x {plan.accumulation} accumulation, "
            f"{plan.precision}, {plan.loader} loader, "
            f"seed {start.seed}{resumed}"
        )
        if sys.stderr.isatty():
            console = Console(stderr=True)
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._live.start()

    def stepped(self, step: Stepped) -> None:
        every, quiet_s = self._plan.recipe.engine.report_every, step.at.elapsed_s - self._shown_s
        if every == 0:
            return
        if every:
            is_line_due = step.at.step % every == 0
        else:
            is_line_due = not self._live and quiet_s >= _LINE_EVERY_S
        if is_line_due:
            self._shown_s = step.at.elapsed_s
            self.noted("\n".join([self._describe(step), self._gpu_view()]).strip())
        elif self._live and quiet_s >= _BAR_EVERY_S:
            self._shown_s = step.at.elapsed_s
            text = Text(f"{self._gpu_view()}\n{self._describe(step)}".strip())
            bar = ProgressBar(total=self._last_step(step.at), completed=step.at.step)
            self._live.update(Group(text, bar), refresh=True)

    def _describe(self, step: Stepped) -> str:
        at, unit = step.at, self._plan.benchmark.manifest.sample_unit
        throughput = self._plan.recipe.global_batch_size / self._step_s(at)
        per_device = throughput / self._plan.device_count
        tokens = self._plan.recipe.count_sample_tokens()
        in_tokens = f" ({format_throughput(throughput * tokens)} tokens/s)" if tokens else ""
        return (
            f"step {at.step:,}/{self._max_steps:,}  loss {step.loss:.4g}  "
            f"{format_throughput(throughput)} {unit}/s{in_tokens} total, "
            f"{format_throughput(per_device)} per device  {self._forecast(at)}"
        )

    def _step_s(self, at: Moment) -> float:
        """Return the mean time of a step in this attempt."""
        return (at.elapsed_s - self._first_s) / (at.step - self._first_step)

    def _last_step(self, at: Moment) -> int:
        return self._target_step if at.step <= self._target_step else self._max_steps

    def _forecast(self, at: Moment) -> str:
        last_step = self._last_step(at)
        when = _describe_future(self._step_s(at) * (last_step - at.step))
        if last_step == self._target_step:
            return f"target expected {when}"
        return f"ends {when}"

    def evaluated(self, evaluation: Evaluated) -> None:
        at = evaluation.at
        scores = format_metrics(evaluation.metrics, self._plan.recipe.targets)
        self.noted(f"step {at.step:,}  after {format_duration(at.elapsed_s)}  {scores}")

    def noted(self, message: str) -> None:
        if self._live:
            self._live.console.print(Text(message))
        else:
            print(message, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def _target_step(start: RunStart) -> int:
    """Return the evaluation step at which the target is expected, or 0 if that is unknown."""
    expected = start.expected_steps
    if expected is None or expected == start.schedule.max_steps:
        return 0
    return min(step for step in start.schedule.evaluation_steps if step >= expected)


def _describe_future(seconds: float) -> str:
    if seconds > _YEAR_S:
        return f"in about {counted(round(seconds / _YEAR_S), 'year')}"
    moment = datetime.now() + timedelta(seconds=seconds)
    if seconds < 12 * 3600:
        return f"at about {moment:%H:%M:%S}"
    return f"on {moment:%Y-%m-%d at about %H:%M}"
