"""Writes `mllog.txt` through mlperf-logging."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

from trainmark.files import replacing
from trainmark.masking import masked_values
from trainmark.plan.departures import Departure
from trainmark.plan.plan import Plan
from trainmark.plan.rulesets import round_of
from trainmark.records.mllog import (
    DEPARTURE_CODES_KEY,
    DEPARTURES_KEY,
    RULESET_KEY,
    TRAITS_KEY,
    line_for,
)
from trainmark.records.result import Result
from trainmark.train.observers.events import Evaluated, Moment, Observer, RunStart

_TOKEN = ":::MLLOG "
_PRECISION_NAMES = {"bf16": "bfloat16"}


class _StrictFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # a log with a line missing must not pass for a whole one

    def format(self, record: logging.LogRecord) -> str:
        return line_for(record.getMessage().partition(_TOKEN)[2])


def _departure_events(departures: tuple[Departure, ...]) -> dict[str, list[str]]:
    return {
        DEPARTURES_KEY: [departure.sentence for departure in departures],
        DEPARTURE_CODES_KEY: [str(departure.code) for departure in departures],
    }


class MLLog(Observer):
    """Writes the events that the MLPerf rules ask for."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self._path, self._plan = path, plan
        self._open("w")
        self._block_epoch: float | None = None
        self._started = False
        self._ruleset = plan.benchmark.manifest.ruleset

    def _open(self, mode: str) -> None:
        self._handler = _StrictFileHandler(self._path, mode=mode, encoding="utf-8", delay=True)
        logger = logging.Logger("trainmark.mllog")
        logger.addHandler(self._handler)
        self._log = MLLogger(logger, root_dir=re.escape(str(Path(__file__).parents[3])))

    def run_started(self, start: RunStart) -> None:
        """Write the opening events, each with the time at which it happened.

        They come late because the division depends on the data, which is read on the clock.
        """
        for key, value in masked_values(self._opening(start)).items():
            self._log.event(key, value, time_ms=start.init_start_ms)
        self._log.start("init_start", time_ms=start.init_start_ms)
        self._log.end("init_stop", time_ms=start.run_start_ms)
        self._log.start("run_start", time_ms=start.run_start_ms)
        self._log.event("train_samples", start.schedule.train_samples, time_ms=start.run_start_ms)
        self._log.event("eval_samples", start.eval_samples, time_ms=start.run_start_ms)
        self._started = True
        for evaluation in start.evaluations:
            self.evaluated(evaluation)

    def _opening(self, start: RunStart) -> dict[str, Any]:
        plan = self._plan
        return {
            "cache_clear": start.caches_cleared,
            "submission_benchmark": plan.benchmark.manifest.mlperf_name or plan.benchmark.name,
            "submission_org": plan.options.org,
            "submission_division": "closed" if start.closed_division else "open",
            "submission_status": "onprem",
            "submission_platform": f"{plan.nodes}x{plan.platform.name}",
            "seed": start.seed,
            "global_batch_size": plan.recipe.global_batch_size,
            "gradient_accumulation_steps": plan.accumulation,
            **plan.recipe.log_values(start.schedule, plan.batch_size),
            **(self._disclosures() if round_of(self._ruleset) >= (6, 0) else {}),
            RULESET_KEY: self._ruleset,
            **_departure_events(start.departures),
            TRAITS_KEY: start.traits._asdict() if start.traits else None,
        }

    def _disclosures(self) -> dict[str, Any]:
        plan = self._plan
        base = _PRECISION_NAMES.get(plan.base_precision, plan.base_precision)
        return {
            "lowest_numerical_precision_in_linear": "fp8" if plan.precision == "fp8" else base,
            "lowest_numerical_precision_in_attn": base,
            "lowest_numerical_precision_in_comm": self._lowest_precision_sent(base),
            "tensor_parallelism": 1,
            "pipeline_parallelism": 1,
            "context_parallelism": plan.layout.context_parallel_size,
            "expert_parallelism": 1,
            "micro_batch_size": plan.batch_size,
            "config_filename": "config.json",
        }

    def _lowest_precision_sent(self, base: str) -> str:
        plan, layout = self._plan, self._plan.layout
        gathers_weights = layout.shard_size > 1
        # Frozen weights are held in fp8, and so are gathered in it.
        if gathers_weights and plan.precision == "fp8" and plan.has_frozen_weights:
            return "fp8"
        # FSDP's other all-gathers and context parallelism's all-to-alls are in 16 bits.
        is_narrow = (
            gathers_weights or layout.context_parallel_size > 1 or layout.reduce_precision != "fp32"
        )
        return base if layout.is_sharded and is_narrow and base in ("bfloat16", "fp16") else "fp32"

    def _samples(self, at: Moment) -> dict[str, int]:
        return {"samples_count": at.samples} if round_of(self._ruleset) >= (4, 0) else {}

    def block_started(self, at: Moment, last_epoch: float) -> None:
        self._block_epoch = int(at.epoch) + 1
        span = {"first_epoch_num": self._block_epoch, "epoch_count": last_epoch - int(at.epoch)}
        self._log.start("block_start", metadata=span | self._samples(at), time_ms=at.time_ms)

    def evaluated(self, evaluation: Evaluated) -> None:
        manifest = self._plan.benchmark.manifest
        names, scale = manifest.logged_metrics, manifest.logged_scale
        scores = evaluation.metrics  # data without masks has no mask AP
        values = {key: scores[metric] * scale for key, metric in names.items() if metric in scores}
        accuracy = next(iter(values.values()), None) if len(names) == 1 else values
        epoch = {"epoch_num": evaluation.at.epoch, **self._samples(evaluation.at)}
        now = evaluation.at.time_ms
        self._log.start("eval_start", metadata=epoch, time_ms=evaluation.started_ms)
        self._log.end("eval_stop", metadata=epoch, time_ms=now)
        self._log.event("eval_accuracy", accuracy, metadata=epoch, time_ms=now)
        self._stop_block(evaluation.at)

    def departures_found(self, departures: tuple[Departure, ...]) -> None:
        """Correct the opening events in place, since the rules allow one event for the division."""
        corrections = {"submission_division": "open", **_departure_events(departures)}
        self._handler.close()
        lines = []
        for line in self._path.read_text(encoding="utf-8").splitlines():
            event = json.loads(line.removeprefix(_TOKEN))
            event["value"] = corrections.get(event["key"], event["value"])
            lines.append(f"{line_for(json.dumps(event))}\n")
        with replacing(self._path) as partial:
            partial.write_text("".join(lines), encoding="utf-8")
        self._open("a")

    def run_stopped(self, at: Moment, result: Result) -> None:
        if self._started:
            self._stop_block(at)
            status = "success" if result.status == "success" else "aborted"
            self._log.end("run_stop", metadata={"status": status}, time_ms=at.time_ms)

    def _stop_block(self, at: Moment) -> None:
        if self._block_epoch is not None:
            span = {"first_epoch_num": self._block_epoch, **self._samples(at)}
            self._log.end("block_stop", metadata=span, time_ms=at.time_ms)
            self._block_epoch = None

    def close(self) -> None:
        self._handler.close()
