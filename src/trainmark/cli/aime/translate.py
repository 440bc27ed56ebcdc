"""Turns the flags into the words of one native command."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmark.cli.aime.flags import Flags
from trainmark.errors import InputError
from trainmark.files import safe_name
from trainmark.plan.detection import detect_platform

_DEFAULT_BATCH, _DEFAULT_SHARE = 64, 0.9
_SQUAD_FOLDER = Path("data/squad")
#: Any other --data_name is only a label for the log.
_DATA_SET = re.compile("squad|imagenet|ilsvrc", re.IGNORECASE)
_SQUAD_KEYS = {
    "max_seq_length": "max_length",
    "doc_stride": "doc_stride",
    "max_query_length": "max_query_length",
    "n_best_size": "n_best",
    "max_answer_length": "max_answer_length",
    "null_score_diff_threshold": "null_threshold",
    "vocab_file": "vocabulary",
    "cached_train_features_file": "train_cache",
    "cached_eval_features_file": "eval_cache",
}


@dataclass
class Native:
    """The trainmark command that the flags amount to. An option or setting of None is left out."""

    command: str
    benchmark: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    log_name: str = ""

    def words(self) -> list[str]:
        words = [self.command, self.benchmark]
        for key, value in self.options.items():
            if value is True:
                words.append(f"--{key}")
            elif value is not None and value is not False:
                words.append(f"--{key}={value}")
        for key, value in self.settings.items():
            if value is not None:
                words.append(f"--set={key}={_text(value)}")
        return words


def _text(value: Any) -> str:
    """Write a value so that `--set` reads it back, without quotes where it needs none."""
    is_plain = (
        isinstance(value, str)
        and re.fullmatch(r"[a-z/][\w./-]*", value)
        and value not in ("true", "false", "null", "inf", "nan")
    )
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def translate(flags: Flags, needs_gpu: bool = True) -> Native:
    """Return the native command. Each flag that has an effect on it is marked as read."""
    model = flags["model"].replace("base-base", "bert-base")
    is_bert = model.startswith("bert")
    if model == "perceiver":
        raise InputError(
            "--model perceiver is not offered. Choose a torchvision classifier or a BERT."
        )
    if flags.peek("eval_only") or (not is_bert and flags["pred_pic_label"]):
        command = "evaluate"
    elif flags["stress"] or flags["benchmark_train"]:
        command = "throughput"
    else:
        command = "run"
    native = Native(command, "squad" if is_bert else "classifier", {"model": model})
    _hardware(flags, native, is_bert, needs_gpu)
    if command == "throughput":
        _timed_steps(flags, native, is_bert)
    else:
        has_data = _data(flags, native, is_bert)
        _weights(flags, native, is_bert)
        if command == "run":
            _epochs(flags, native, is_bert, has_data)
        elif not (has_data or flags.peek("pred_pic_label")):
            raise InputError("--eval_only needs data. Add --eval_image_folder or --eval_data_file.")
        flags.satisfied("eval_only")
    if command != "evaluate":
        _optimizer(flags, native, is_bert)
    return native


def _hardware(flags: Flags, native: Native, is_bert: bool, needs_gpu: bool) -> None:
    """Set the devices, the batch, the precision and the seed, and name the log after them."""
    options, trains = native.options, native.command != "evaluate"
    gpus, on_cpu = flags["num_gpus"], flags["use_cpu"]
    platform = None if on_cpu else detect_platform()
    if needs_gpu and platform and platform.accelerator == "cpu":
        raise InputError("No GPU was found. Check the driver, or add --use_cpu.")
    mode = flags.peek("distribution_mode")
    if gpus < 1 or mode not in (None, 0, 1, 2) or (mode == 0 and gpus > 1):
        raise InputError(
            "--num_gpus must be at least 1, and --distribution_mode 1 or 2 for several."
        )
    is_data_parallel = trains and not is_bert and (flags["parallel"] or mode == 2)
    if is_data_parallel:
        native.settings["engine.data_parallel"] = 1 if on_cpu else gpus
    if is_data_parallel or mode != 2:
        flags.satisfied("distribution_mode")
    ranks = 1 if is_data_parallel else gpus
    options |= {
        "platform": "CPU" if on_cpu else None,
        "devices": ranks,
        "compile": flags["compile"],
        "no-compile": not flags["compile"],
    }
    batch_per_gpu = _batch(flags, native, gpus, ranks)
    _precision(flags, native, on_cpu)
    options["seed"] = flags["seed"] if "seed" in flags.given else flags["set_seed"]
    if trains:
        _distribution(flags, native, ranks, on_cpu)
        if not on_cpu:
            _telemetry(flags, native)
    device = platform.device_name if platform else "CPU"
    learning_rate = str(flags.peek("learning_rate")).replace(".", "")
    usual_name = f"{gpus}_{device}_{options['model']}_{batch_per_gpu}_lr{learning_rate}.txt"
    native.log_name = safe_name(flags["log_file"] or usual_name.replace(" ", ""))


def _batch(flags: Flags, native: Native, gpus: int, ranks: int) -> int:
    """Set the batches of training and evaluation, and return each GPU's share of a step."""
    total = _total_batch(flags, "batch_size", gpus) or _DEFAULT_BATCH * gpus
    accumulation = 1 if native.command == "evaluate" else flags["gradient_accumulation_steps"]
    if accumulation < 1 or total % (gpus * accumulation):
        raise InputError(
            f"A batch of {total // gpus} does not split into {accumulation} micro-batches. "
            "Change -b or -gas."
        )
    native.options |= {"batch-size": total // ranks // accumulation, "global-batch-size": total}
    eval_total = None
    if native.command != "throughput":
        eval_total = _total_batch(flags, "eval_batch_size", gpus)
    if eval_total or ranks < gpus:
        native.settings["eval_batch_size"] = (eval_total or total) // gpus
    return total // gpus


def _precision(flags: Flags, native: Native, on_cpu: bool) -> None:
    if flags["use_fp16"]:
        native.options["precision"] = "fp16"
        native.settings["engine.half_weights"] = True
    elif flags["auto_mixed_precision"]:
        native.options["precision"] = "bf16" if on_cpu else "fp16"
    else:
        native.options["precision"] = "fp32"


def _distribution(flags: Flags, native: Native, ranks: int, on_cpu: bool) -> None:
    """Set the options of DistributedDataParallel and ZeRO, if the run uses them."""
    settings = native.settings
    if "engine.data_parallel" in settings:
        return
    if ranks == 1:
        if not (flags["distributed"] or flags.peek("distribution_mode") == 1):
            return
        settings["engine.always_distribute"] = True
    flags.satisfied("distributed")
    settings["engine.find_unused_parameters"] = flags["find_unused_parameters"] or None
    if not on_cpu or flags.peek("process_group_backend") == "gloo":
        settings["engine.backend"] = flags["process_group_backend"]
    if ranks > 1:
        # `|` reads both flags, so that neither is reported as having no effect.
        settings["engine.zero"] = (flags["dist_optim"] | flags["dist_optim_190"]) or None


def _telemetry(flags: Flags, native: Native) -> None:
    if flags["no_temp"]:
        native.options["no-telemetry"] = True
    else:
        native.settings["engine.telemetry_interval_ms"] = flags["refresh_interval"]


def _timed_steps(flags: Flags, native: Native, is_bert: bool) -> None:
    steps = flags["calc_every"] if flags["stress"] else flags["benchmark_train_steps"]
    native.options |= {
        "stress": flags["stress"],
        "warmup-steps": flags["warm_up_steps"],
        "steps": steps,
    }
    flags.satisfied("synthetic_data", "mean_it_per_sec")
    if is_bert:
        native.settings["max_length"] = flags["max_seq_length"]


def _total_batch(flags: Flags, name: str, gpus: int) -> int | None:
    """Return the batch of all GPUs, from a flag for each GPU or from its `global_` twin."""
    each, total = flags[name], flags[f"global_{name}"]
    if any(size is not None and size < 1 for size in (each, total)):
        raise InputError(f"--{name} and --global_{name} must be at least 1.")
    if total and (total % gpus or each not in (None, total // gpus)):
        raise InputError(
            f"--global_{name} must be --{name} times --num_gpus. Give one that divides."
        )
    return total or (each * gpus if each else None)


def _data(flags: Flags, native: Native, is_bert: bool) -> bool:
    """Set the data that the flags name, and return whether there is any."""
    if flags["synthetic_data"]:
        return False
    has_data = _squad_data(flags, native) if is_bert else _image_data(flags, native)
    if not (has_data or flags.peek("pred_pic_label")):
        _refuse_named_data(flags, is_bert)
    return has_data


def _image_data(flags: Flags, native: Native) -> bool:
    settings = native.settings
    if flags.peek("pred_pic_label"):
        return False
    if flags["imagenet"]:
        native.options["data"] = flags["imagenet"]
        wants_score = flags["eval"]
    elif flags["train_image_folder"] or (
        native.command == "evaluate" and flags["eval_image_folder"]
    ):
        settings["train_folder"] = flags["train_image_folder"]
        settings["eval_folder"] = flags["eval_image_folder"]
        wants_score = flags["eval"] or bool(settings["eval_folder"]) or native.command == "evaluate"
        if not settings["eval_folder"]:
            share = flags["split_data"]
            settings["train_share"] = _DEFAULT_SHARE if share == 1 and wants_score else share
    else:
        return False
    native.options["workers"] = flags["num_workers"]
    if native.command == "run":
        settings |= {"engine.evaluate": wants_score, "augment": not flags["no_augmentation"]}
    return True


def _squad_data(flags: Flags, native: Native) -> bool:
    settings = native.settings
    named = flags.peek("train_data_file" if native.command == "run" else "eval_data_file")
    if not (named or _SQUAD_FOLDER.is_dir()):
        return False
    native.options["data"] = _SQUAD_FOLDER if _SQUAD_FOLDER.is_dir() else None
    if native.command == "run":
        settings |= {"train_file": flags["train_data_file"], "engine.evaluate": flags["eval"]}
    if native.command == "evaluate" or flags["eval"]:
        settings["eval_file"] = flags["eval_data_file"]
    settings |= {key: flags[name] for name, key in _SQUAD_KEYS.items() if name in flags.given}
    settings["lowercase"] = flags["do_lower_case"] or None
    settings["version"] = "2.0" if flags["version_2_with_negative"] else None
    if flags["skip_cache"]:
        settings["cache"] = "skip"
    elif flags["renew_cache"]:
        settings["cache"] = "renew"
    return True


def _refuse_named_data(flags: Flags, is_bert: bool) -> None:
    """Refuse to let synthetic data stand in for data that the flags name and that is absent."""
    name = flags.peek("data_name")
    if is_bert:
        evaluation_flag = "eval_data_file"
        fix = (
            f"Get SQuAD with `trainmark data fetch squad --out {_SQUAD_FOLDER}`, or name its files "
            "with --train_data_file and --eval_data_file."
        )
    else:
        evaluation_flag = "eval_image_folder"
        fix = "Name the images with --imagenet or --train_image_folder."
    fix += " To time synthetic data instead, add --synthetic_data."
    if _DATA_SET.search(name or ""):
        lack = f"{_SQUAD_FOLDER} does not exist" if is_bert else "no folder is named"
        raise InputError(f"--data_name is {name}, but {lack}. {fix}")
    if flags.peek(evaluation_flag):
        raise InputError(f"--{evaluation_flag} is given, but there is no data to train on. {fix}")


def _weights(flags: Flags, native: Native, is_bert: bool) -> None:
    """Set the weights or the checkpoint to start from, and a run's folder and last epoch."""
    folder = Path("model_checkpoints", flags["checkpoint_folder"] or Path(native.log_name).stem)
    options, file, epoch = native.options, flags["checkpoint_file"], 0
    if flags["pretrained"]:
        published = f"google-bert/{options['model']}" if is_bert else "torchvision"
        options["weights"] = file or published
    elif file or flags["load_from_epoch"] or native.command == "evaluate":
        path = Path(file) if file else _saved_epoch(folder, flags["load_from_epoch"] or -1)
        if native.command == "evaluate":
            options["weights"] = path
        elif number := re.fullmatch(r"epoch_(\d+)", path.stem):
            native.settings["engine.start_from"] = str(path)
            epoch = int(number[1])
        else:
            raise InputError(
                f"{path} is no epoch_<n>.pt. Add --pretrained to load only its weights."
            )
    if native.command == "run":
        options["out"] = folder
        native.settings["epochs"] = epoch + flags["num_epochs"]


def _saved_epoch(folder: Path, epoch: int) -> Path:
    """Return the newest checkpoint of an epoch. Epoch -1 is the last that was saved."""
    found = folder.glob("run_*/checkpoints/epoch_*.pt")
    by_age = sorted(found, key=lambda path: path.stat().st_mtime)
    saved = {int(path.stem.removeprefix("epoch_")): path for path in by_age}
    if not saved or (epoch != -1 and epoch not in saved):
        wanted = "checkpoint" if epoch == -1 else f"checkpoint of epoch {epoch}"
        raise InputError(
            f"{folder} holds no {wanted}. Train first with "
            "the same flags, or give --checkpoint_folder, --checkpoint_file or --pretrained."
        )
    return saved[max(saved) if epoch == -1 else epoch]


def _epochs(flags: Flags, native: Native, is_bert: bool, has_data: bool) -> None:
    """Set what a run does in each epoch: its saves, its progress lines, its learning rate."""
    settings = native.settings
    settings["engine.epoch_checkpoints"] = not flags["skip_checkpoint"]
    if not has_data:
        settings["engine.synthetic_samples"] = flags["num_synth_data"]
    is_charted = "engine.telemetry_interval_ms" in settings and flags["live_plot"]
    if flags["no_benchmark"]:
        settings["engine.report_every"] = 0
    elif not is_charted:
        settings["engine.report_every"] = flags["calc_every"]
    if is_bert:
        settings |= {
            "evals_per_epoch": 1,
            "pretrained": False,
            "max_length": flags["max_seq_length"],
            "warmup_share": flags["warmup_proportion"],
        }
    elif flags["constant_learning_rate"]:
        settings["decay_divisor"] = 1
    else:
        settings |= {
            "decay_every_epochs": flags["step_lr"],
            "decay_divisor": flags["lr_decay_factor"],
        }


def _optimizer(flags: Flags, native: Native, is_bert: bool) -> None:
    native.settings["learning_rate"] = flags["learning_rate"]
    if is_bert:
        native.settings["targets"] = {}
    else:
        native.settings["optimizer"] = (flags["optimizer"] or "sgd").lower()
