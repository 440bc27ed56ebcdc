"""Prints what launches a command on a cluster, for `--emit`.

job         describes the command, its nodes and its files, whatever starts it
scripts     words the calls of the launch scripts, for Slurm and Docker
pbs         writes a job script
kubernetes  writes a manifest
"""

import argparse
import os
from collections.abc import Sequence
from typing import NamedTuple

from trainmark.api import Preview
from trainmark.cli.arguments import Parser
from trainmark.cli.command import Output
from trainmark.cli.emit import kubernetes, pbs, scripts
from trainmark.cli.emit.job import ClusterJob, measuring_job, training_job
from trainmark.errors import InputError
from trainmark.masking import MASK, is_masked, masked
from trainmark.plan.own_model import model_path

_SCHEDULERS = ("sbatch", "pbs", "kubernetes")
_HUB_NOTE = (
    "The job's first node must get the config of {} from the Hugging Face hub or its cache. If it "
    "has neither, download config.json here, and name that file in its place."
)


class Emitted(NamedTuple):
    """A script or a manifest, and what its reader must know before submitting it."""

    text: str
    notes: tuple[str, ...] = ()


def add_emit_options(parser: Parser, has_docker: bool = False) -> None:
    add = parser.add_argument
    choices = (*_SCHEDULERS, "docker") if has_docker else _SCHEDULERS
    add("--emit", choices=choices, help="only print what launches this on a cluster")
    add("--image", metavar="IMAGE", help="the container for --emit (default: $CONT)")
    add(
        "--volume",
        type=kubernetes.parse_claim,
        action="append",
        metavar="CLAIM:PATH",
        help="a PersistentVolumeClaim for --emit kubernetes; repeatable",
    )


def wants_emit(arguments: argparse.Namespace) -> bool:
    """Return whether `--emit` was given, and refuse options that would go unused."""
    if arguments.image is not None and not arguments.emit:
        raise InputError("--image names the container for --emit. Add that, or leave it out.")
    if arguments.image == "":
        raise InputError("--image is empty. Is a shell variable unset?")
    if arguments.volume and arguments.emit != "kubernetes":
        raise InputError("--volume is for --emit kubernetes. Add that, or leave it out.")
    if arguments.emit and arguments.platform is None:
        raise InputError(
            "--emit needs --platform, since the job may run on other hardware than this machine's."
        )
    return bool(arguments.emit)


def emit_training(preview: Preview, arguments: argparse.Namespace) -> Emitted:
    """Return what runs all of a plan's trials."""
    if preview.plan.options.resume or arguments.auto_resume:
        raise InputError(
            "What --emit prints resumes by itself. Leave out the option, and submit the same "
            "script or manifest again. Under Slurm, set JOB_NAME."
        )
    if arguments.emit in ("sbatch", "docker"):
        emitted = Emitted(scripts.training_commands(preview, arguments.emit, arguments.image))
    else:
        emitted = _emit(training_job(preview, has_out=bool(arguments.out)), arguments)
    return _noting_masks(emitted)


def emit_measuring(
    arguments: argparse.Namespace, minutes: float, models: Sequence[str] = ()
) -> Output:
    """Return what runs the parsed command on a cluster, within a time limit of `minutes`.

    `models` are those that it trains, as their lookup has named them.
    """
    text, notes = _noting_masks(_emit(measuring_job(arguments, minutes, models), arguments))
    notes += tuple(_HUB_NOTE.format(model) for model in models if _needs_the_hub(model))
    return Output({"format_version": 1, "commands": text}, text, complaint=" ".join(notes))


def _needs_the_hub(model: str) -> bool:
    return "/" in model and not (model_path(model) or model.startswith("timm/"))


def _noting_masks(emitted: Emitted) -> Emitted:
    if not is_masked(masked(emitted.text)):
        return emitted
    note = f"An address's password or query is printed as {MASK}. Put it back before you submit."
    return emitted._replace(notes=(*emitted.notes, note))


def _emit(job: ClusterJob, arguments: argparse.Namespace) -> Emitted:
    if arguments.emit == "sbatch":
        return Emitted(scripts.measuring_command(job, arguments.image))
    image = arguments.image or os.environ.get("CONT") or None
    if arguments.emit == "pbs":
        return Emitted(pbs.job_script(job, image))
    return Emitted(*kubernetes.manifest(job, image, arguments.volume or ()))
