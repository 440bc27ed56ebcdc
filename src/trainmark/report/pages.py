"""Writes the report: one self-contained HTML page, and Markdown and CSV summaries."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainmark.errors import InputError
from trainmark.files import make_folder, refuse_to_replace
from trainmark.records.reader import find_throughputs
from trainmark.report.formats import (
    Section,
    csv_text,
    html_page,
    markdown_table,
    markdown_text,
    write_text,
)
from trainmark.report.run_sections import run_sections
from trainmark.report.runs import find_runs
from trainmark.report.throughput_sections import throughput_sections

_MARKDOWN_OPENING = "# trainmark report\n\nResult not verified by MLCommons Association."
#: How the summaries of every release begin, and how its pages end.
_SUMMARY_START = re.compile(
    r"# trainmark report\n\n(Result not verified by MLCommons|MLCommons has not verified)"
    r"|benchmark,system,run,status,dropped,minutes,score_minutes,valid,"
)
_PAGE_END = re.compile(r"<footer>Made by trainmark [^<]*</footer>\s*</body>\s*</html>\s*$")
_SAMPLED_BYTES = 256
_CSV_COLUMNS = (
    "benchmark system run status dropped minutes score_minutes valid seed samples_per_s "
    "samples_per_s_per_device device_count precision submittable not_valid_because "
    "not_submittable_because"
)


def write_report(
    paths: Sequence[Path], out: Path, pool: bool = False, ruleset: str | None = None
) -> tuple[list[Path], list[Path]]:
    """Write the report of the runs and measurements under `paths`.

    Return the files written, and the user's files that stood in the way of a summary.
    """
    out, suffix = report_target(out)
    writers = {".html": _html, ".md": _markdown, ".csv": _csv}
    files, in_the_way = {out: writers[suffix]}, []
    if suffix == ".html":
        # The user named only the page, so a file of theirs beside it is left alone.
        summaries = {out.with_suffix(kind): writers[kind] for kind in (".md", ".csv")}
        in_the_way = [path for path in summaries if not _is_replaceable(path)]
        files |= {path: write for path, write in summaries.items() if path not in in_the_way}
    sections = _sections(paths, pool, ruleset)
    make_folder(out.parent)
    for path, write in files.items():
        write_text(path, write(sections))
    return list(files), in_the_way


def report_target(out: Path) -> tuple[Path, str]:
    """Return the file that `--out` means and its format's suffix, unless it is a user's file."""
    if out.is_dir() or not out.suffix:
        out = out / "report.html"
    suffix = out.suffix.lower()
    if suffix == ".htm":
        suffix = ".html"
    if suffix not in (".html", ".md", ".csv"):
        raise InputError(f"--out {out} must end in .html, .md or .csv.")
    if not _is_replaceable(out):
        refuse_to_replace([out])
    return out, suffix


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is free, an empty file or an earlier report."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES).decode(errors="replace")
        file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES))
        end = file.read().decode(errors="replace")
    return bool(not start or _SUMMARY_START.match(start) or _PAGE_END.search(end))


def _sections(paths: Sequence[Path], pool: bool, ruleset: str | None) -> list[Section]:
    measured = {path: find_throughputs(path) for path in paths if path.exists()}
    runs = find_runs(paths, ruleset, may_be_empty=[path for path in measured if measured[path]])
    measurements = [measurement for found in measured.values() for measurement in found]
    return [*run_sections(runs, pool), *throughput_sections(measurements)]


def _html(sections: list[Section]) -> str:
    return html_page("report.html", sections=sections)


def _markdown(sections: list[Section]) -> str:
    lines = [_MARKDOWN_OPENING]
    for section in sections:
        lines += ["", f"## {markdown_text(section.benchmark)}"]
        for card in section.cards:
            headline = markdown_text(f"{card.label}: {card.headline}")
            lines += ["", f"**{headline}.** {markdown_text(' '.join(card.sentences))}"]
        for table in (*section.comparison, *section.details, *section.appendix):
            lines += markdown_table(table)
    return "\n".join([*lines, ""])


def _csv(sections: list[Section]) -> str:
    rows = (row for section in sections for row in section.csv_rows)
    return csv_text(_CSV_COLUMNS.split(), rows)
