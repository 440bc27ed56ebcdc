"""`accept`. Its libraries load only when it is called."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark.cli.arguments import Parser, duration_s, names, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.plan.launcher import Placement, launched_placement

if TYPE_CHECKING:
    from trainmark.records.acceptance import Acceptance

_LEVELS = ("gpu", "node", "pair")


def _levels(text: str) -> list[str]:
    asked = names(text.lower())
    if unknown := [name for name in asked if name not in _LEVELS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(_LEVELS)}")
    return [level for level in _LEVELS if level in asked]


def _configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="where to write, or to go on")
    add("--benchmarks", type=names, metavar="BENCH,...", help="default: those of MLPerf")
    add(
        "--each",
        type=_levels,
        metavar="gpu,node,pair",
        help="what to compare with its peers; pair includes the sweep (default: all)",
    )
    add("--expect", type=Path, metavar="FILE", help="promised figures and the tolerance, as TOML")
    add("--baseline", type=Path, metavar="DIR", help="an earlier acceptance to keep up with")
    add("--soak", type=duration_s, default=0, metavar="TIME", help="then load all for, say, 12h")
    add(
        "--timeout",
        type=duration_s,
        default="20m",
        metavar="TIME",
        help="a measurement that takes longer has hung (default: 20m)",
    )
    add("--quick", action="store_true", help="rehearse with small models; it cannot pass")
    parser.add_options(["platform", "devices", "precision", "kernels", "set", "json"])


def _accept(arguments: argparse.Namespace) -> Output:
    placement = launched_placement() or Placement()
    if placement.local_rank:
        # One process on each node starts the ranks that each measurement needs.
        return Output({}, "")
    from trainmark.accept import session
    from trainmark.accept.request import read_request

    if placement.rank:
        return Output({}, "", session.follow(placement))
    options = options_of(arguments)
    asked = (arguments.benchmarks, arguments.each, arguments.soak, arguments.expect)
    read = partial(read_request, options, *asked, arguments.baseline, placement.nodes == 1)
    acceptance = session.lead(placement, read, arguments.timeout, ["trainmark", *arguments.words])
    text = _describe(acceptance, options.out)
    return Output(acceptance.model_dump(mode="json"), text, int(acceptance.verdict != "pass"))


def _describe(acceptance: "Acceptance", out: Path) -> str:
    from trainmark.accept import tables
    from trainmark.accept.report.files import REPORT_FILE

    parts = []
    for make in (
        tables.rates_table,
        tables.promises_table,
        tables.remarks_table,
        tables.suspects_table,
    ):
        if (own := make(acceptance)).rows:
            parts.append(f"{own.title}\n{table([own.columns, *own.rows])}")
    closing = [tables.headline(acceptance), *tables.sentences(acceptance)]
    if acceptance.exclude:
        closing.append(f"To keep jobs off the suspects: --exclude={acceptance.exclude}")
    closing.append(f"The report is {out / REPORT_FILE}.")
    return "\n\n".join([*parts, table([line] for line in closing)])


COMMANDS = (
    Command("accept", "Judge a machine or cluster, and name what is slow", _configure, _accept),
)
