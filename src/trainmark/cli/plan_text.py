"""What `plan` prints: whatever stands in the way first, and then the facts in groups."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from trainmark.cli.command import table
from trainmark.plan.convergence import LIMIT_IN_WORDS
from trainmark.plan.plan import Plan
from trainmark.plan.published import CITATION, PublishedTime
from trainmark.plan.starting_weights import needs_starting_weights, usual_place
from trainmark.wording import counted, format_value

Rows = list[tuple[str, str]]
#: The recipe's keys that an earlier group shows, or that no reader needs.
_NOT_SETTINGS = (
    *("model", "targets", "global_batch_size", "learning_rate"),
    *("reference_points", "default_f1", "engine"),
)


def alerts(values: dict[str, Any]) -> list[str]:
    """The obstacles, warnings and notes of `plan --json`, in that order."""
    warnings = [note for note in values["notes"] if note.startswith("Warning")]
    return [
        *(f"Obstacle: {obstacle}" for obstacle in values["obstacles"]),
        *warnings,
        *(f"Note: {note}" for note in values["notes"] if note not in warnings),
    ]


def describe_plan(
    plan: Plan, values: dict[str, Any], trials: int, published: Sequence[PublishedTime]
) -> str:
    """`values` are those of `plan --json`."""
    reasons = [f"Not submittable: {reason}." for reason in values["not_submittable_because"]]
    groups = {
        "Work": _work(plan),
        "Hardware": _hardware(plan),
        "Training": _training(plan, values),
        "Estimates": _estimates(values, trials),
        "Other settings, which --set changes": _settings(plan, values),
    }
    parts = ["\n".join([*alerts(values), *reasons])]
    parts += [_group(title, table(rows).splitlines()) for title, rows in groups.items() if rows]
    if published:
        parts.append(_group("Published times", map(_published, published)))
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
    if not needs_starting_weights(plan):
        return ""
    return str(plan.starting_weights or f"looked for as {usual_place(plan)} in the data's folder")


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


def _training(plan: Plan, values: dict[str, Any]) -> Rows:
    unit, decay = plan.benchmark.manifest.sample_unit, values["decay_steps"]
    passes = "1 pass" if plan.accumulation == 1 else f"{plan.accumulation:,} passes"
    if isinstance(decay, int):
        decay_text = f"over {counted(decay, 'step')}"
    else:
        decay_text = f"at step {format_value([f'{step:,}' for step in decay])}" if decay else "none"
    return [
        ("global batch", f"{plan.recipe.global_batch_size:,} {unit}"),
        ("device batch", f"{plan.batch_size:,}, in {passes} for each step"),
        ("scaling", plan.scaling),
        ("learning rate", f"{plan.recipe.learning_rate:g}"),
        ("warm-up", counted(values["warmup_steps"], "step")),
        ("decay", decay_text),
        ("length", _length(plan, values["max_steps"])),
        ("checkpoints", _checkpoints(plan)),
    ]


def _length(plan: Plan, max_steps: int) -> str:
    length = f"at most {counted(max_steps, 'step')}"
    is_limited = plan.step_limit(plan.recipe.train_samples)
    return f"{length}, which is {LIMIT_IN_WORDS}" if is_limited else length


def _checkpoints(plan: Plan) -> str:
    minutes, steps = plan.recipe.engine.checkpoint_minutes, plan.options.checkpoint_every
    occasions = [f"every {counted(steps, 'step')}"] if steps else []
    occasions += [f"{minutes:g} minutes after the last"] if minutes else []
    return ", ".join([*occasions, "on a signal"])


def _estimates(values: dict[str, Any], trials: int) -> Rows:
    memory, disk, minutes = values["memory_gb"], values["disk_gb"], values["walltime_minutes"]
    return [
        ("memory", f"an estimated {memory:g} GB on each device" if memory else "not estimated"),
        ("disk", f"{disk:g} GB for {counted(trials, 'trial')}" if disk else "not estimated"),
        ("WALLTIME", f"{minutes} minutes, a generous estimate for {counted(trials, 'trial')}"),
    ]


def _settings(plan: Plan, values: dict[str, Any]) -> Rows:
    settings = {key: value for key, value in values["recipe"].items() if key not in _NOT_SETTINGS}
    for key, value in plan.recipe.engine.model_dump(exclude_defaults=True).items():
        settings[f"engine.{key}"] = value
    return sorted(
        (key, format_value(value)) for key, value in settings.items() if value is not None
    )


def _published(time: PublishedTime) -> str:
    return f"{time.minutes:,} minutes on {time.hardware}: {time.source}. {time.differs}".strip()
