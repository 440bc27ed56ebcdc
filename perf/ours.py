"""trainmark's side of each comparison. Each function returns a callable that does one round."""

import itertools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inputs import public_data
from setting import Setting

from trainmark.benchmarks.maskrcnn.coco import read_document
from trainmark.benchmarks.maskrcnn.scoring import Scorer
from trainmark.hardware.device import claim_device
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure.meter import Meter
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.clock import Clock
from trainmark.train.observers.events import RunStart
from trainmark.train.observers.metrics import MetricsLog
from trainmark.train.observers.progress import Progress, StarvationWatch
from trainmark.train.observers.telemetry import GpuTelemetry
from trainmark.train.state import RunState

Round = Callable[[], object]


def meter_for(benchmark: str, setting: Setting, **options: Any) -> Meter:
    chosen = Options(
        devices=1,
        batch_size=setting.batch,
        scaling="rescale",
        precision=setting.precision,
        seed=0,
        **options,
    )
    plan = resolve(benchmark, chosen)
    return Meter(plan, Ranks(Placement(), *claim_device(plan, Placement())), StopRequest())


def _training(meter: Meter, batches: Any, setting: Setting) -> Round:
    def work() -> None:
        _, ending = meter.time_steps(setting.steps, batches)
        assert ending is None, ending

    return work


def resnet(setting: Setting) -> Round:
    meter = meter_for("resnet50", setting, data=setting.folder)
    meter.workload.open_data()
    return _training(meter, meter.workload.train_batches(0), setting)


ceiling = resnet


def bert_batches(setting: Setting, **options: Any) -> tuple[Meter, list[Any]]:
    """One round's batches, so that both sides work on the same sequences in every round."""
    meter = meter_for("bert", setting, model="bert-base-uncased", **options)
    return meter, list(itertools.islice(meter.synthetic.train_batches(0), setting.steps))


def bert(setting: Setting) -> Round:
    meter, batches = bert_batches(setting)
    return _training(meter, itertools.cycle(batches), setting)


def bert_rows(setting: Setting) -> Round:
    """Without `linear`, whose gain comes from processors on which MKL is slow."""
    meter, batches = bert_batches(setting, kernels="plain")
    return _training(meter, itertools.cycle(batches), setting)


def squad_batches(setting: Setting, **options: Any) -> tuple[Meter, list[Any]]:
    source = public_data("squad/xquad.en.json")
    for name in ("train.json", "dev.json") if source else ():
        shutil.copyfile(source, setting.folder / name)
    data = source and setting.folder
    meter = meter_for("squad", setting, model="bert-base-uncased", data=data, **options)
    if source:
        meter.workload.open_data()
    batches = meter.workload.train_batches(0) if source else meter.synthetic.train_batches(0)
    return meter, list(itertools.islice(batches, setting.steps))


def squad(setting: Setting) -> Round:
    meter, batches = squad_batches(setting)
    return _training(meter, itertools.cycle(batches), setting)


def llama_meter(setting: Setting, **options: Any) -> Meter:
    length = 1024 if setting.device == "cpu" else 8192
    return meter_for(
        "llama31_8b", setting, model="llama-150m", settings={"max_length": length}, **options
    )


def llama(setting: Setting) -> Round:
    meter = llama_meter(setting)
    return _training(meter, meter.synthetic.train_batches(0), setting)


def lora_meter(setting: Setting, **options: Any) -> Meter:
    length = 1024 if setting.device == "cpu" else 8192
    return meter_for(
        "llama2_70b_lora", setting, model="llama2-170m", settings={"max_length": length}, **options
    )


def lora(setting: Setting) -> Round:
    meter = lora_meter(setting)
    return _training(meter, meter.synthetic.train_batches(0), setting)


def maskrcnn(setting: Setting) -> Round:
    """Without the made-up proposals, which torchvision's model cannot be given."""
    meter = meter_for("maskrcnn", setting)
    batches = (batch._replace(near_boxes=None) for batch in meter.synthetic.train_batches(0))
    return _training(meter, batches, setting)


def loading(setting: Setting) -> Round:
    workload = meter_for("resnet50", setting, data=setting.folder).workload
    workload.open_data()
    batches = workload.train_batches(0)
    return lambda: sum(1 for _ in itertools.islice(batches, setting.steps))


def scoring(setting: Setting) -> Round:
    def work() -> None:
        scorer = Scorer(read_document(setting.folder / "truth.json"), "truth")
        for kind in ("bbox", "segm"):
            scorer.average_precision(
                json.loads((setting.folder / f"{kind}.json").read_text()), kind
            )

    return work


def tiny_meter(setting: Setting) -> Meter:
    return meter_for("bert", setting, quick=True, settings={"max_length": 8})


def overhead(setting: Setting) -> Round:
    """The real loop with a run's observers, around a step so small that their cost shows."""
    meter = tiny_meter(setting)
    plan, batches, state = meter.workload.plan, meter.synthetic.train_batches(0), RunState(0, 0)
    clock, telemetry = Clock(meter.workload.device), GpuTelemetry(plan, meter.workload.ranks)
    observers = [
        MetricsLog(Path(setting.folder, "metrics.jsonl")),
        Progress(plan, telemetry.view),
        StarvationWatch(print),
    ]
    loop = meter.loop(state, clock, observers)
    telemetry.start(lambda: clock.elapsed_s)
    clock.start()
    for observer in observers:
        observer.run_started(RunStart(0, plan.schedule(1), 0, False, False, 0, 0, loop.moment(0)))
    return lambda: loop.train_until(state.step + setting.steps, batches)
