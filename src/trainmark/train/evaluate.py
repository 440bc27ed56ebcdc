"""The `evaluate` task: scores weights with the same code as a run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainmark.data.preparation.ledger import Ledger, Sum
from trainmark.data.preparation.parallel_reads import crc_of
from trainmark.files import refuse_to_replace
from trainmark.hardware.device import autocast
from trainmark.launch.ranks import Ranks
from trainmark.plan.plan import Plan
from trainmark.train.state import check_counted
from trainmark.train.workload import make_workload

_LEDGER = ".trainmark-evaluate.json"


@contextmanager
def _writing_outputs(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Refuse to begin if a file of these names is not as an earlier evaluation left it."""
    written = (Ledger.read(folder / _LEDGER) or Ledger()).files
    unchanged = [name for name, found in _sums(folder, names).items() if written.get(name) == found]
    refuse_to_replace(folder / name for name in names if name not in unchanged)
    try:
        yield
    finally:
        if sums := _sums(folder, names):
            Ledger(files=written | sums).write(folder / _LEDGER)


def _sums(folder: Path, names: Sequence[str]) -> dict[str, Sum]:
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    return {name: (path.stat().st_size, crc_of(path)) for name, path in paths.items()}


def score_weights(plan: Plan, ranks: Ranks, output_folder: Path | None) -> dict[str, Any]:
    """Evaluate the plan's `--weights` once, and return what `evaluate --json` prints."""
    seed = plan.options.seed or 0
    workload = make_workload(plan, ranks, seed, purpose="evaluate", output_folder=output_folder)
    with ExitStack() as stack:
        if workload.output_folder:
            stack.enter_context(
                _writing_outputs(workload.output_folder, workload.output_file_names)
            )
        model = workload.build_model().eval()
        if plan.compile:
            workload.compile(model)
        stack.enter_context(closing(workload))
        data = workload.open_data()
        with torch.no_grad(), autocast(ranks.device, plan.precision):
            evaluation = workload.evaluate(model)
    check_counted(evaluation.samples, data)
    return {
        "metrics": evaluation.metrics,
        "eval_samples": evaluation.samples,
        "model": workload.model_name,
        "world_size": plan.world_size,
        # Weights that are held in fp8 are scored so rounded.
        "precision": plan.precision if plan.has_frozen_weights else plan.base_precision,
        "loader": plan.loader,
        "data": asdict(data),
    }
