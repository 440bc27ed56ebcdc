"""Words what `plan` prints: first what a decision needs, and then the details in groups."""

import textwrap
from collections.abc import Iterable

from trainmark.api import Preview
from trainmark.cli.command import labelled_lines, table, wrapped
from trainmark.plan.catalogue import kind_called
from trainmark.plan.convergence import LIMIT_IN_WORDS
from trainmark.plan.plan import Plan
from trainmark.plan.yardsticks.published import CITATION, PublishedRange, does_published_work
from trainmark.plan.yardsticks.walltime import USUAL_LIMIT_MINUTES
from trainmark.wording import counted, format_estimate, format_value

Rows = list[tuple[str, str]]
_SHOWN_RANGES = 4
#: The recipe's keys that an earlier group shows, or that no reader needs.
_NOT_SETTINGS = (
    "model",
    "targets",
    "global_batch_size",
    "learning_rate",
    "reference_points",
    "default_f1",
    "facts",
    "engine",
)


def alerts(preview: Preview) -> list[str]:
    """Return the obstacles, the warnings and the notes, in that order."""
    return _obstacles(preview) + _notes(preview)


def _obstacles(preview: Preview) -> list[str]:
    return [f"Obstacle: {obstacle}" for obstacle in preview.obstacles]


def _notes(preview: Preview) -> list[str]:
    warnings = [note for note in preview.notes if note.startswith("Warning")]
    return warnings + [f"Note: {note}" for note in preview.notes if note not in warnings]


def describe_plan(preview: Preview) -> str:
    """Return all that `plan` prints without `--json`."""
    plan = preview.plan
    reasons = [f"Not submittable: {departure.sentence}." for departure in preview.departures]
    groups = {
        "Work": _work(plan),
        "Hardware": _hardware(plan),
        "Training": _training(plan),
        "Other settings, which --set changes": _settings(plan),
    }
    parts = [
        "\n".join(_obstacles(preview)),
        _summary(preview),
        "\n".join(_notes(preview) + reasons),
    ]
    parts += [_group(title, table(rows).splitlines()) for title, rows in groups.items() if rows]
    if preview.expected:
        parts.append(f"Basis of the expected time\n{wrapped(preview.expected.basis, '  ')}")
    if preview.published:
        parts.append(_published_group(preview.published))
        parts.append(textwrap.fill(CITATION, 100))
    return "\n\n".join(filter(None, parts))


