"""Builds a submission, and writes it only once every official checker has accepted a copy."""

import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainmark import __version__
from trainmark.errors import InputError, RunError, abridge
from trainmark.files import make_folder, read_json, refuse_to_replace, safe_name
from trainmark.plan.rulesets import describe_closed_round, is_round_over, usage_and_version
from trainmark.records.likeness import HOSTS, differences
from trainmark.records.result import Result
from trainmark.report import mlperf_checkers
from trainmark.report.package_files import Code, choose_code, write_tree
from trainmark.report.runs import Run
from trainmark.report.score import Score, score_runs
from trainmark.report.system_description import answers_template, describe_submitted_system
from trainmark.source import checksum_of, source_digest
from trainmark.wording import format_value


class Submitter(NamedTuple):
    """What the user says about a submission. `answers` is the file that `--system` names."""

    org: str
    division: str
    answers: Path | None


class Package(NamedTuple):
    """A submission that was written. `package --json` prints these fields."""

    ruleset: str
    tree: Path
    archive: Path
    division: str
    system: str
    #: The official summarizer's score of each benchmark.
    minutes: dict[str, float]
    #: The fields of the system description that nobody has filled in.
    empty_fields: list[str]
    #: The user's keys that the rules do not ask for.
    extra_fields: list[str]
    notes: list[str]


def package(
    runs: Sequence[Run], out: Path, submitter: Submitter, pool: bool
) -> tuple[list[Package], dict[Path, str]]:
    """Write a package for each ruleset, and return them and why files were left out of the code.

    Where there are several packages, each gets a folder in `out`.
    """
    if foreign := [run.path for run in runs if not run.is_folder]:
        raise InputError(
            f"Not run folders of trainmark: {abridge(foreign)}. Only those can be packaged."
        )
    rounds = {}
    for ruleset in sorted({run.log.ruleset for run in runs}):
        of_round = [run for run in runs if run.log.ruleset == ruleset]
        rounds[ruleset] = _accepted(of_round, submitter.division, pool)
    code = choose_code({run.config.locator for run in runs if run.config})
    packages = []
    with tempfile.TemporaryDirectory() as name:
        for ruleset, scores in rounds.items():
            target = out / ruleset if len(rounds) > 1 else out
            packages.append(_build(scores, Path(name, ruleset), target, submitter, code))
        for made in packages:
            _deliver(Path(name, made.ruleset), made.tree)
    is_incomplete = any(made.empty_fields for made in packages)
    if is_incomplete and not submitter.answers and not os.path.lexists(out / "system.toml"):
        (out / "system.toml").write_text(answers_template())
    return packages, code.left_out


def _check_is_free(tree: Path) -> None:
    if (tree / "SHA256SUMS").is_file() and (tree / "systems").is_dir():
        raise InputError(f"The package {tree} already exists. Remove it, or choose another --out.")
    refuse_to_replace(Path(f"{tree}{suffix}") for suffix in ("", ".tar.gz", ".tar.gz.sha256"))


def _deliver(scratch: Path, tree: Path) -> None:
    """Move a checked package from `scratch` to its place, where it appears whole."""
    names = sorted(path.name for path in scratch.iterdir())
    out = tree.parent
    make_folder(out)
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as staging:
        for name in names:
            shutil.move(scratch / name, staging)
        # The checkers took a while, and a rename would replace what has appeared meanwhile.
        _check_is_free(tree)
        for name in names:
            Path(staging, name).rename(out / name)


def _build(
    scores: list[Score], scratch: Path, out: Path, submitter: Submitter, code: Code
) -> Package:
    """Write, check and archive one ruleset's package in `scratch`."""
    org, division, answers = submitter
    described_by = next(run for run in scores[0].runs if run.minutes)
    departures = list(dict.fromkeys(reason for score in scores for reason in score.departures))
    description, extras = describe_submitted_system(
        described_by, org, division, answers, departures
    )
    system, folder = safe_name(description["system_name"]), safe_name(org)
    _check_is_free(out / folder)
    sets = [score.runs for score in scores]
    write_tree(scratch / folder, system, description | extras, sets, code)
    minutes = _check_copy(scratch / folder, system, scores, division)
    _archive(scratch / folder)
    ruleset = described_by.log.ruleset
    return Package(
        ruleset=ruleset,
        tree=out / folder,
        archive=out / f"{folder}.tar.gz",
        division=division,
        system=system,
        minutes=minutes,
        empty_fields=[key for key, value in description.items() if not value],
        extra_fields=list(extras),
        notes=[describe_closed_round(ruleset, minutes.keys())] if is_round_over(ruleset) else [],
    )


