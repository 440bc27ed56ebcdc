"""Finds the precision of a submitted set. The rules ask logs for it only from round 6.0 on."""

import re
from pathlib import PurePosixPath

from published.submissions import LORA, Clone, Submission
from trainmark.report.submitted_gpus import SubmittedGpus

_LOGGED_KEY = "lowest_numerical_precision_in_linear"
#: How the implementations print or set it. The lowest precision comes first.
_SETTINGS = {
    "fp4": re.compile(r"\bfp4: true|^export FP4=True", re.MULTILINE),
    # NVIDIA's BERT has its matmuls in fp8 when it uses Transformer Engine.
    "fp8": re.compile(
        r"\bfp8: true|^export FP8=True|FP8 Training"
        r"|use_transformer_engine2=True|^export .*--use_transformer_engine2",
        re.MULTILINE,
    ),
    "bf16": re.compile(r"^--bf16 True", re.MULTILINE),
    "fp16": re.compile(r"\bfp16=True|--fp16\b|\bdtype\W{1,4}float16", re.IGNORECASE),
}
_SOURCED = re.compile(r"^source .*/(config\w+\.sh)", re.MULTILINE)
#: How LoRA's launch scripts set the learning rate, the schedule's steps and the number of nodes.
_LEARNING_RATE, _STEPS, _NODES = (
    re.compile(rf"^(?:{setting})(\d[\d.e-]*)", re.MULTILINE)
    for setting in (
        "export LR=|--learning_rate ",
        "export MAX_STEPS=|--max_steps ",
        "export DGXNNODES=",
    )
)


def precision_of(submission: Submission, hardware: SubmittedGpus, output: str, clone: Clone) -> str:
    """Return the lowest precision of a set's matmuls, or nothing if the submission does not say.

    `output` is one whole log, with what the run printed between its events.
    """
    if logged := submission.runs[0].log.value(_LOGGED_KEY):
        return str(logged).replace("bfloat16", "bf16")
    printed = _stated_in(f"{output}\n{submission.description.get('sw_notes')}")
    return printed or configured_precision(submission, hardware, clone)


def _stated_in(text: str) -> str:
    return next((name for name, setting in _SETTINGS.items() if setting.search(text)), "")


def configured_precision(submission: Submission, hardware: SubmittedGpus, clone: Clone) -> str:
    """Return the precision on which all configs agree that the set may have been run with."""
    find = _configs_with_schedule if submission.benchmark == LORA else _configs_of_size
    stated = {_stated_in(text) for text in find(submission, hardware, clone)}
    return stated.pop() if len(stated) == 1 else ""


def _configs_of_size(submission: Submission, hardware: SubmittedGpus, clone: Clone) -> list[str]:
    """Return the text of the submitter's configs that are named after this GPU and size."""
    folder = f"{submission.submitter}/benchmarks/{submission.benchmark}/"
    model = hardware.kind.name.split("-")[0]
    size = f"{hardware.nodes}x{hardware.gpus // hardware.nodes}"
    pattern = re.compile(rf"/config_(DGX)?{model}_{size}x\w*\.sh$")
    configs = [name for name in clone.files if name.startswith(folder) and pattern.search(name)]
    # The same folder may hold the configs of Llama 3.1 405B.
    configs = [name for name in configs if "_8b" in PurePosixPath(name).name] or configs
    return [_with_sourced(name, clone) for name in configs]


def _configs_with_schedule(
    submission: Submission, hardware: SubmittedGpus, clone: Clone
) -> list[str]:
    """Return the text of the submitter's configs that have the logged learning rate and steps.

    A config's name proves nothing here: Dell ran fp4 on 8 x B200, beside NVIDIA's config for fp8.
    """
    pattern = re.compile(
        rf"{re.escape(submission.submitter)}/benchmarks?/{LORA}/.*(?<=/)(config|run)_[^/]*\.sh"
    )
    log = submission.runs[0].log
    logged = log.value("opt_base_learning_rate"), log.value("opt_learning_rate_training_steps")
    texts = (_with_sourced(name, clone) for name in clone.files if pattern.fullmatch(name))
    return [
        text
        for text in texts
        if (_first_number(_LEARNING_RATE, text), _first_number(_STEPS, text)) == logged
        and _first_number(_NODES, text) in (hardware.nodes, None)
    ]


def _first_number(setting: re.Pattern[str], text: str) -> float | None:
    match = setting.search(text)
    return float(match[1]) if match else None


def _with_sourced(config: str, clone: Clone) -> str:
    """Return a config's text, followed by that of the configs which it sources."""
    text = b"".join(clone.read([config]).values()).decode(errors="replace")
    folder = PurePosixPath(config).parent
    places = (folder, folder / "configs")
    nearby = (str(place / name) for name in _SOURCED.findall(text) for place in places)
    sourced = clone.read(name for name in nearby if name in clone.files)
    return "\n".join([text, *(each.decode(errors="replace") for each in sourced.values())])
