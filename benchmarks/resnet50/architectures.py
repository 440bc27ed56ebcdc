"""The names and image sizes of torchvision's classifiers, for plans, which load no torch."""

from trainmark.errors import InputError, suggest

_NAMES = """
    alexnet convnext_base convnext_large convnext_small convnext_tiny densenet121 densenet161
    densenet169 densenet201 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3
    efficientnet_b4 efficientnet_b5 efficientnet_b6 efficientnet_b7 efficientnet_v2_l
    efficientnet_v2_m efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 mnasnet0_75
    mnasnet1_0 mnasnet1_3 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small regnet_x_16gf
    regnet_x_1_6gf regnet_x_32gf regnet_x_3_2gf regnet_x_400mf regnet_x_800mf regnet_x_8gf
    regnet_y_128gf regnet_y_16gf regnet_y_1_6gf regnet_y_32gf regnet_y_3_2gf regnet_y_400mf
    regnet_y_800mf regnet_y_8gf resnet101 resnet152 resnet18 resnet34 resnet50 resnext101_32x8d
    resnext101_64x4d resnext50_32x4d shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5
    shufflenet_v2_x2_0 squeezenet1_0 squeezenet1_1 swin_b swin_s swin_t swin_v2_b swin_v2_s
    swin_v2_t vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn vgg19 vgg19_bn vit_b_16 vit_b_32
    vit_h_14 vit_l_16 vit_l_32 wide_resnet101_2 wide_resnet50_2
"""
CLASSIFIERS = tuple(_NAMES.split())
#: The least side of an image, by the beginning of the name. A smaller one is pooled away.
LEAST_IMAGE_SIZES = {
    "alexnet": 63,
    "convnext": 32,
    "densenet": 29,
    "googlenet": 15,
    "inception": 75,
    "squeezenet1_0": 21,
    "squeezenet1_1": 17,
    "vgg": 32,
}
#: These take images of one size only.
FIXED_IMAGE_SIZES = {"vit": 224, "maxvit": 224}


def check_classifier(name: str, image_size: int) -> None:
    """Refuse a network that torchvision lacks, or that cannot take images of this side."""
    if name not in CLASSIFIERS:
        raise InputError(
            f"--model {name} is not a torchvision classifier. {suggest(name, CLASSIFIERS)}"
        )
    for family, size in FIXED_IMAGE_SIZES.items():
        if name.startswith(family) and image_size != size:
            raise _wrong_size(name, "only", size, image_size)
    for family, size in LEAST_IMAGE_SIZES.items():
        if name.startswith(family) and image_size < size:
            raise _wrong_size(name, "at least", size, image_size)


def _wrong_size(name: str, bound: str, size: int, image_size: int) -> InputError:
    return InputError(
        f"--model {name} takes images of {bound} {size} pixels, but image_size is {image_size}. "
        f"Add --set image_size={size} --set eval_resize={size}."
    )
