"""Turns what earlier releases stored into today's form. `reader.py` applies the upgrades.

Each function also takes today's form, and returns it unchanged. A key that a later release
merely added needs no upgrade, because its record gives it a default.
"""

import ast
import re
from collections.abc import Sequence
from typing import Any

from trainmark.plan.departures import (
    Departure,
    DepartureCode,
    describe_departures,
    paired_departures,
)
from trainmark.plan.rulesets import DEFAULT_RULESET
from trainmark.records.acceptance import Acceptance, rehearsal_reasons
from trainmark.records.mllog import TRAITS_KEY, Log
from trainmark.wording import format_value

#: How the sentences of release 0.1.0 begin. The first pattern that matches gives the code.
_OLD_SENTENCES = {
    r"the quick recipe is not the MLPerf recipe$": DepartureCode.QUICK_RECIPE,
    r"the run was resumed from a checkpoint$": DepartureCode.RESUMED,
    r"the run starts from trained weights$": DepartureCode.TRAINED_WEIGHTS,
    r"the seed was chosen \(--seed\)": DepartureCode.CHOSEN_SEED,
    r"the run ended as": DepartureCode.UNSUCCESSFUL,
    r"\S+ is not an MLPerf benchmark$": DepartureCode.NOT_MLPERF,
    r"--max-steps ": DepartureCode.MAX_STEPS,
    r"--profile ": DepartureCode.PROFILED,
    r"the page cache ": DepartureCode.CACHES_NOT_CLEARED,
    r"the run does not start from ": DepartureCode.UNOFFICIAL_WEIGHTS,
    r"the data ": DepartureCode.UNOFFICIAL_DATA,
    r"a throughput measurement ": DepartureCode.THROUGHPUT_ONLY,
    r"the rules have no convergence point ": DepartureCode.CHANGED_RECIPE,
    r"[\w.]+ is (changed$|.*, not )": DepartureCode.CHANGED_RECIPE,
}
#: Of a bare log of the first release, a gap this many times the usual one betrays a resume.
_RESUME_GAP_FACTOR = 10
_LEAST_RESUME_GAP_MS = 1000
_LONGEST_PYTHON_VALUE = 10_000


def upgrade_result(values: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a `result.json`, or one measurement of a `throughput` file."""
    sentences = values.get("not_submittable_because")
    if not _is_list_of_text(sentences):
        return values
    departures = upgrade_departures(values.get("not_submittable_codes"), sentences)
    return values | describe_departures(departures)


def upgrade_config(values: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a `config.json`. The first release had one ruleset, and no fused kernels."""
    # Runs that do not store `better` took less to be better for `loss`, unless told otherwise.
    upgraded = {"ruleset": DEFAULT_RULESET, "better": {"loss": "less"}, **upgrade_result(values)}
    if isinstance(options := values.get("options"), dict):
        upgraded["options"] = {"kernels": "plain", **options}
    return upgraded


def upgrade_departures(codes: Any, sentences: Any) -> tuple[Departure, ...]:
    """Pair stored sentences with their codes. Release 0.1.0 stored no codes."""
    if not isinstance(sentences, list):
        return ()
    texts = [str(sentence) for sentence in sentences]
    if _is_list_of_text(codes) and len(codes) == len(texts):
        return paired_departures(codes, texts)
    return tuple(Departure(_code_of(text), _reworded(text)) for text in texts)


def upgrade_traits(logged: Any) -> dict[str, dict[str, Any]] | None:
    """Upgrade the traits in a log, or return `None` if it has none."""
    parts = ("work", "settings", "system")
    if not (isinstance(logged, dict) and all(isinstance(logged.get(part), dict) for part in parts)):
        return None
    return {part: _in_todays_notation(logged[part]) for part in parts}


def upgrade_acceptance(acceptance: Acceptance) -> Acceptance:
    """Upgrade an `accept.json`. Release 0.1.0 marked no rehearsal, but its command shows one."""
    if "rehearsal_because" in acceptance.model_fields_set:
        return acceptance
    options = {word.partition("=")[0] for word in acceptance.command}
    reasons = rehearsal_reasons("--quick" in options, options & {"--set"}, acceptance.nodes)
    figures = [
        figure.replace(settings=_in_todays_notation(figure.settings))
        for figure in acceptance.figures
    ]
    return acceptance.replace(rehearsal_because=reasons, figures=figures)


def _in_todays_notation(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: from_python_notation(value) if isinstance(value, str) else value
        for key, value in settings.items()
    }


def from_python_notation(text: str) -> str:
    """Format a setting that release 0.1.0 stored as Python prints it. Other text stays as it is."""
    is_python = text in ("True", "False", "None") or text.startswith(("{", "[", "("))
    if not is_python or len(text) > _LONGEST_PYTHON_VALUE:
        return text
    try:
        return format_value(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _code_of(sentence: str) -> DepartureCode:
    for pattern, code in _OLD_SENTENCES.items():
        if re.match(pattern, sentence):
            return code
    return DepartureCode.OTHER


def _reworded(sentence: str) -> str:
    """Put the values of a sentence such as `zero is True, not False` into today's notation."""
    key, _, values = sentence.partition(" is ")
    value, is_change, usual = values.rpartition(", not ")
    if not (is_change and re.fullmatch(r"[\w.]+", key)):
        return sentence
    is_tuple_of_records = re.match(r"\(\w+\(", usual)
    if is_tuple_of_records:
        return f"{key} is changed"
    return f"{key} is {from_python_notation(value)}, not {from_python_notation(usual)}"


def seemingly_resumed(logs: Sequence[Log]) -> list[Log]:
    """Return those of a set's bare logs that the first release seems to have resumed.

    That release did not log a resume. But such a log shows no training until the last attempt,
    so the gap after its `run_start` is longer than a set-up, and far longer than the others'.
    """
    measured = []
    for log in logs:
        starts = [log.all(key) for key in ("init_start", "run_start", "block_start")]
        if not all(starts) or log.value(TRAITS_KEY):
            continue
        init, start, first_block = (events[0] for events in starts)
        if str(init.metadata.get("file")).startswith("trainmark/"):
            gap_ms = first_block.time_ms - start.time_ms
            measured.append((log, gap_ms, start.time_ms - init.time_ms))
    usual_gap_ms = min((gap_ms for _, gap_ms, _ in measured), default=0)
    least_ms = max(_RESUME_GAP_FACTOR * usual_gap_ms, _LEAST_RESUME_GAP_MS)
    return [log for log, gap_ms, set_up_ms in measured if gap_ms > max(set_up_ms, least_ms)]
