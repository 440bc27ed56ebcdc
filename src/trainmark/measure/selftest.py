"""`selftest`: measures one row after another, each in its own process, within a time budget.

Imports no torch, so that nothing that a row does to the GPU can reach this process.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from trainmark.errors import InputError, RunError
from trainmark.files import make_folder, read_json, write_json
from trainmark.launch.job import spawn
from trainmark.launch.spawn import OutOfTimeError
from trainmark.launch.task import Task
from trainmark.masking import masked
from trainmark.measure.weak_scaling import plan_for
from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import find_platform

if TYPE_CHECKING:
    from trainmark.launch.ranks import JoinedRanks

Variant = Literal["auto", "plain", "compiled"]
Entry = dict[str, Any]
_KIND = "trainmark selftest"
_MOST_VALUABLE_FIRST = ("resnet50", "bert", "maskrcnn")
# A detected GPU would get the largest batch that fits, which no real run gives one GPU.
_LARGEST_BATCH_OF = "DGXH100"
# A row may take all that is left, but for this much for each later row, and never under half.
_RESERVED_S, _LONGEST_ROW_S = 45, 15 * 60
# Less is over before torch has loaded.
_SHORTEST_ROW_S = 8
_CLOSING_S = 3
_FREE_TEXT_KEYS = ("error", "traceback", "why", "profile_error")
_SHORTEST_SECRET = 8
_NO_GPU = (
    "No GPU was found, so the rows are the CPU's. Check nvidia-smi and the container's access to "
    "GPUs, or give --quick to test a CPU."
)


@dataclass(frozen=True)
class SelftestJob(Task[None]):
    """Leaves its findings in files, which outlast a crash."""

    folder: Path
    #: A reading of `time.monotonic`, which all processes of a machine share.
    deadline: float

    @property
    def entry_file(self) -> Path:
        return self.folder / "entry.json"

    @property
    def stack_file(self) -> Path:
        return self.folder / "stack.txt"


class DescribeMachine(SelftestJob):
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> None:
        from trainmark.measure.selftest_jobs import describe_machine, leaving_a_stack

        with leaving_a_stack(self.stack_file, self.deadline):
            describe_machine(plan, ranks, self.entry_file)


class MeasureVariant(SelftestJob):
    def perform(self, plan: Plan, ranks: "JoinedRanks") -> None:
        from trainmark.measure.selftest_jobs import leaving_a_stack, measure_variant

        with leaving_a_stack(self.stack_file, self.deadline):
            measure_variant(plan, ranks, self.entry_file, self.deadline)


class Row(NamedTuple):
    variant: Variant
    plan: Plan

    def describe(self) -> Entry:
        return {
            "benchmark": self.plan.benchmark.name,
            "variant": self.variant,
            "precision": self.plan.precision,
            "model": self.plan.recipe.model,
            "quick": self.plan.options.quick,
            "batch_size": self.plan.batch_size,
        }


def plan_rows(names: Sequence[str] | None, options: Options) -> list[Row]:
    """List the rows, the most valuable first: what a run would choose, its baseline, the rest."""
    if not names:
        known = dict.fromkeys([*_MOST_VALUABLE_FIRST, *builtin_folders()])
        names = [name for name in known if find_benchmark(name).manifest.mlperf_name]
    locators = dict.fromkeys(find_benchmark(name).locator for name in names)
    plans = [_plan_on_one_device(locator, options) for locator in locators]
    rows = {variant: [_row(variant, plan) for plan in plans] for variant in get_args(Variant)}
    paired = [row for pair in zip(rows["auto"], rows["plain"], strict=True) for row in pair]
    in_fp8 = [
        Row("auto", _plan_on_one_device(plan.locator, options.replace(precision="fp8")))
        for plan in plans
        if plan.benchmark.manifest.fp8 and _has_fp8(plan) and not options.precision
    ]
    return [*paired, *in_fp8, *rows["compiled"]]


def _plan_on_one_device(locator: str, options: Options) -> Plan:
    plan = plan_for(locator, options)
    largest = find_platform(_LARGEST_BATCH_OF, plan.benchmark)[1].batch_size
    if options.platform or plan.options.quick or plan.batch_size <= (largest or plan.batch_size):
        return plan
    return plan_for(locator, options.replace(batch_size=largest))


def _has_fp8(plan: Plan) -> bool:
    return not _lack_for(plan.replace(precision="fp8"))


def _lack_for(plan: Plan) -> str:
    """The first sentence of the platform's objection, if it has one."""
    try:
        plan.platform.check_supports(plan.precision, plan.compile)
    except InputError as lack:
        return str(lack).partition(". ")[0] + "."
    return ""


def _row(variant: Variant, plan: Plan) -> Row:
    if variant == "auto":
        return Row(variant, plan)
    is_compiled = variant == "compiled"
    options = plan.options.replace(kernels="plain", compile=is_compiled)
    return Row(variant, plan.replace(options=options, compile=is_compiled, may_compile=False))