def _group(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def _summary(preview: Preview) -> str:
    plan, disk, trials = preview.plan, preview.disk_gb, counted(preview.trials, "trial")
    rows = {
        "fits": _fit(plan),
        "expected time": _expected_time(preview),
        "published": _nearest_published(preview),
        "WALLTIME": _walltime(preview),
        "disk": f"{disk:g} GB for {trials}" if disk else "not estimated",
        "scores": preview.watch.words,
    }
    lines = labelled_lines((f"  {label}", text) for label, text in rows.items() if text)
    return wrapped(f"{plan.benchmark.manifest.title} on {_devices(plan)}") + f"\n{lines}"


def _expected_time(preview: Preview) -> str:
    if preview.expected:
        return f"an estimated {format_estimate(preview.expected.minutes)} for one trial"
    plan = preview.plan
    is_unknown = plan.options.platform and not plan.platform.gpu
    if is_unknown and (kind := kind_called(plan.platform.device_name or "")):
        hint = f'If it is the {kind.name}, write gpu = "{kind.name}" in the platform file.'
        return f"{preview.no_yardstick} {hint}"
    return preview.no_yardstick


def _devices(plan: Plan) -> str:
    platform = plan.platform
    if platform.accelerator == "cpu":
        return counted(plan.world_size, "CPU rank")
    name = platform.gpu.name if platform.gpu else platform.device_name
    return f"{plan.device_count:,} x {name}" if name else counted(plan.device_count, "GPU")


def _fit(plan: Plan) -> str:
    needed, there = plan.layout.memory_gb, plan.platform.memory_gb
    if not needed:
        return "not estimated"
    if plan.platform.accelerator == "cpu" or not there:
        return f"not known: it needs an estimated {needed:g} GB on each device"
    answer = "yes" if needed <= there and plan.should_fit(plan.batch_size) else "no"
    return f"{answer}: it needs an estimated {needed:g} GB on each device, of {there:g}"


def _walltime(preview: Preview) -> str:
    minutes, trials = preview.walltime_minutes, counted(preview.trials, "trial")
    text = f"{minutes} minutes for {trials}: {preview.trial_walltime.basis}"
    if minutes <= USUAL_LIMIT_MINUTES:
        return text
    text += ". If your partition allows less, ask for that, as the job requeues itself."
    if preview.plan.benchmark.manifest.mlperf_name:
        text += " A trial that is cut off resumes, but cannot be submitted."
    return text


def _work(plan: Plan) -> Rows:
    manifest = plan.benchmark.manifest
    rows = [
        ("benchmark", f"{manifest.title}, the {'quick' if plan.options.quick else 'full'} recipe"),
        ("rules", f"MLPerf Training {manifest.ruleset}" if manifest.mlperf_name else ""),
        ("model", plan.recipe.model),
        ("target", format_value(plan.recipe.targets)),
        ("data", str(plan.data or "")),
        ("starting weights", _starting_weights(plan)),
    ]
    return [row for row in rows if row[1]]


def _starting_weights(plan: Plan) -> str:
    if plan.options.weights:
        return str(plan.options.weights)
    if not plan.needs_starting_weights:
        return ""
    if plan.starting_weights:
        return str(plan.starting_weights)
    return f"looked for as {plan.starting_weights_name} in the data's folder"


def _hardware(plan: Plan) -> Rows:
    device = "CPU rank" if plan.platform.accelerator == "cpu" else "GPU"
    each = counted(plan.devices * plan.devices_per_rank, device)
    has_config = plan.source == "published" or plan.reference
    return [
        ("platform", plan.platform.name),
        ("size", each if plan.nodes == 1 else f"{counted(plan.nodes, 'node')} with {each} each"),
        ("config", f"{plan.source}: {plan.reference}" if has_config else plan.source),
        ("precision", _precision(plan)),
        ("loader", plan.loader),
        ("kernels", f"{plan.kernels}, with torch.compile" if plan.compile else plan.kernels),
    ]


def _precision(plan: Plan) -> str:
    peak = plan.platform.gpu and plan.platform.gpu.peak_tflops.get(plan.precision)
    return f"{plan.precision}, at a peak of {peak:,g} TFLOP/s per GPU" if peak else plan.precision


def _training(plan: Plan) -> Rows:
    unit, schedule = plan.benchmark.manifest.sample_unit, plan.schedule(plan.recipe.train_samples)
    accumulation = "no gradient accumulation"
    if plan.accumulation > 1:
        accumulation = f"gradient accumulation over {plan.accumulation:,} micro-batches"
    return [
        ("global batch", f"{plan.recipe.global_batch_size:,} {unit}"),
        ("device batch", f"{plan.batch_size:,}, with {accumulation}"),
        ("scaling", plan.scaling),
        ("learning rate", f"{plan.recipe.learning_rate:g}"),
        ("warm-up", counted(schedule.warmup_steps, "step")),
        ("decay", _decay(schedule.decay_steps)),
        ("length", _length(plan, schedule.max_steps)),
        ("checkpoints", _checkpoints(plan)),
    ]


def _decay(steps: int | tuple[int, ...]) -> str:
    if isinstance(steps, int):
        return f"over {counted(steps, 'step')}"
    milestones = [f"{step:,}" for step in steps]
    return f"at step {format_value(milestones)}" if milestones else "none"


def _length(plan: Plan, max_steps: int) -> str:
    length = f"at most {counted(max_steps, 'step')}"
    is_limited = plan.step_limit(plan.recipe.train_samples)
    return f"{length}, which is {LIMIT_IN_WORDS}" if is_limited else length


def _checkpoints(plan: Plan) -> str:
    minutes, steps = plan.recipe.engine.checkpoint_minutes, plan.options.checkpoint_every
    occasions = []
    if steps:
        occasions.append(f"every {counted(steps, 'step')}")
    if minutes:
        occasions.append(f"{minutes:g} minutes after the last")
    return ", ".join([*occasions, "on a signal"])


def _settings(plan: Plan) -> Rows:
    settings = plan.recipe.model_dump(exclude=set(_NOT_SETTINGS))
    for key, value in plan.recipe.engine.model_dump(exclude_defaults=True).items():
        settings[f"engine.{key}"] = value
    return sorted(
        (key, format_value(value)) for key, value in settings.items() if value is not None
    )


def _nearest_published(preview: Preview) -> str:
    plan = preview.plan
    if not preview.published:
        return "none on this kind of GPU" if plan.platform.gpu and does_published_work(plan) else ""
    nearest = preview.published[0]
    if nearest.gpus == plan.device_count:
        return nearest.description
    return (
        f"none on {counted(plan.device_count, 'GPU')}. On {nearest.gpus:,}, {nearest.description}"
    )


def _published_group(ranges: list[PublishedRange]) -> str:
    rows = [
        (f"  {each.hardware}", f"{each.description.removesuffix('.')}. {_credit(each)}")
        for each in ranges[:_SHOWN_RANGES]
    ]
    if others := sorted(each.gpus for each in ranges[_SHOWN_RANGES:]):
        counts = format_value([f"{gpus:,}" for gpus in others])
        rows.append(("  others", f"on {counts} GPUs. --json lists each set with its submitter."))
    return f"Published times, from code that was tuned for each machine\n{labelled_lines(rows)}"


def _credit(published: PublishedRange) -> str:
    first, *others = published.shown_sets
    return f"The fastest is {first.source}." if others else f"It is {first.source}."
