"""What a careful user writes with each library, on the same batches and precision.

Each has channels-last memory or batches of like lengths, and trainmark's allocator setting.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import ours
import peft
import torch
import torchvision
import transformers
from ours import Round
from setting import FLOPS_PER_IMAGE, Setting
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torchvision import transforms
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from trainmark.benchmarks.maskrcnn.model import Backbone
from trainmark.hardware import device as devices
from trainmark.measure.probes import median_seconds

Row = dict[str, torch.Tensor]
devices._keep_freed_memory()


def _training(
    setting: Setting,
    optimizer: torch.optim.Optimizer,
    batches: Iterator[Any],
    loss_of: Callable[[Any], torch.Tensor],
    clip: bool = False,
) -> Round:
    device = optimizer.param_groups[0]["params"][0].device
    scaler = torch.amp.GradScaler(device.type, enabled=setting.precision == "fp16")

    def work() -> None:
        for batch in itertools.islice(batches, setting.steps):
            optimizer.zero_grad()
            with devices.autocast(device, setting.precision):
                loss = loss_of(batch)
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert loss.isfinite()

    return work


def _image_batches(setting: Setting) -> Iterator[Any]:
    steps = [
        transforms.RandomResizedCrop(224, (0.05, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = torchvision.datasets.ImageFolder(
        setting.folder / "train", transforms.Compose([*steps, normalise])
    )
    endless = torch.utils.data.RandomSampler(images, num_samples=10**8)
    on_gpu = setting.device == "cuda"
    return iter(
        torch.utils.data.DataLoader(
            images, setting.batch, sampler=endless, num_workers=setting.workers, pin_memory=on_gpu
        )
    )


def resnet(setting: Setting) -> Round:
    torch.backends.cudnn.benchmark = True
    devices.set_precision(setting.precision)
    model = torchvision.models.resnet50().to(setting.device, memory_format=torch.channels_last)

    def loss_of(batch: Any) -> torch.Tensor:
        images, labels = (part.to(setting.device, non_blocking=True) for part in batch)
        images = images.contiguous(memory_format=torch.channels_last)
        return nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)

    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    return _training(setting, optimizer, _image_batches(setting), loss_of)


def ceiling(setting: Setting) -> Round:
    """As much arithmetic as a round of ResNet-50, in large matrix multiplications."""
    devices.set_precision(setting.precision)
    device, size = torch.device(setting.device), 8192 if setting.device == "cuda" else 1024
    dtype = devices.COMPUTE_TYPES[setting.precision]
    rows, matrix = (torch.randn(count, size, device=device, dtype=dtype) for count in (4096, size))
    pixels = rows.view(4, 32, 32, size).permute(0, 3, 1, 2)
    # On a CPU, torch multiplies through MKL but convolves through oneDNN. The faster one counts.
    ways = (lambda: rows @ matrix.T, lambda: torch.conv2d(pixels, matrix[..., None, None]))
    multiply = min(ways, key=lambda way: median_seconds(way, device))
    count = round(FLOPS_PER_IMAGE * setting.batch * setting.steps / (2 * rows.numel() * size))

    def work() -> None:
        for _ in range(count):
            multiply()

    return work


def _regrouped(setting: Setting, rows: list[Row]) -> list[dict[str, torch.Tensor]]:
    """The same sequences in batches of like length, as `group_by_length` gives at its best."""
    rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    batches = []
    for first in range(0, len(rows), setting.batch):
        group = rows[first : first + setting.batch]
        batches.append({name: _joined(name, [row[name] for row in group]) for name in group[0]})
    return batches


def _joined(name: str, values: list[torch.Tensor]) -> torch.Tensor:
    if values[0].ndim == 0:
        return torch.stack(values)
    return pad_sequence(values, batch_first=True, padding_value=-100 if name == "labels" else 0)


def _rows_of(batch: Any, per_token: Row, per_sequence: Row) -> list[Row]:
    per_token = per_token | {
        "input_ids": batch["tokens"],
        "token_type_ids": batch["segments"],
        "attention_mask": torch.ones_like(batch["tokens"]),
    }
    lengths = batch["lengths"].tolist()
    columns = {name: flat.split(lengths) for name, flat in per_token.items()} | per_sequence
    return [{name: column[row] for name, column in columns.items()} for row in range(len(lengths))]


def _transformer(
    setting: Setting, model: nn.Module, batches: list[dict[str, torch.Tensor]]
) -> Round:
    model.to(setting.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return _training(
        setting, optimizer, itertools.cycle(batches), lambda batch: model(**batch).loss, clip=True
    )


def bert(setting: Setting) -> Round:
    rows = []
    for batch in ours.bert_batches(setting, kernels="plain")[1]:
        labels = torch.full_like(batch["tokens"], -100)
        labels[batch["masked_rows"]] = batch["masked_labels"]
        rows += _rows_of(batch, {"labels": labels}, {"next_sentence_label": batch["next_labels"]})
    config = transformers.BertConfig(hidden_act="gelu_pytorch_tanh")
    return _transformer(setting, transformers.BertForPreTraining(config), _regrouped(setting, rows))


def bert_rows(setting: Setting) -> Round:
    """The baseline at its best: every row has about the data's mean length, so none is padded."""
    config = transformers.BertConfig(hidden_act="gelu_pytorch_tanh")
    tokens = torch.randint(config.vocab_size, (setting.batch, 256), device=setting.device)
    batch = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(torch.rand_like(tokens, dtype=torch.float) > 0.15, -100),
        "next_sentence_label": tokens[:, 0] % 2,
    }
    return _transformer(setting, transformers.BertForPreTraining(config), [batch])