def run_selftest(rows: Sequence[Row], minutes: float, deadline: float, options: Options) -> Entry:
    """Rewrite `options.out` after each row. `deadline` is a reading of `time.monotonic`."""
    out, may_use_cpu = _claimed(options.out), options.quick or options.platform
    waiting = {"status": "not run", "error": "The selftest was stopped before this was done."}
    report: Entry = {
        "format_version": 1,
        "kind": _KIND,
        "minutes": minutes,
        "machine": waiting,
        "rows": [row.describe() | waiting for row in rows],
    }

    def save() -> None:
        report["status"] = _status(report)
        write_json(out, report)

    save()
    plain = next(row.plan for row in rows if row.variant == "plain")
    report["machine"] = _in_own_process(DescribeMachine, plain, _limit_s(deadline, len(rows)))
    if plain.platform.accelerator == "cpu" and not may_use_cpu:
        report["machine"] |= {"status": "failed", "error": _NO_GPU}
    save()
    for number, row in enumerate(rows):
        limit_s = _limit_s(deadline, later_rows=len(rows) - number - 1)
        name = f"{row.plan.benchmark.name}, {row.variant}, {row.plan.precision}"
        print(f"Row {number + 1} of {len(rows)}: {name}", file=sys.stderr, flush=True)
        report["rows"][number] = row.describe() | _measured(row, limit_s)
        save()
    return report


def _claimed(out: Path) -> Path:
    """Refuse to replace anything but an empty file or an earlier selftest."""
    out = out.expanduser().resolve()
    if out.exists() and not (out.is_file() and _is_replaceable(out)):
        raise InputError(f"{out} exists, and is not a selftest's file. Give --out a new file name.")
    make_folder(out.parent)
    return out


def _is_replaceable(file: Path) -> bool:
    try:
        stored = read_json(file)
    except InputError:
        return not file.stat().st_size
    return isinstance(stored, dict) and stored.get("kind") == _KIND


def _limit_s(deadline: float, later_rows: int) -> float:
    left_s = deadline - _CLOSING_S - time.monotonic()
    reserved_s = min(left_s / 2, later_rows * _RESERVED_S)
    return min(left_s, _LONGEST_ROW_S, max(left_s - reserved_s, _SHORTEST_ROW_S))


def _measured(row: Row, limit_s: float) -> Entry:
    if lack := _lack_for(row.plan):
        return {"status": "not possible", "error": lack}
    return _in_own_process(MeasureVariant, row.plan, limit_s)


def _in_own_process(job: Callable[[Path, float], SelftestJob], plan: Plan, limit_s: float) -> Entry:
    if limit_s < _SHORTEST_ROW_S:
        return {"status": "not run", "error": "No time was left. Raise --minutes."}
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="trainmark-") as folder:
        task = job(Path(folder), started + limit_s)
        try:
            spawn(task, plan, task.deadline)
            ending = {}
        except OutOfTimeError:
            error = f"It did not end within {limit_s:,.0f} s. Raise --minutes."
            ending = {"status": "timed out", "error": error}
        except (InputError, RunError) as failure:
            if failure.exit_code not in (InputError.exit_code, RunError.exit_code):
                raise  # a signal, which is meant for the whole selftest
            ending = {"status": "failed", "error": str(failure)}
        if ending and task.stack_file.exists() and (stack := task.stack_file.read_text()):
            ending["traceback"] = stack
        entry = _joined(read_json(task.entry_file) if task.entry_file.exists() else {}, ending)
    shown: Entry = without_secrets(entry | {"seconds": round(time.monotonic() - started, 1)})
    return shown


def _joined(written: Entry, bad_ending: Entry) -> Entry:
    """What a process found before it was lost still counts, and wrong values above all."""
    if bad_ending and "samples_per_s" in written:
        return written | {"profile_error": bad_ending["error"]}
    return written | bad_ending | ({"status": "wrong"} if written.get("wrong") else {})


def without_secrets(value: Any, is_free_text: bool = False) -> Any:
    """In errors, put each environment variable's name for its value, and mask addresses."""
    if isinstance(value, dict):
        return {key: without_secrets(item, key in _FREE_TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not (is_free_text and isinstance(value, str)):
        return value
    for name, secret in sorted(os.environ.items(), key=lambda pair: -len(pair[1])):
        if len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, f"${name}")
    return masked(value)


def _status(report: Entry) -> str:
    """`incomplete` means that what was measured held, but that the rest went unchecked."""
    statuses = {entry["status"] for entry in (report["machine"], *report["rows"])}
    if statuses & {"wrong", "failed"}:
        return "failed"
    return "success" if statuses <= {"measured", "not possible"} else "incomplete"
