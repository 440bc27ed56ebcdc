"""DALI checks the names, types and devices of a GPU graph's arguments without a GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from nvidia.dali import Pipeline, fn

from trainmark.benchmarks.bert import dali as bert
from trainmark.benchmarks.maskrcnn import dali as maskrcnn
from trainmark.benchmarks.resnet50 import dali as resnet50
from trainmark.benchmarks.spark import dali as spark
from trainmark.data.images.dali import inputs
from trainmark.data.images.transform import Transform
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve


def assert_builds(graph, inputs):
    with Pipeline(batch_size=4, num_threads=1, device_id=None, exec_dynamic=True) as pipeline:
        (output,) = graph(*(fn.external_source(name=f"input{index}") for index in range(inputs)))
        pipeline.set_outputs(output)
    assert output.device == "gpu"
    assert pipeline.serialize()


@pytest.mark.parametrize(
    ("module", "augments", "generation", "queue_depth"),
    [
        (resnet50, True, 9, 5),
        (resnet50, True, 8, 2),
        (resnet50, False, 9, 2),
        (spark, True, 9, 2),
        (spark, False, 9, 2),
    ],
)
def test_image_graphs_build(module, augments, generation, queue_depth, monkeypatch):
    gpu = SimpleNamespace(major=generation, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    plan = resolve("resnet50", Options(platform="DGXH100"))
    pipeline = module.pipeline(plan, torch.device("cuda", 0), Transform(224, 256, 0.05), augments)
    assert pipeline.queue_depth == queue_depth
    assert_builds(pipeline.graph, inputs(augments))


def test_the_scene_graph_builds():
    assert_builds(partial(maskrcnn.graph, maskrcnn.CAFFE, True), maskrcnn.INPUTS)


def test_the_token_graph_builds():
    assert_builds(partial(bert.graph, True), 1)
