"""Words what `plan` prints: whatever stands in the way first, and then the facts in groups."""

import textwrap
from collections.abc import Iterable

from trainmark.api import Preview
from trainmark.cli.command import table
from trainmark.plan.convergence import LIMIT_IN_WORDS
from trainmark.plan.plan import Plan
from trainmark.plan.published import CITATION, PublishedTime
from trainmark.wording import counted, format_value

Rows = list[tuple[str, str]]
#: The recipe's keys that an earlier group shows, or that no reader needs.
_NOT_SETTINGS = (
    "model",
    "targets",
    "global_batch_size",
    "learning_rate",
    "reference_points",
    "default_f1",
    "engine",
)


def alerts(preview: Preview) -> list[str]:
    """Return the obstacles, the warnings and the notes, in that order."""
    obstacles = [f"Obstacle: {obstacle}" for obstacle in preview.obstacles]
    warnings = [note for note in preview.notes if note.startswith("Warning")]
    notes = [f"Note: {note}" for note in preview.notes if note not in warnings]
    return obstacles + warnings + notes


def describe_plan(preview: Preview) -> str:
    """Return all that `plan` prints without `--json`."""
    plan = preview.plan
    reasons = [f"Not submittable: {departure.sentence}." for departure in preview.departures]
    groups = {
        "Work": _work(plan),
        "Hardware": _hardware(plan),
        "Training": _training(plan),
        "Estimates": _estimates(preview),
        "Other settings, which --set changes": _settings(plan),
    }
    parts = ["\n".join(alerts(preview) + reasons)]
    parts += [_group(title, table(rows).splitlines()) for title, rows in groups.items() if rows]
    if preview.published:
        parts.append(_group("Published times", map(_published, preview.published)))
        parts.append(textwrap.fill(CITATION, 100))
    return "\n\n".join(filter(None, parts))


def _group(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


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
        ("precision", plan.precision),
        ("loader", plan.loader),
        ("kernels", f"{plan.kernels}, with torch.compile" if plan.compile else plan.kernels),
    ]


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


def _estimates(preview: Preview) -> Rows:
    memory, disk = preview.plan.layout.memory_gb, preview.disk_gb
    minutes, trials = preview.walltime_minutes, preview.trials
    return [
        ("memory", f"an estimated {memory:g} GB on each device" if memory else "not estimated"),
        ("disk", f"{disk:g} GB for {counted(trials, 'trial')}" if disk else "not estimated"),
        ("WALLTIME", f"{minutes} minutes, a generous estimate for {counted(trials, 'trial')}"),
    ]


def _settings(plan: Plan) -> Rows:
    settings = plan.recipe.model_dump(exclude=set(_NOT_SETTINGS))
    for key, value in plan.recipe.engine.model_dump(exclude_defaults=True).items():
        settings[f"engine.{key}"] = value
    return sorted(
        (key, format_value(value)) for key, value in settings.items() if value is not None
    )


def _published(time: PublishedTime) -> str:
    return f"{time.minutes:,} minutes on {time.hardware}: {time.source}. {time.differs}".strip()
