"""The options and the output of `accept` and `health`. Their libraries load only when used."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark.cli.arguments import Parser, duration_s, names, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.cli.emit import add_emit_options, emit_measuring, wants_emit
from trainmark.errors import InputError, abridge
from trainmark.launch.job import placement_for
from trainmark.plan.launcher import Placement, read_launch

if TYPE_CHECKING:
    from trainmark.records.acceptance import Acceptance

_LEVELS = ("gpu", "node", "pair")
#: The time limit of an emitted job without a burn-in: three times what is planned.
_JOB_MINUTES = 90
_NAMES = ("cluster", "customer", "supplier", "contract")


def _levels(text: str) -> list[str]:
    asked = names(text.lower())
    if unknown := [name for name in asked if name not in _LEVELS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(_LEVELS)}")
    return [level for level in _LEVELS if level in asked]


def _configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="where to write, or to go on")
    add(
        "--benchmarks",
        type=names,
        metavar="BENCH,...",
        help="default: bert, llama31_8b, maskrcnn, resnet50",
    )
    add("--model", metavar="NAME", help="your own model, for causal_lm or classifier")
    add(
        "--each",
        type=_levels,
        metavar="gpu,node,pair",
        help="what to compare with its peers; pair includes the sweep (default: all)",
    )
    add("--expect", type=Path, metavar="FILE", help="what was promised, as TOML")
    add(
        "--write-expect",
        type=Path,
        metavar="FILE",
        help="write the promises that this machine keeps",
    )
    add(
        "--storage", type=Path, metavar="DIR", help="a shared folder to time from all nodes at once"
    )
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
    for name in _NAMES:
        add(f"--{name}", metavar="NAME", help=f"the {name}, for the page to sign")
    parser.add_options(["platform", "nodes", "devices", "precision", "kernels", "set", "json"])
    add_emit_options(parser)


def _place_among_nodes() -> Placement:
    """Return this process's place. Where each has a node to itself, none waits for a dead one."""
    launch = read_launch()
    if launch and launch.states_local_size and launch.placement.local_size == 1:
        return launch.placement
    return placement_for(None) or Placement()


def _accept(arguments: argparse.Namespace) -> Output:
    if wants_emit(arguments):
        from trainmark.accept.request import check_options

        options = options_of(arguments, nodes=None)
        models = check_options(options, arguments.benchmarks, arguments.expect)
        return emit_measuring(arguments, _JOB_MINUTES + arguments.soak / 60, models)
    placement = _place_among_nodes()
    if arguments.nodes not in (None, placement.nodes):
        raise InputError(
            f"--nodes is {arguments.nodes}, but this was started on {placement.nodes}. Start it on "
            "each node, as --emit shows, or drop --nodes."
        )
    if placement.local_rank:
        # One process on each node starts the ranks that each measurement needs.
        return Output({}, "")
    if placement.rank:
        from trainmark.accept.agent import follow

        return Output({}, "", follow(placement))
    from trainmark.accept.coordinator import lead
    from trainmark.accept.request import read_request

    options = options_of(arguments, nodes=None)
    read = partial(
        read_request,
        options,
        names=arguments.benchmarks,
        each=arguments.each,
        soak_s=arguments.soak,
        expect=arguments.expect,
        baseline=arguments.baseline,
        is_one_node=placement.nodes == 1,
        storage=arguments.storage,
        write_expect=arguments.write_expect,
        subject={name: getattr(arguments, name) for name in _NAMES},
    )
    acceptance = lead(placement, read, arguments.timeout, ["trainmark", *arguments.words])
    text = _describe(acceptance, options.out)
    if arguments.write_expect:
        text += f"\nThe promises are in {arguments.write_expect}."
    return Output(acceptance.model_dump(mode="json"), text, acceptance.exit_code)


def _describe(acceptance: "Acceptance", out: Path) -> str:
    from trainmark.accept import findings, tables
    from trainmark.records.acceptance import REPORT_FILE
    from trainmark.report.formats import filled

    shown = filled(tables.throughput_table(acceptance), tables.components_table(acceptance))
    shown += findings.findings_tables(acceptance)
    parts = [f"{part.title}\n{table([part.columns, *part.rows])}" for part in shown]
    closing = [findings.headline(acceptance), *findings.sentences(acceptance)]
    if hosts := findings.hosts_to_exclude(acceptance):
        closing.append(f"To keep jobs off the suspects: --exclude={hosts}")
    closing.append(f"The report is {out / REPORT_FILE}.")
    return "\n\n".join([*parts, table([line] for line in closing)])


def _configure_health(parser: Parser) -> None:
    add = parser.add_argument
    add("--expect", type=Path, metavar="FILE", help="promises, of which [hardware] is judged")
    add(
        "--timeout",
        type=duration_s,
        default="50s",
        metavar="TIME",
        help="a node that takes longer hangs (default: 50s, since Slurm allows 60)",
    )
    parser.add_options(["devices", "json"])


def _health(arguments: argparse.Namespace) -> Output:
    from trainmark.accept.contract import Contract, read_hardware
    from trainmark.accept.node_health import check_this_node
    from trainmark.accept.titles import title_of

    contract = read_hardware(arguments.expect) if arguments.expect else Contract()
    health = check_this_node(contract, options_of(arguments).devices, arguments.timeout)
    values = {
        "format_version": 1,
        "status": "failed" if health.reason else "success",
        "host": health.host,
        "reason": health.reason or None,
        "only_read": health.only_read,
        "checks": [check.model_dump(mode="json") for check in health.checks],
    }
    warned = dict.fromkeys(title_of(one.name) for one in health.checks if one.status == "warning")
    healthy = f"healthy, with warnings: {abridge(warned)}" if warned else "healthy"
    if health.only_read:
        healthy += (
            f"; only read, for being in use or out of time: GPU {abridge(health.only_read, 16)}"
        )
    return Output(values, table([[health.reason or healthy]]), 1 if health.reason else 0)


COMMANDS = (
    Command("accept", "Judge a machine or cluster, and name what is slow", _configure, _accept),
    Command("health", "Check this node in under a minute, for Slurm", _configure_health, _health),
)
