"""The networks: torchvision's classifiers, with ResNet-50's stem and blocks as operators.

An operator has the eager implementation that stands here, and a fused one in tuned/blocks.py.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

from trainmark import Operator, kernel_requirements
from trainmark.errors import InputError, suggest

_BLOCKS_PER_STAGE = {
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
_HAVE_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build_classifier(name: str, classes: int) -> nn.Module:
    """Build torchvision's network of this name, with torchvision's initial weights."""
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"--model {name} is not a torchvision classifier. {suggest(name, known)}")
    if name in _BLOCKS_PER_STAGE:
        return BottleneckNetwork(Bottleneck, _BLOCKS_PER_STAGE[name], classes)
    # These two would otherwise return a tuple of outputs.
    options = {"aux_logits": False, "init_weights": True} if name in _HAVE_AUXILIARY_HEADS else {}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    return model


def build_pretrained(name: str) -> nn.Module:
    """Build the network with torchvision's ImageNet weights, which torchvision downloads once."""
    model = build_classifier(name, 1000)
    try:
        trained = torchvision.models.get_model(name, weights="DEFAULT", progress=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"torchvision could not fetch the weights of {name}: {error}. "
            "Download them elsewhere, and name the file."
        ) from None
    # Leaves out the weights of any auxiliary heads.
    wanted, tensors = model.state_dict(), trained.state_dict()
    model.load_state_dict({key: tensors[key] for key in tensors if key in wanted})
    return model


class BottleneckNetwork(ResNet):  # type: ignore[misc]
    """torchvision's ResNet of bottleneck blocks (v1.5), run through the operators below."""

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


def _stem(convolution: Any, batch_norm: Any, pool: Any, images: torch.Tensor) -> torch.Tensor:
    pooled: torch.Tensor = pool(batch_norm(convolution(images)).relu_())
    return pooled


def _bottleneck(block: Any, maps: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = block(maps)
    return output


def _between_relus(
    implementation: Callable[..., torch.Tensor], block: Any, maps: torch.Tensor
) -> torch.Tensor:
    """Run a block between two ReLUs, as in the network, so that the self-check can compare it.

    The fused block differentiates the ReLU before it, instead of its last one.
    """
    return implementation(block, maps.relu()).relu()


stem = Operator(
    "stem",
    eager=_stem,
    fused_path="trainmark.benchmarks.resnet50.tuned.blocks:stem",
    why_unsupported=kernel_requirements.triton_in_16_bits,
)
bottleneck = Operator(
    "bottleneck",
    eager=_bottleneck,
    fused_path="trainmark.benchmarks.resnet50.tuned.blocks:bottleneck",
    why_unsupported=kernel_requirements.triton_in_16_bits,
    call_in_check=_between_relus,
)


def _compile_stem(network: Any) -> None:
    network.run_stem = torch.compile(network.run_stem)


def _compile_blocks(network: Any) -> None:
    network.classify = torch.compile(network.classify)


#: Each can be compiled while the other runs fused.
COMPILABLE_PARTS = {stem.name: _compile_stem, bottleneck.name: _compile_blocks}
