"""Builds a submission, and writes it only once every official checker has accepted a copy."""

import hashlib
import re
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmark import __version__
from trainmark.errors import InputError, RunError, abridge
from trainmark.files import make_folder, read_json, safe_name
from trainmark.results import official
from trainmark.results.description import answers_template, describe_system
from trainmark.results.likeness import HOSTS, differences
from trainmark.results.result import Result
from trainmark.results.runs import Run
from trainmark.results.scores import Score, score_runs
from trainmark.results.tree import write_tree
from trainmark.source import source_digest


def package(
    runs: Sequence[Run], out: Path, org: str, division: str, answers: Path | None, pool: bool
) -> list[dict[str, Any]]:
    """One for each ruleset. Where there are several, each gets a folder in `out`."""
    if foreign := [run.path for run in runs if not run.is_own]:
        raise InputError(
            f"Not run folders of trainmark: {abridge(foreign)}. Only those can be packaged."
        )
    rulesets = sorted({run.log.ruleset for run in runs})
    rounds = {
        own: _accepted([run for run in runs if run.log.ruleset == own], division, pool)
        for own in rulesets
    }
    packages = []
    with tempfile.TemporaryDirectory() as name:
        for ruleset, scores in rounds.items():
            target = out / ruleset if len(rounds) > 1 else out
            packages.append(_build(scores, Path(name, ruleset), target, org, division, answers))
        for ruleset, made in zip(rulesets, packages, strict=True):
            _deliver(Path(name, ruleset), Path(made["tree"]).parent)
    is_incomplete = any(made["empty_fields"] for made in packages)
    if is_incomplete and not answers and not (out / "system.toml").exists():
        (out / "system.toml").write_text(answers_template())
    return packages


def _deliver(scratch: Path, out: Path) -> None:
    names = [path.name for path in sorted(scratch.iterdir())]
    make_folder(out)
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as staging:
        for name in names:
            shutil.move(scratch / name, staging)
        for name in names:
            Path(staging, name).rename(out / name)


def _build(
    scores: list[Score], scratch: Path, out: Path, org: str, division: str, answers: Path | None
) -> dict[str, Any]:
    described_by = next(run for run in scores[0].runs if run.minutes)
    description = describe_system(described_by, org, division, answers, _notes(scores))
    system, folder = safe_name(description["system_name"]), safe_name(org)
    names = (folder, f"{folder}.tar.gz", f"{folder}.tar.gz.sha256")
    if taken := [name for name in names if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} already exists. Remove it, or choose another --out.")
    write_tree(scratch / folder, system, description, [score.runs for score in scores])
    minutes = _check_copy(scratch / folder, system, scores, division)
    _archive(scratch / folder)
    return {
        "ruleset": described_by.log.ruleset,
        "tree": str(out / folder),
        "archive": str(out / names[1]),
        "division": division,
        "system": system,
        "minutes": minutes,
        "empty_fields": [key for key, value in description.items() if not value],
    }


def _notes(scores: list[Score]) -> list[str]:
    return list(dict.fromkeys(reason for score in scores for reason in score.departures))


