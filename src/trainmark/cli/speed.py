"""`throughput` and `diagnose`."""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from trainmark import api
from trainmark.cli.arguments import Parser, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.config.launcher import launched_placement
from trainmark.config.plan import Plan
from trainmark.engine.job import execute
from trainmark.errors import InputError
from trainmark.files import make_folder, write_json
from trainmark.observe.progress import format_duration, format_rate
from trainmark.results.published import published_rates
from trainmark.results.result import EXIT_CODES

_SHARED = (
    *("platform", "quick", "data", "nodes", "global-batch-size", "loader", "workers", "compile"),
    *("model", "weights", "seed", "bind-cores", "set", "json"),
)


def _count(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return number


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part.strip().lower()) for part in text.split(",")]


def _configure_throughput(parser: Parser) -> None:
    parser.add_benchmark()
    parser.add_options([*_SHARED, "out", "telemetry", "profile"])
    batch = _list_of(lambda text: text if text == "auto" else _count(1)(text))
    parser.add_argument("--devices", type=_list_of(_count(1)), metavar="N,...", help="on each node")
    parser.add_argument(
        "--precision", type=_list_of(str), metavar="NAME,...", help="fp32, tf32, fp16, bf16"
    )
    parser.add_argument(
        "--batch-size", type=batch, metavar="N|auto,...", help="per device; auto finds the largest"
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


def _throughput(arguments: argparse.Namespace) -> Output:
    counts, precisions, batches = (
        getattr(arguments, key) or [None] for key in ("devices", "precision", "batch_size")
    )
    if arguments.stress and len(counts) * len(precisions) * len(batches) > 1:
        raise InputError("--stress never ends, so it cannot sweep. Give one value for each option.")
    if len(counts) > 1 and launched_placement():
        raise InputError("Under a launcher the ranks are fixed. Sweep --devices without one.")
    if "auto" in batches and arguments.global_batch_size:
        raise InputError("--batch-size auto sets the global batch. Leave out --global-batch-size.")
    # All plans come first, so that a bad value is refused before anything is timed.
    jobs = [
        [
            (_measuring_plan(arguments, count, *rest), rest[1] == "auto")
            for rest in itertools.product(precisions, batches)
        ]
        for count in counts
    ]
    out = jobs[0][0][0].options.out
    if arguments.out or arguments.profile:
        make_folder(out)
    results: list[dict[str, Any]] = []
    for job in jobs:
        results += execute(
            "throughput",
            job[0][0],
            variants=[{"plan": plan.describe(), "auto": auto} for plan, auto in job],
            steps=arguments.steps,
            warmup_steps=arguments.warmup_steps,
            repeats=None if arguments.stress else arguments.repeats,
            command=["trainmark", *arguments.words],
        )
        if results[-1]["status"] == "interrupted":
            break
    for result in results:
        if result["status"] == "success" and not (
            arguments.quick or _changes_the_work(jobs[0][0][0])
        ):
            result["published"] = published_rates(result)
    worst = max(results, key=lambda result: EXIT_CODES[result["status"]])
    values, text = results[0], ""
    if len(results) > 1:
        text = _describe_sweep(
            results, "global_batch_size" if arguments.global_batch_size else "batch_size"
        )
        values = {
            "format_version": 1,
            "benchmark": jobs[0][0][0].benchmark.name,
            "status": worst["status"],
            "runs": results,
        }
    place = launched_placement()
    if arguments.out and not (place and place.rank):
        names = (out / f"throughput_{number}.json" for number in itertools.count())
        write_json(next(name for name in names if not name.exists()), values)
    return Output(
        values, text or _describe(results[0]), EXIT_CODES[worst["status"]], worst["message"]
    )


def _changes_the_work(plan: Plan) -> bool:
    sizes = ("image_size", "max_length", "min_size", "max_size")
    official = plan.benchmark.recipe(quick=False)
    return any(getattr(plan.recipe, key, None) != getattr(official, key, None) for key in sizes)


def _measuring_plan(
    arguments: argparse.Namespace, devices: Any, precision: Any, batch: Any
) -> Plan:
    chosen = {
        "devices": devices,
        "precision": precision,
        "batch_size": None if batch == "auto" else batch,
    }
    plan = api.make_plan(arguments.benchmark, options_of(arguments, scaling="rescale", **chosen))
    if plan.data:
        api.require_data(plan)
    return plan


def _describe(result: dict[str, Any]) -> str:
    unit, times = result["sample_unit"], result["step_time_s"]
    total, each = (format_rate(result[f"samples_per_s{end}"]) for end in ("", "_per_device"))
    slowest = result["ranks"][result["slowest_rank"]]
    rows = [
        (
            "measured",
            "{model}, {precision}, {loader} input, {steps:,} steps".format(**result),
        ),
        (
            "devices",
            f"{result['world_size']} x {result['device_name']}, batch {result['batch_size']} each",
        ),
        (
            "rate",
            f"{total} {unit}/s total, {each} per device",
        ),
        (
            "step time",
            result["steps"]
            and ", ".join(f"{name} {own * 1000:,.1f} ms" for name, own in times.items()),
        ),
        (
            "spread",
            result["spread"]
            and f"{result['spread']:.1%} over {len(result['repeat_samples_per_s'])} repeats",
        ),
        ("slowdown", result["slowdown"] is not None and f"{result['slowdown']:.1%} at worst"),
        ("throttled by", ", ".join(result["throttled_by"])),
        ("arithmetic", f"{result['flops_per_s'] / 1e12:.3g} TFLOP/s total"),
        ("peak memory", f"{result['peak_memory_gb']:.1f} GiB per device"),
        (
            "energy",
            result["energy_j"] and f"{format_rate(result['samples_per_joule'])} {unit} per joule",
        ),
        (
            "slowest rank",
            result["world_size"] > 1 and f"{result['slowest_rank']} on {slowest['host']}",
        ),
        *(("published", _describe_published(entry)) for entry in result.get("published", [])),
    ]
    return table(row for row in rows if row[1])


def _describe_published(entry: dict[str, Any]) -> str:
    return "{samples_per_s:,} total on {gpu} at batch {batch_size} ({source})".format(**entry)


def _describe_sweep(results: list[dict[str, Any]], batch_key: str) -> str:
    """Adds each result's speed-up over the first, and its efficiency against the fewest devices."""
    done = [result for result in results if result["status"] == "success"]
    rows: list[tuple[object, ...]] = [
        (
            "devices",
            "precision",
            "batch",
            "total/s",
            "per device/s",
            "speed-up",
            "efficiency",
            "published",
        )
    ]
    for result in results:
        shape = result["world_size"], result["precision"], result["batch_size"]
        if result["status"] != "success":
            rows.append((*shape, result["status"], "", "", "", result["message"]))
            continue
        alike = [
            own
            for own in done
            if (own["precision"], own[batch_key]) == (shape[1], result[batch_key])
        ]
        fewest = min(alike, key=lambda own: own["world_size"])
        result["speed_up"] = result["samples_per_s"] / done[0]["samples_per_s"]
        result["scaling_efficiency"] = (
            result["samples_per_s_per_device"] / fewest["samples_per_s_per_device"]
        )
        rates = map(format_rate, (result["samples_per_s"], result["samples_per_s_per_device"]))
        others = "; ".join(map(_describe_published, result.get("published", [])))
        rows.append(
            (
                *shape,
                *rates,
                f"{result['speed_up']:.2f}x",
                f"{result['scaling_efficiency']:.0%}",
                others,
            )
        )
    return table(rows)


def _configure_diagnose(parser: Parser) -> None:
    parser.add_benchmark()
    parser.add_options([*_SHARED, "devices", "precision", "batch-size", "scaling", "max-steps"])
    parser.add_argument(
        "--seconds", type=float, default=12, metavar="S", help="for each stage (default: 12)"
    )
    parser.add_argument(
        "--walltime",
        type=float,
        metavar="MINUTES",
        help="of one trial; else from WALLTIME or Slurm",
    )


def _diagnose(arguments: argparse.Namespace) -> Output:
    from trainmark.results.diagnosis import Timings, diagnose

    plan = api.make_plan(arguments.benchmark, options_of(arguments))
    if plan.data:
        api.require_data(plan)
    if not 0 < arguments.seconds < 3600:
        raise InputError("--seconds must be above 0 and below 3,600.")
    recipe = plan.recipe.replace(global_batch_size=plan.batch_size * plan.world_size)
    timings = execute(
        "diagnose", plan.replace(accumulation=1, recipe=recipe), seconds=arguments.seconds
    )
    found = diagnose(plan, Timings(**timings), _wall_limit_s(arguments.walltime, plan))
    unit = plan.benchmark.manifest.sample_unit
    stages = {f"{name} alone": rate for name, rate in found["stage_samples_per_s"].items() if rate}
    rows = [
        *(
            (name, f"{format_rate(rate)} {unit}/s total")
            for name, rate in (stages | {"together": found["samples_per_s"]}).items()
        ),
        ("bottleneck", found["bottleneck"]),
        (
            "forecast",
            format_duration(found["forecast_s"])
            + " for {forecast_steps:,} steps: {forecast_basis}".format(**found),
        ),
        *(("advice", line) for line in found["advice"]),
    ]
    return Output({"format_version": 1, "benchmark": plan.benchmark.name, **found}, table(rows))


def _wall_limit_s(minutes: float | None, plan: Plan) -> float | None:
    if minutes:
        return minutes * 60
    end, whole, trials = (
        os.environ.get(name, "") for name in ("SLURM_JOB_END_TIME", "WALLTIME", "NEXP")
    )
    if end.isdecimal():
        return int(end) - time.time()
    count = int(trials) if trials.isdecimal() and int(trials) else plan.benchmark.manifest.runs
    parts = whole.split(":")
    if not all(part.isdecimal() for part in parts) or len(parts) > 3:
        return None
    # Slurm reads minutes, minutes:seconds, or hours:minutes:seconds.
    units = (3600, 60, 1) if len(parts) == 3 else (60, 1)
    return sum(int(part) * unit for part, unit in zip(parts, units, strict=False)) / count


COMMANDS = (
    Command(
        "throughput",
        "Time training steps, on made-up data or --data",
        _configure_throughput,
        _throughput,
    ),
    Command(
        "diagnose",
        "Name the bottleneck, and forecast the time to train",
        _configure_diagnose,
        _diagnose,
    ),
)