def _accepted(runs: Sequence[Run], division: str, pool: bool) -> list[Score]:
    """Score the runs, and refuse them unless they make one valid set for each benchmark.

    Every run given is used, because the rules forbid choosing among runs.
    """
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
        paths = [other.runs[0].path for other in scores if other.benchmark == score.benchmark]
        if others := paths[1:]:
            may_pool = score.differs.keys() <= {HOSTS, "date"}
            raise InputError(
                f"The {score.benchmark} runs mix recipes, data or hosts: {score.runs[0].path} is "
                f"unlike {abridge(others)} in {abridge(score.differs)}. Name the runs of one set"
                + (", or add --pool if the system is the same." if may_pool else ".")
            )
    for score in scores:
        counted = [run.result for run in score.runs if run.result and run.minutes]
        for result in counted:
            _check_same_code(result)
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
    return scores


def _check_same_code(result: Result) -> None:
    """Refuse a run that other code made, since the package publishes this installation's."""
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
    """Run the official tools on a copy of the package, and return each benchmark's score.

    The package checker runs the compliance, seed, convergence and system checkers. It must come
    first, because it writes the `scaling.json` that the summarizer reads.
    """
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        arguments = (tree.name, *usage_and_version(scores[0].runs[0].log.ruleset))
        shutil.copytree(tree, scratch / tree.name)
        exit_code, output = mlperf_checkers.run_tool("package_checker", *arguments, cwd=scratch)
        if exit_code or "FOUND NO ERRORS" not in output:
            raise _objection("package checker", output)
        exit_code, output = mlperf_checkers.run_tool(
            "result_summarizer", *arguments, "--csv", "summary.csv", cwd=scratch
        )
        if exit_code or not (scratch / "summary.json").exists():
            raise _objection("summarizer", output)
        (summary,) = read_json(scratch / "summary.json")
        for scaling in scratch.glob(f"{tree.name}/results/*/*/scaling.json"):
            shutil.copy(scaling, tree.parent / scaling.relative_to(scratch))
    minutes = {}
    for score in scores:
        ours = score.minutes if division == "closed" else score.unscaled_minutes
        theirs = summary.get(score.benchmark)
        if not (ours and isinstance(theirs, float) and abs(theirs / ours - 1) < 1e-6):
            raise RunError(
                f"The official summarizer scores {score.benchmark} on {system} as "
                f"{format_value(theirs)} min, not {format_value(ours)}. In the open division it "
                "counts a failed run as finished, so make a whole new set. Nothing was written."
            )
        minutes[score.benchmark] = theirs
    return minutes


def _objection(tool: str, output: str) -> RunError:
    lines = output.splitlines()
    relevant = [line for line in lines if re.match("ERROR|WARNING", line)] or lines[-5:]
    return RunError(
        "\n".join([f"The official {tool} objects, so nothing was written:", *relevant[:20]])
    )


def _archive(tree: Path) -> None:
    """Write the checksums of the tree's files, its archive, and the archive's checksum."""

    def checksum(path: Path, relative_to: Path) -> str:
        return f"{checksum_of(path)}  {path.relative_to(relative_to)}\n"

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    files = sorted(path for path in tree.rglob("*") if path.is_file())
    (tree / "SHA256SUMS").write_text("".join(checksum(file, tree) for file in files))
    archive = tree.with_name(f"{tree.name}.tar.gz")
    with tarfile.open(archive, "w:gz") as opened:
        opened.add(tree, tree.name, filter=anonymous)
    tree.with_name(f"{archive.name}.sha256").write_text(checksum(archive, tree.parent))
