"""torchvision's ResNet-50, initialised as the MLPerf reference is."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

from trainmark.errors import InputError, suggest
from trainmark.kernels import requirements
from trainmark.kernels.operator import Operator

_FUSED = "trainmark.benchmarks.resnet50.tuned.blocks"


def _stem(convolution: Any, norm: Any, pool: Any, images: torch.Tensor) -> torch.Tensor:
    pooled: torch.Tensor = pool(norm(convolution(images)).relu_())
    return pooled


def _bottleneck(block: Any, maps: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = block(maps)
    return output


def _between_relus(form: Callable[..., torch.Tensor], block: Any, maps: torch.Tensor) -> Any:
    """Going backward, a tuned block undoes the ReLU before it instead of its own last one."""
    return form(block, maps.relu()).relu()


stem = Operator("stem", _stem, f"{_FUSED}:stem", requirements.triton_in_16_bits)
bottleneck = Operator(
    "bottleneck",
    _bottleneck,
    f"{_FUSED}:bottleneck",
    requirements.triton_in_16_bits,
    _between_relus,
)


class BottleneckNetwork(ResNet):  # type: ignore[misc]
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classify(self.run_stem(images))

    def run_stem(self, images: torch.Tensor) -> torch.Tensor:
        return stem(self.conv1, self.bn1, self.maxpool, images)

    def classify(self, maps: torch.Tensor) -> torch.Tensor:
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            for block in stage:
                maps = bottleneck(block, maps)
        # This ReLU changes no value. It is there for the last block's backward pass.
        logits: torch.Tensor = self.fc(self.avgpool(maps.relu()).flatten(1))
        return logits


def _compile_stem(network: Any) -> None:
    network.run_stem = torch.compile(network.run_stem)


def _compile_blocks(network: Any) -> None:
    network.classify = torch.compile(network.classify)


#: Each can be compiled while the other runs fused.
COMPILABLE_PARTS = {stem.name: _compile_stem, bottleneck.name: _compile_blocks}


_HAVE_SIDE_HEADS = ("googlenet", "inception_v3")
_BOTTLENECKS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3], "resnet152": [3, 8, 36, 3]}


def build_classifier(name: str, classes: int) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"--model {name} is not a torchvision classifier. {suggest(name, known)}")
    # These two would otherwise return a tuple of outputs.
    options = {"aux_logits": False, "init_weights": True} if name in _HAVE_SIDE_HEADS else {}
    model: nn.Module
    if name in _BOTTLENECKS:
        model = BottleneckNetwork(Bottleneck, _BOTTLENECKS[name], classes)
    else:
        model = torchvision.models.get_model(name, num_classes=classes, **options)
    if isinstance(model, torchvision.models.ResNet):
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
                nn.init.zeros_(module.bias)
    return model


def build_pretrained(name: str) -> nn.Module:
    """With torchvision's own ImageNet weights, which it downloads once."""
    model = build_classifier(name, 1000)
    try:
        trained = torchvision.models.get_model(name, weights="DEFAULT", progress=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"torchvision could not fetch the weights of {name}: {error}. "
            "Download them elsewhere, and name the file."
        ) from None
    wanted = model.state_dict()
    model.load_state_dict({key: own for key, own in trained.state_dict().items() if key in wanted})
    return model
