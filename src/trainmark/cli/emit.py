"""Words the shell command that launches a plan, for `plan --emit`."""

import json
import os
import re
import shlex
from importlib import resources
from pathlib import Path
from typing import Literal

from trainmark.api import Preview
from trainmark.errors import InputError
from trainmark.plan.benchmarks import builtin_folders
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan

Launcher = Literal["sbatch", "docker"]
_DEFAULT_IMAGE = "trainmark"
#: The launch variables carry these, and the scripts clear the caches unless told not to.
_IN_VARIABLES = ("platform", "nodes", "devices", "data", "out", "seed", "runs", "clear_caches")


def launch_commands(preview: Preview, launcher: Launcher) -> str:
    """Return the launch variables and the script that run all of a plan's trials."""
    plan, trials = preview.plan, preview.trials
    _check_can_launch(plan, launcher)
    root = Path(str(resources.files("trainmark.benchmarks"))).resolve().parent
    variables = {name: shlex.quote(str(value)) for name, value in _variables(plan, trials).items()}
    if plan.data is None and not plan.options.quick:
        variables["DATADIR"] = '"${DATADIR:?Set it to the folder of the data set.}"'
    if launcher == "sbatch":
        command = ["sbatch", f"--nodes={plan.nodes}", f"--time={preview.walltime_minutes}"]
        script = root / "slurm/run.sub"
    else:
        variables["CONT"] = f'"${{CONT:-{_DEFAULT_IMAGE}}}"'
        command, script = [], root / "containers/run_with_docker.sh"
    lines = [f"{name}={value}" for name, value in variables.items()]
    return " \\\n".join([*lines, shlex.join([*command, str(script)])])


def _check_can_launch(plan: Plan, launcher: Launcher) -> None:
    if plan.options.platform is None:
        raise InputError(
            "--emit needs --platform, since the job may run on other hardware than this machine's."
        )
    if plan.locator not in builtin_folders():
        raise InputError("The launch scripts run only benchmarks in benchmarks/. Move it there.")
    if plan.options.resume:
        raise InputError("The launch scripts resume by themselves. Set JOB_NAME, not --resume.")
    if launcher == "docker" and plan.nodes > 1:
        raise InputError("Docker runs on one node. For several, use --emit sbatch.")
    _check_mounts(plan, launcher)


def _check_mounts(plan: Plan, launcher: Launcher) -> None:
    """Refuse a path with a separator that Slurm's runtimes and MOUNTS have no way to quote."""
    mounted: dict[str, object] = {"--weights": _weights_folder(plan)}
    if launcher == "sbatch" and os.environ.get("CONT"):
        options = plan.options
        # The scripts follow links to these two.
        mounted |= {"--data": plan.data and plan.data.resolve(), "--out": options.out.resolve()}
        mounted["--platform"] = options.platform
    for flag, path in mounted.items():
        if re.search("[,:\n]", str(path or "")):
            raise InputError(
                f"{flag} needs {path} mounted in the container, but the path of a mount cannot "
                "have a comma, a colon or a line break. Move or rename that."
            )


def _weights_folder(plan: Plan) -> Path | None:
    """Return the folder to mount for `--weights`, or None if they are a name on the hub."""
    weights = Path(plan.options.weights or "")
    if not weights.is_absolute():
        return None
    return weights if weights.is_dir() else weights.parent


def _variables(plan: Plan, trials: int) -> dict[str, object]:
    options = plan.options
    variables: dict[str, object] = {
        "BENCHMARK": plan.locator,
        "DGXSYSTEM": options.platform,
        "DGXNNODES": plan.nodes,
        "DGXNGPU": plan.devices,
        "NEXP": trials,
        "LOGDIR": options.out.absolute(),
        # Also where they are empty, so that a value left in the shell cannot change the plan.
        "SEED": "" if options.seed is None else options.seed,
        "EXTRA_CONFIG": "",
        "EXTRA_PARAMS": shlex.join(_other_options(options)),
        "DATADIR": plan.data or "",
    }
    if folder := _weights_folder(plan):
        variables["MOUNTS"] = f"{folder}:{folder}:ro"
    return variables


def _other_options(options: Options) -> list[str]:
    """Return the options that no launch variable carries, as words of a command."""
    words = []
    for key, value in options:
        flag = key.replace("_", "-")
        if key in (*_IN_VARIABLES, "settings") or value == Options.model_fields[key].default:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag}={value}")
    settings = options.settings.items()
    return words + [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings]