def squad(setting: Setting) -> Round:
    rows = []
    for batch in ours.squad_batches(setting, kernels="plain")[1]:
        starts, ends = batch["answers"].view(-1, 2).T
        rows += _rows_of(batch, {}, {"start_positions": starts, "end_positions": ends})
    model = transformers.BertForQuestionAnswering(transformers.BertConfig())
    return _transformer(setting, model, _regrouped(setting, rows))


def llama(setting: Setting) -> Round:
    meter = ours.llama_meter(setting, kernels="plain")
    inputs = [tokens[:, :-1] for tokens in itertools.islice(meter.synthetic.train_batches(0), 2)]
    batches = [{"input_ids": tokens, "labels": tokens, "use_cache": False} for tokens in inputs]
    return _transformer(setting, transformers.LlamaForCausalLM(meter.trainer.model.config), batches)


def lora(setting: Setting) -> Round:
    """transformers' Phi-3 is a Llama with fused q, k and v, and so takes the same two adapters."""
    meter = ours.lora_meter(setting, kernels="plain")
    inputs = [batch.tokens for batch in itertools.islice(meter.synthetic.train_batches(0), 2)]
    batches = [{"input_ids": tokens, "labels": tokens, "use_cache": False} for tokens in inputs]
    size = meter.workload.recipe.size
    config = transformers.Phi3Config(
        vocab_size=meter.workload.recipe.vocab_size,
        hidden_size=size.width,
        intermediate_size=size.inner_width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        pad_token_id=None,
        eos_token_id=2,
    )
    adapters = peft.LoraConfig(
        r=16, lora_alpha=32, lora_dropout=0.1, target_modules=["qkv_proj", "o_proj"]
    )
    model = peft.get_peft_model(transformers.Phi3ForCausalLM(config), adapters)
    return _transformer(setting, model, batches)


def maskrcnn(setting: Setting) -> Round:
    batches = [
        *map(
            _detection_batch,
            itertools.islice(ours.meter_for("maskrcnn", setting).synthetic.train_batches(0), 8),
        )
    ]
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    # Frozen norms need weights that keep values small; these are the ones trainmark starts from.
    backbone.body.load_state_dict(
        Backbone(64, (3, 4, 6, 3), 2, caffe=False).state_dict(), strict=False
    )
    model = MaskRCNN(backbone, num_classes=81)
    model.to(setting.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        1e-6,
        momentum=0.9,
    )
    return _training(
        setting, optimizer, itertools.cycle(batches), lambda batch: sum(model(*batch).values())
    )


def _detection_batch(batch: Any) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    images, targets = [], []
    per_image = (
        part.split(batch.targets.counts) for part in (batch.targets.boxes, batch.targets.labels)
    )
    for image, (height, width), boxes, labels in zip(
        batch.images, batch.sizes, *per_image, strict=True
    ):
        masks = image.new_zeros((len(boxes), height, width), dtype=torch.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes.long().tolist(), strict=True):
            mask[top:bottom, left:right] = 1
        images.append((image[:, :height, :width] / 255 + 0.45).contiguous())
        targets.append({"boxes": boxes, "labels": labels, "masks": masks})
    return images, targets


def loading(setting: Setting) -> Round:
    batches = _image_batches(setting)
    return lambda: sum(1 for _ in itertools.islice(batches, setting.steps))


def scoring(setting: Setting) -> Round:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def work() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO(setting.folder / "truth.json")
            for kind in ("bbox", "segm"):
                evaluation = COCOeval(
                    truth, truth.loadRes(str(setting.folder / f"{kind}.json")), kind
                )
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()

    return work


def overhead(setting: Setting) -> Round:
    """The very same step in a bare loop."""
    meter = ours.tiny_meter(setting)
    trainer, batches = meter.trainer, meter.synthetic.train_batches(0)

    def work() -> None:
        for batch in itertools.islice(batches, setting.steps):
            trainer.accumulate(batch, is_last=True)
            trainer.update()

    return work
