"""Writes a submission's system description, from what the runs recorded and the user adds."""

import difflib
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainmark.errors import InputError
from trainmark.files import read_json, read_toml
from trainmark.plan.rulesets import round_of
from trainmark.report.runs import Run
from trainmark.wording import format_value

#: What no run can know, with an example of each.
ASKED = {
    "system_name": "DGX H100",
    "host_processor_frequency": "2.0 GHz",
    "host_processor_caches": "105 MB L3",
    "host_processor_interconnect": "UPI",
    "host_memory_configuration": "32x 64 GB DDR5",
    "host_storage_type": "NVMe SSD",
    "host_storage_capacity": "8x 3.84 TB",
    "host_networking": "8x 400 Gb/s InfiniBand",
    "host_networking_topology": "fat tree",
    "accelerator_host_interconnect": "PCIe 5.0 x16",
    "accelerator_frequency": "1980 MHz",
    "accelerator_on-chip_memories": "50 MB L2",
    "accelerator_memory_configuration": "HBM3",
    "accelerator_interconnect": "NVLink 4",
    "accelerator_interconnect_topology": "NVSwitch",
    "cooling": "air",
    "hw_notes": "anything unusual",
}
#: Each status as logs word it, and as system descriptions do from round 4.0 on.
STATUSES = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}
#: The package itself determines these, so the user cannot change them.
_FIXED = ("submitter", "division", "number_of_nodes", "accelerators_per_node")
_DEEPEST_NESTING = 8


def describe_submitted_system(
    run: Run, org: str, division: str, answers: Path | None, departures: list[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the fields that the rules ask for, and the user's other keys as they were given.

    Each of the rules' fields is a string, because the summarizer crashes on numbers.
    """
    assert run.system and run.config and run.result  # noqa: PT018
    node, device = run.system.nodes[0], run.system.devices[0]
    versions = run.system.versions

    on_gpu = device.kind == "cuda"
    recorded = {
        "submitter": org,
        "division": division,
        "status": "onprem",
        **dict.fromkeys(ASKED, ""),
        "system_name": run.config.platform_name,
        "number_of_nodes": run.config.nodes,
        "host_processors_per_node": node.sockets,
        "host_processor_model_name": node.cpu,
        "host_processor_core_count": node.cores // node.sockets,
        "host_processor_vcpu_count": node.threads,
        "host_memory_capacity": f"{node.memory_gb} GiB",
        "accelerators_per_node": run.config.devices if on_gpu else 0,
        "accelerator_model_name": device.name if on_gpu else "",
        "accelerator_memory_capacity": f"{device.memory_gb} GiB" if on_gpu else "",
        "framework": f"PyTorch {versions['torch']}",
        "other_software_stack": ", ".join(
            f"{name} {version}" for name, version in versions.items()
        ),
        "operating_system": f"{node.operating_system}, kernel {node.kernel}",
        "sw_notes": "",
    }
    given, extras = _read_answers(answers, recorded) if answers else ({}, {})
    described = {key: str(value) for key, value in (recorded | given).items()}
    if round_of(run.log.ruleset) >= (4, 0):
        described["status"] = STATUSES[described["status"]]
    # Why a result is open must survive whatever the user adds.
    notes = (described["sw_notes"], *departures)
    return described | {"sw_notes": "; ".join(filter(None, notes))}, extras


def _read_answers(path: Path, recorded: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the user's values for the rules' fields, and the other keys."""
    is_json = path.suffix.lower() == ".json"
    contents = read_json(path) if is_json else read_toml(path)
    if not isinstance(contents, dict):
        raise InputError(f"{path} is not a table of keys and values. Start from system.toml.")
    if _nests_deeper(contents, _DEEPEST_NESTING):
        raise InputError(f"{path} is nested over {_DEEPEST_NESTING} levels deep. Flatten it.")
    extras = {key: value for key, value in contents.items() if key not in recorded}
    if not is_json:
        _refuse_misspelt(path, extras, recorded.keys() - contents.keys())
    lines = {key: _as_one_line(value) for key, value in contents.items() if key in recorded}
    answers = {key: line for key, line in lines.items() if line}
    for key in answers.keys() & _FIXED:
        if _plain(answers.pop(key)) != _plain(str(recorded[key])):
            raise InputError(
                f"{path}: {key} is {lines[key]}, but this package has {recorded[key]}. Remove it."
            )
    if "status" in answers:
        answers["status"] = logged_status(answers["status"])
    if answers.get("status", "onprem") not in STATUSES:
        raise InputError(f"{path}: status must be onprem, cloud, preview or research.")
    return answers, extras


def _refuse_misspelt(path: Path, extras: Collection[str], unanswered: Collection[str]) -> None:
    """Refuse a key that is nearly one of the rules', since a TOML file is typed by hand."""
    fields = {_plain(field): field for field in unanswered}
    for key in extras:
        if meant := difflib.get_close_matches(_plain(key), fields, n=1, cutoff=0.9):
            raise InputError(f"{path}: unknown key {key}. Did you mean {fields[meant[0]]}?")


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(part, levels - 1) for part in parts)


def logged_status(status: str) -> str:
    """Return the logs' word for either form of a status, however it was typed."""
    forms = {_plain(form): short for short, long in STATUSES.items() for form in (short, long)}
    return forms.get(_plain(status), status)


def _plain(text: str) -> str:
    """Keep only letters and digits, in one case and width."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def _as_one_line(value: object) -> str:
    """Flatten a value. Published descriptions give some fields as a table or a list."""
    if isinstance(value, dict):
        return ", ".join(f"{name} {format_value(part)}" for name, part in value.items())
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    return "" if value is None else format_value(value).strip()


def answers_template() -> str:
    """Return the `system.toml` that asks the user for what no run can know."""
    lines = [f'{key} = ""  # such as {example}' for key, example in ASKED.items()]
    heading = "# Fill in what you know, then package again with --system and this file."
    return "\n".join([heading, 'status = "onprem"  # or cloud, preview, research', *lines, ""])
