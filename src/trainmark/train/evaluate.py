"""The `evaluate` task: scores weights with the same code as a run."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainmark.hardware.device import autocast
from trainmark.launch.ranks import Ranks
from trainmark.plan.plan import Plan
from trainmark.train.evaluation_outputs import writing_outputs
from trainmark.train.state import check_counted
from trainmark.train.workload import make_workload


def score_weights(plan: Plan, ranks: Ranks, output_folder: Path | None) -> dict[str, Any]:
    seed = plan.options.seed or 0
    workload = make_workload(plan, ranks, seed, purpose="evaluate", output_folder=output_folder)
    with ExitStack() as stack:
        if workload.output_folder:
            stack.enter_context(writing_outputs(workload.output_folder, workload.output_file_names))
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
        "precision": plan.base_precision,
        "loader": plan.loader,
        "data": asdict(data),
    }
