"""How long one trial may take, as the scheduler or the launch variables say."""

import os
import re
import time

_DURATION = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")


def trial_limit_s(usual_trials: int) -> float | None:
    """The running Slurm job's time left, else one trial's share of `WALLTIME`."""
    end, whole, trials = (
        os.environ.get(name, "").strip() for name in ("SLURM_JOB_END_TIME", "WALLTIME", "NEXP")
    )
    if end.isdecimal():
        return int(end) - time.time()
    seconds = slurm_seconds(whole)
    count = (int(trials) if trials.isdecimal() else 0) or usual_trials
    return seconds / count if seconds else None


def slurm_seconds(text: str) -> int | None:
    """A value of `sbatch --time`. None if it is malformed or sets no limit."""
    if not (match := _DURATION.fullmatch(text)):
        return None
    days, parts = match[1], match[2].split(":")
    # Without days, only the three-part form starts with hours.
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    clock_s = sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 86_400 + clock_s or None