def _accepted(runs: Sequence[Run], division: str, pool: bool) -> list[Score]:
    """Every run given is used. Choosing among runs is forbidden, so it is never done here."""
    scores = score_runs(runs, pool)
    # Each benchmark's job may get other nodes of the same system.
    systems = [score.runs[0].traits.system for score in scores]
    if unlike := [key for key in differences(systems) if key != HOSTS]:
        places = abridge(f"{score.system} in {score.runs[0].path}" for score in scores)
        raise InputError(
            f"The runs come from different systems: {places}. They differ in {abridge(unlike)}. "
            "Package each by itself."
        )
    for score in scores:
        if others := [own.runs[0].path for own in scores if own.benchmark == score.benchmark][1:]:
            may_pool = score.differs.keys() <= {HOSTS, "date"}
            raise InputError(
                f"The {score.benchmark} runs mix recipes, data or hosts: {score.runs[0].path} is "
                f"unlike {abridge(others)} in {abridge(score.differs)}. Name the runs of one set"
                + (", or add --pool if the system is the same." if may_pool else ".")
            )
    for score in scores:
        counted = [run.result for run in score.runs if run.result and run.minutes]
        reasons = dict.fromkeys(why for result in counted for why in result.not_submittable_because)
        if division == "closed" and reasons:
            raise InputError(
                f"The {score.benchmark} runs cannot enter the closed division: "
                f"{'; '.join(reasons)}. Repeat them by the rules, or use --division open."
            )
        if score.problems:
            raise InputError(
                f"The {score.benchmark} runs are not a valid set: {'; '.join(score.problems)}. "
                "Make a whole new set; `trainmark score` shows each run."
            )
        for result in counted:
            _check_same_code(result)
    return scores


def _check_same_code(result: Result) -> None:
    """A submission holds this installation's code as the code that made its runs."""
    version, digest = (result.versions.get(key) for key in ("trainmark", "source_digest"))
    if version != __version__:
        raise InputError(
            f"The runs used trainmark {version}, but the code to be packaged is "
            f"{__version__}. Package with the version that ran."
        )
    if digest != source_digest():
        raise InputError(
            f"trainmark's Python files are not those that made {result.run_folder}: their digest "
            f"is {source_digest()}, and was {digest}. Package from the checkout or the image "
            "that ran, or undo the changes."
        )


def _check_copy(tree: Path, system: str, scores: list[Score], division: str) -> dict[str, float]:
    """The package checker runs the compliance, seed, convergence and system checkers.

    It must come first: it writes the `scaling.json` that the summarizer reads.
    """
    with tempfile.TemporaryDirectory() as name:
        scratch, rules = Path(name), (tree.name, official.USAGE, scores[0].runs[0].log.ruleset)
        shutil.copytree(tree, scratch / tree.name)
        code, said = official.run_tool("package_checker", *rules, cwd=scratch)
        if code or "FOUND NO ERRORS" not in said:
            raise _objection("package checker", said)
        code, said = official.run_tool(
            "result_summarizer", *rules, "--csv", "summary.csv", cwd=scratch
        )
        if code or not (scratch / "summary.json").exists():
            raise _objection("summarizer", said)
        (summary,) = read_json(scratch / "summary.json")
        for scaling in scratch.glob(f"{tree.name}/results/*/*/scaling.json"):
            shutil.copy(scaling, tree.parent / scaling.relative_to(scratch))
    minutes = {}
    for score in scores:
        own = score.minutes if division == "closed" else score.unscaled_minutes
        theirs = summary.get(score.benchmark)
        if not (own and isinstance(theirs, float) and abs(theirs / own - 1) < 1e-6):
            raise RunError(
                f"The official summarizer scores {score.benchmark} on {system} as {theirs} min, "
                f"not {own}. In the open division it counts a failed run as finished, so make "
                "a whole new set. Nothing was written."
            )
        minutes[score.benchmark] = theirs
    return minutes


def _objection(tool: str, said: str) -> RunError:
    lines = said.splitlines()
    relevant = [line for line in lines if re.match("ERROR|WARNING", line)] or lines[-5:]
    return RunError(
        "\n".join([f"The official {tool} objects, so nothing was written:", *relevant[:20]])
    )


def _archive(tree: Path) -> None:
    def checksum(path: Path, relative_to: Path) -> str:
        return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(relative_to)}\n"

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    files = sorted(path for path in tree.rglob("*") if path.is_file())
    (tree / "SHA256SUMS").write_text("".join(checksum(file, tree) for file in files))
    archive = tree.with_name(f"{tree.name}.tar.gz")
    with tarfile.open(archive, "w:gz") as opened:
        opened.add(tree, tree.name, filter=anonymous)
    tree.with_name(f"{archive.name}.sha256").write_text(checksum(archive, tree.parent))
