"""The `throughput` command."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

from trainmark import api
from trainmark.cli.arguments import (
    MEASURING_OPTIONS,
    Parser,
    duration_s,
    options_of,
    precision_name,
    share,
)
from trainmark.cli.command import Command, Output, save_on_main
from trainmark.cli.emit import add_emit_options, emit_measuring, wants_emit
from trainmark.cli.throughput_text import describe_failures, describe_sweep
from trainmark.errors import InputError
from trainmark.files import make_folder, with_home
from trainmark.launch.job import placement_for
from trainmark.measure.sweep import Pace, Sweep
from trainmark.measure.sweep_jobs import DEFAULT_TIMEOUT_S, run_sweep
from trainmark.measure.variants import (
    Combination,
    Variant,
    check_rows,
    plan_rows,
    select_benchmarks,
)
from trainmark.plan.benchmarks import builtin_folders
from trainmark.records.result import EXIT_CODES
from trainmark.records.statistics import DEFAULT_TOLERANCE

#: The options that have no meaning for several benchmarks at once.
_FOR_ONE_BENCHMARK = ("data", "loader", "workers", "model", "weights", "stress", "duration")
_DAY_S = 86_400


def _count(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return number


def _node_count(text: str) -> int:
    if "," in text:
        raise argparse.ArgumentTypeError(
            "a job has one number of nodes; `sbatch slurm/accept.sub` sweeps over 1, 2, 4 and more"
        )
    return _count(1)(text)


def _batch_size(text: str) -> int | str:
    return text if text == "auto" else _count(1)(text)


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part.strip().lower()) for part in text.split(",")]


def _configure(parser: Parser) -> None:
    parser.add_argument(
        "benchmark",
        metavar="BENCH,...|all",
        help=f"{', '.join(builtin_folders())}, or a benchmark's folder; several give one table",
    )
    # This command has its own --nodes, which says where to turn for a sweep over nodes.
    shared = [name for name in MEASURING_OPTIONS if name != "nodes"]
    parser.add_options([*shared, "out", "telemetry", "profile"])
    parser.add_argument("--nodes", type=_node_count, metavar="N", help="number of nodes")
    parser.add_argument("--devices", type=_list_of(_count(1)), metavar="N,...", help="on each node")
    parser.add_argument(
        "--precision",
        type=_list_of(precision_name),
        metavar="NAME,...",
        help="fp32, tf32, fp16, bf16, fp8",
    )
    parser.add_argument(
        "--batch-size",
        type=_list_of(_batch_size),
        metavar="N|auto,...",
        help="per device; auto finds the largest",
    )
    parser.add_argument(
        "--steps", type=_count(1), default=30, metavar="N", help="timed steps (default: 30)"
    )
    parser.add_argument(
        "--warmup-steps",
        type=_count(0),
        default=5,
        metavar="N",
        help="untimed steps first (default: 5)",
    )
    parser.add_argument(
        "--repeats",
        type=_count(1),
        default=1,
        metavar="N",
        help="time --steps this often, for a spread",
    )
    parser.add_argument(
        "--stress", action="store_true", help="repeat until stopped, and report any slowdown"
    )
    parser.add_argument(
        "--duration", type=duration_s, metavar="TIME", help="end --stress after, say, 30m or 12h"
    )
    parser.add_argument(
        "--tolerance",
        type=share,
        metavar="SHARE",
        help="exit with 1 for a greater slowdown or straggler (--stress: 0.15)",
    )
    parser.add_argument(
        "--timeout",
        type=duration_s,
        metavar="TIME",
        help="of several rows, end one that trains no batch for so long (default: 30m)",
    )
    add_emit_options(parser)


def _throughput(arguments: argparse.Namespace) -> Output:
    benchmarks, is_all = select_benchmarks(arguments.benchmark)
    if len(benchmarks) > 1:
        _refuse_options_for_one(arguments)
    if wants_emit(arguments):
        model = check_rows(benchmarks, _combinations(arguments)).recipe.model
        return emit_measuring(arguments, _job_minutes(arguments, len(benchmarks)), [model])
    planned = plan_rows(benchmarks, _combinations(arguments))
    if arguments.timeout and sum(map(len, planned)) == 1:
        raise InputError(
            "--timeout lets the next row start, and there is only one. Leave the option out."
        )
    plans = [row.plan for rows in planned for row in rows if isinstance(row, Variant)]
    if plans and plans[0].data:
        api.require_data(plans[0])
    out = with_home(options_of(arguments, devices=None, precision=None, batch_size=None).out)
    if arguments.out or arguments.profile:
        make_folder(out)
    is_stress = _is_stress(arguments)
    repeats = None if is_stress else arguments.repeats
    pace = Pace(arguments.warmup_steps, arguments.steps, repeats, duration_s=arguments.duration)
    command, timeout_s = ["trainmark", *arguments.words], arguments.timeout or DEFAULT_TIMEOUT_S
    sweep = Sweep(run_sweep(planned, pace, command, timeout_s), allows_gaps=is_all)
    if not sweep.rows:
        # If this rank failed, its launcher could kill rank 0 before that has printed the table.
        return Output({}, "")
    if arguments.out:
        save_on_main(out, "throughput", sweep.to_json())
    faults = sweep.faults(arguments.tolerance or DEFAULT_TOLERANCE)
    exit_code = EXIT_CODES[sweep.status]
    if faults and (is_stress or arguments.tolerance):
        exit_code = exit_code or EXIT_CODES["failed"]
    complaint = " ".join([describe_failures(sweep), *faults]).strip()
    return Output(sweep.to_json(), describe_sweep(sweep), exit_code, complaint)


def _job_minutes(arguments: argparse.Namespace, benchmarks: int) -> float:
    """Return the time limit of an emitted job. One that stresses without an end gets a day."""
    rows = benchmarks * len(_combinations(arguments))
    stress_s: float = arguments.duration or (_DAY_S if arguments.stress else 0)
    return (rows * DEFAULT_TIMEOUT_S + stress_s) / 60


def _is_stress(arguments: argparse.Namespace) -> bool:
    return bool(arguments.stress or arguments.duration)


def _refuse_options_for_one(arguments: argparse.Namespace) -> None:
    for name in _FOR_ONE_BENCHMARK:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise InputError(
                f"--{name} applies to one benchmark, and several are named. "
                "Measure that one alone, or leave the option out."
            )


def _combinations(arguments: argparse.Namespace) -> list[Combination]:
    """Return the options of each row that one benchmark gets."""
    counts = arguments.devices or [None]
    precisions = arguments.precision or [None]
    batches = arguments.batch_size or [None]
    if _is_stress(arguments) and len(counts) * len(precisions) * len(batches) > 1:
        raise InputError("--stress never ends, so it cannot sweep. Give one value for each option.")
    if len(counts) > 1 and (placement := placement_for(None)) and placement.local_size > 1:
        raise InputError(
            "The launcher has fixed the ranks. To sweep --devices, start one process on each node."
        )
    if "auto" in batches and arguments.global_batch_size:
        raise InputError("--batch-size auto sets the global batch. Leave out --global-batch-size.")
    combinations = []
    for count, precision, batch in itertools.product(counts, precisions, batches):
        size = None if batch == "auto" else batch
        chosen = {"devices": count, "precision": precision, "batch_size": size}
        options = options_of(arguments, scaling="rescale", **chosen)
        combinations.append(Combination(options, finds_batch=batch == "auto"))
    return combinations


COMMANDS = (
    Command(
        "throughput",
        "Time training steps with no data, and forecast the time to train",
        _configure,
        _throughput,
    ),
)
