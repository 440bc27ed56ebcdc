"""torchvision's bottleneck ResNet, with its stem and blocks as operators."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.models.resnet import ResNet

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
