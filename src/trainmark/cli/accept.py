"""The options and the output of `accept`. Its libraries load only when it is called."""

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
    add("--soak", type=duration_s, default=0, metavar="TIME", help="a burn-in at the end, say 12h")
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
    if placement.rank:
        from trainmark.accept.agent import follow

        return Output({}, "", follow(placement))
    from trainmark.accept.coordinator import lead
    from trainmark.accept.request import read_request

    options = options_of(arguments)
    read = partial(
        read_request,
        options,
        names=arguments.benchmarks,
        each=arguments.each,
        soak_s=arguments.soak,
        expect=arguments.expect,
        baseline=arguments.baseline,
        is_one_node=placement.nodes == 1,
    )
    acceptance = lead(placement, read, arguments.timeout, ["trainmark", *arguments.words])
    text = _describe(acceptance, options.out)
    return Output(acceptance.model_dump(mode="json"), text, acceptance.exit_code)


def _describe(acceptance: "Acceptance", out: Path) -> str:
    from trainmark.accept import tables
    from trainmark.accept.report import REPORT_FILE
    from trainmark.report.formats import filled

    shown = filled(
        tables.throughput_table(acceptance),
        tables.promises_table(acceptance),
        tables.remarks_table(acceptance),
        tables.suspects_table(acceptance),
    )
    parts = [f"{part.title}\n{table([part.columns, *part.rows])}" for part in shown]
    closing = [tables.headline(acceptance), *tables.sentences(acceptance)]
    if acceptance.exclude:
        closing.append(f"To keep jobs off the suspects: --exclude={acceptance.exclude}")
    closing.append(f"The report is {out / REPORT_FILE}.")
    return "\n\n".join([*parts, table([line] for line in closing)])


COMMANDS = (
    Command("accept", "Judge a machine or cluster, and name what is slow", _configure, _accept),
)
