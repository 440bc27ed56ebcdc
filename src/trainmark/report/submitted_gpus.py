"""Finds the catalogue's kind of the GPUs that a submission's system file describes.

Submitters type these names by hand, so a kind counts only if all that they say agrees with it.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainmark.errors import InputError
from trainmark.plan.catalogue import GpuKind, folded, gpu_kinds, identify

_FORM = re.compile(r"(sxm|pcie|nvl(?!ink|72))\d?", re.IGNORECASE)
_MEMORY = re.compile(r"(?<![\d.])(\d+(?:\.\d+)?) ?(MiB|GiB|GB|G)(?![a-wyz\d])", re.IGNORECASE)
_POWER = re.compile(r"\b(\d+) ?W\b")
#: CTS is the A100 with a server maker's own cooler, and DLC is direct liquid cooling.
_SAYS_NOTHING = re.compile(r"\b(blackwell|ultra|gpu|hbm\de?|cts|dlc)\b|[()]", re.IGNORECASE)
#: Cooling allows an A100 a quarter more power. The V100 of a DGX-2H, at half more, is another part.
_MOST_POWER_SHARE = 1.25


class SubmittedGpus(NamedTuple):
    """The GPUs of a submitted system."""

    kind: GpuKind
    nodes: int
    gpus: int


def submitted_gpus(
    description: Mapping[str, Any], system: str, driver_name: str = ""
) -> SubmittedGpus:
    """Return the kind and number of a system's GPUs, or raise `InputError` if either is unsure.

    `system` is the name of its folder. The driver's name for the GPU, if a log has it, replaces
    that name and the stated memory as a witness.
    """
    name = str(description.get("accelerator_model_name") or "")
    kinds = _kinds_named(name)
    if not kinds:
        raise InputError(f"The catalogue has no {name or 'GPU without a name'}.")
    if driver_name:
        witnesses = [driver_name]
        kinds = [kind for kind in kinds if kind in _kinds_named(driver_name)]
    else:
        witnesses = [str(description.get("accelerator_memory_capacity")), system]
        kinds = [kind for kind in kinds if all(_agrees(kind, text) for text in witnesses)]
    if not kinds:
        raise InputError(f"{name} disagrees with {' or '.join(witnesses)}.")
    if len(kinds) > 1:
        raise InputError(f"{name} may be {' or '.join(kind.name for kind in kinds)}.")
    nodes = _count(description, "number_of_nodes")
    return SubmittedGpus(kinds[0], nodes, nodes * _count(description, "accelerators_per_node"))


def _kinds_named(name: str) -> list[GpuKind]:
    if kind := identify(name):
        return [kind]
    watts = max(map(int, _POWER.findall(name)), default=0)
    return [
        kind
        for kind in gpu_kinds()
        if _model(kind.name) == _model(name)
        and _agrees(kind, name)
        and watts <= _MOST_POWER_SHARE * (kind.power_w or watts)
    ]


def _model(name: str) -> str:
    """Return a name without its form, memory and power. Any unknown word stays, such as `Ti`."""
    for pattern in (_MEMORY, _FORM, _POWER, _SAYS_NOTHING):
        name = pattern.sub(" ", name)
    return folded(name)


def _agrees(kind: GpuKind, text: str) -> bool:
    """Return whether each form and size of memory in the text is the kind's."""
    own, stated = ({form.lower() for form in _FORM.findall(each)} for each in (kind.name, text))
    sizes_gb = (
        float(size) / (1024 if unit.lower() == "mib" else 1) for size, unit in _MEMORY.findall(text)
    )
    # A kind that is sold in only one form has none in its name.
    return (not own or stated <= own) and all(map(kind.could_have, sizes_gb))


def _count(description: Mapping[str, Any], key: str) -> int:
    text = str(description.get(key) or description.get(key.replace("_", " "))).strip()
    if not re.fullmatch(r"[1-9]\d{0,5}", text):
        raise InputError(f"The system file gives no count for {key}.")
    return int(text)
