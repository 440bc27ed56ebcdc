"""torchvision's ResNet-50, initialised as the MLPerf reference is."""

import torchvision
from torch import nn

from trainmark.errors import InputError, suggest


def build_classifier(name: str, classes: int) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"--model {name} is not a torchvision classifier. {suggest(name, known)}")
    # These two would otherwise return a tuple of outputs.
    options = {"aux_logits": False, "init_weights": True} if name in _HAVE_SIDE_HEADS else {}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    if isinstance(model, torchvision.models.ResNet):
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
                nn.init.zeros_(module.bias)
    return model


_HAVE_SIDE_HEADS = ("googlenet", "inception_v3")
