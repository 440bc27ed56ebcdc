"""Lists every flag with AIME's default. The parser and the reference page come from here."""

import argparse
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from trainmark.cli.arguments import Parser

_ELSEWHERE = "it does not apply with this model and these other flags"


class Flag(NamedTuple):
    """One flag of aime-team/pytorch-benchmarks."""

    short: str
    name: str
    #: `None` for a switch.
    kind: Callable[[str], Any] | None
    default: Any
    help: str
    only: Literal["", "images", "bert"] = ""
    #: Why it does nothing here, if so.
    needless: str = ""


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


FLAGS = (
    Flag("-ne", "num_epochs", int, 10, "Epochs to train; further epochs when resuming"),
    Flag("-b", "batch_size", int, None, "Batch per GPU; 64 unless the global batch is given"),
    Flag("-gb", "global_batch_size", int, None, "Batch over all GPUs"),
    Flag("-eb", "eval_batch_size", int, None, "Evaluation batch per GPU; else the training batch"),
    Flag("-geb", "global_eval_batch_size", int, None, "Evaluation batch over all GPUs"),
    Flag("-ng", "num_gpus", int, 1, "GPUs; processes with --use_cpu"),
    Flag("-m", "model", str, "resnet50", "A torchvision classifier, or a BERT for SQuAD"),
    Flag("-pt2", "compile", None, False, "Use torch.compile; fp32 stays fp32"),
    Flag("-ev", "eval", None, False, "Evaluate after each epoch"),
    Flag("-eo", "eval_only", None, False, "Evaluate a checkpoint or pretrained weights"),
    Flag(
        "-nw", "num_workers", int, None, "Loader processes per GPU; else chosen by cores", "images"
    ),
    Flag("-amp", "auto_mixed_precision", None, False, "Use AMP: fp16, or bf16 on a CPU"),
    Flag("-dp", "parallel", None, False, "DataParallel: one process drives all GPUs", "images"),
    Flag("-ddp", "distributed", None, False, "DistributedDataParallel even on one GPU"),
    Flag("-tf", "train_image_folder", str, None, "Training images, a folder per class", "images"),
    Flag("-ef", "eval_image_folder", str, None, "Evaluation images; implies --eval", "images"),
    Flag("-lr", "learning_rate", float, 0.001, "The learning rate at the start"),
    Flag("-slr", "step_lr", int, 30, "Epochs between decays of the learning rate", "images"),
    Flag(
        "-ldf",
        "lr_decay_factor",
        float,
        10,
        "What each decay divides the learning rate by",
        "images",
    ),
    Flag("-cl", "constant_learning_rate", None, False, "Never decay the learning rate", "images"),
    Flag("-sd", "split_data", float, 1, "Share to train on; the rest is evaluated", "images"),
    Flag("-le", "load_from_epoch", int, 0, "Continue from this epoch; -1 is the last saved"),
    Flag("-w", "warm_up_steps", int, 10, "Steps of each epoch that the mean leaves out"),
    Flag("-nt", "no_temp", None, False, "No GPU telemetry"),
    Flag("-f", "use_fp16", None, False, "Keep the weights themselves in fp16"),
    Flag("-mi", "mean_it_per_sec", None, False, "Print the throughput after the warm-up"),
    Flag("-s", "set_seed", int, None, "The same as --seed"),
    Flag("-se", "seed", int, None, "The random seed; else a random one"),
    Flag("-ce", "calc_every", int, 10, "Steps between progress lines"),
    Flag("-lp", "live_plot", None, False, "Chart temperature and fan in the terminal, not lines"),
    Flag("-ri", "refresh_interval", int, 500, "Milliseconds between GPU readings"),
    Flag("-pl", "pred_pic_label", str, None, "Classify this picture", "images"),
    Flag("-in", "imagenet", str, None, "The ImageNet folder", "images"),
    Flag("-ln", "log_file", str, None, "The summary's name in log/; else from the settings"),
    Flag(
        "-cf", "checkpoint_folder", str, None, "A folder in model_checkpoints/; else the log's name"
    ),
    Flag("-cfi", "checkpoint_file", str, None, "A checkpoint to continue from, or weights to load"),
    Flag("-op", "optimizer", str, None, "SGD (the default) or Lamb; BERT uses Adam", "images"),
    Flag("-do", "dist_optim", None, False, "Shard the optimizer's state with PyTorch's ZeRO"),
    Flag("-do9", "dist_optim_190", None, False, "The same as --dist_optim"),
    Flag("-dm", "distribution_mode", int, None, "0 is one GPU, 1 --distributed, 2 --parallel"),
    Flag("-pm", "pin_memory", boolean, True, "", needless="batches for a GPU are always pinned"),
    Flag(
        "-bb", "benchmark_backend", None, False, "", needless="cuDNN always tunes for fixed shapes"
    ),
    Flag("-syn", "synthetic_data", None, False, "Synthetic data; the default when none is named"),
    Flag("-ni", "num_synth_data", int, 100_000, "Synthetic samples in an epoch"),
    Flag("-ad", "average_duration", None, False, "", needless="all ranks share one wall clock"),
    Flag("-ag", "average_gradients", None, False, "", needless="gradients are always averaged"),
    Flag("-pb", "process_group_backend", str, "nccl", "nccl or gloo; a CPU always uses gloo"),
    Flag("-lb", "log_benchmark", None, False, "Put the progress lines in the log too"),
    Flag("-na", "no_augmentation", None, False, "Train on centre crops without flips", "images"),
    Flag("-pt", "pretrained", None, False, "Start from --checkpoint_file, or published weights"),
    Flag("-bt", "benchmark_train", None, False, "Time a few steps on synthetic data"),
    Flag("-bts", "benchmark_train_steps", int, 60, "Timed steps of --benchmark_train"),
    Flag("-dn", "data_name", str, None, "A label for the log; squad reads ./data/squad"),
    Flag("-tdf", "train_data_file", str, None, "SQuAD JSON to train on", "bert"),
    Flag("-edf", "eval_data_file", str, None, "SQuAD JSON to evaluate on", "bert"),
    Flag("-msl", "max_seq_length", int, 384, "Tokens in a window", "bert"),
    Flag("-ds", "doc_stride", int, 128, "Tokens from one window to the next", "bert"),
    Flag("-mql", "max_query_length", int, 64, "Most tokens of a question", "bert"),
    Flag("-wp", "warmup_proportion", float, 0.1, "Share of the steps for warm-up", "bert"),
    Flag("-nbs", "n_best_size", int, 20, "Candidate answers kept", "bert"),
    Flag("-mal", "max_answer_length", int, 30, "Most tokens of an answer", "bert"),
    Flag(
        "-gas",
        "gradient_accumulation_steps",
        int,
        1,
        "Split each batch into this many micro-batches",
    ),
    Flag("-dlc", "do_lower_case", None, False, "Insist on an uncased vocabulary", "bert"),
    Flag("-v2n", "version_2_with_negative", None, False, "SQuAD 2.0", "bert"),
    Flag(
        "-nsd", "null_score_diff_threshold", float, 0.0, "The margin for giving no answer", "bert"
    ),
    Flag("-vf", "vocab_file", str, None, "A vocab.txt; else the model's from the hub", "bert"),
    Flag("-sc", "skip_checkpoint", None, False, "Save no checkpoint after each epoch"),
    Flag("-sca", "skip_cache", None, False, "Neither read nor write cached features", "bert"),
    Flag("-ctf", "cached_train_features_file", str, None, "The training features' cache", "bert"),
    Flag("-cef", "cached_eval_features_file", str, None, "The evaluation features' cache", "bert"),
    Flag("-rnc", "renew_cache", None, False, "Make the features again", "bert"),
    Flag("-nb", "no_benchmark", None, False, "Print no throughput"),
    Flag("-up", "find_unused_parameters", None, False, "The DistributedDataParallel option"),
    Flag("-st", "stress", None, False, "Train on synthetic data until stopped"),
    Flag("-cpu", "use_cpu", None, False, "Compute on the CPU"),
)


def describe(flag: Flag) -> str:
    """Return a flag's line of help."""
    text = f"No effect: {flag.needless}" if flag.needless else flag.help
    return text + {"": "", "images": " (image models)", "bert": " (BERT)"}[flag.only]


def add_flags(parser: Parser) -> None:
    """Add the flags. One that is not given leaves no attribute, so `Flags` knows which were."""
    for flag in FLAGS:
        options: dict[str, Any] = {"type": flag.kind} if flag.kind else {"action": "store_true"}
        if flag.name == "log_file":
            options |= {"nargs": "?", "const": None}
        names = [flag.short, f"--{flag.name}"]
        if flag.name == "eval_image_folder":
            names.append("--eval_folder")
        parser.add_argument(*names, default=argparse.SUPPRESS, help=describe(flag), **options)
    parser.add_options(["set", "json"])
    parser.add_argument("--dry-run", action="store_true", help="only print the native command")


class Flags:
    """Remembers which flags were read, so that the others can be reported as having no effect."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._defaults = {flag.name: flag.default for flag in FLAGS}
        self.given = {key: value for key, value in vars(arguments).items() if key in self._defaults}
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self.peek(name)

    def satisfied(self, *names: str) -> None:
        """Mark flags as read, because what they ask for happens anyway."""
        self._read.update(names)

    def peek(self, name: str) -> Any:
        """Return a flag's value without marking it as read."""
        return self.given.get(name, self._defaults[name])

    def without_effect(self) -> list[str]:
        """Return a note for each flag that was given and never read."""
        return [
            f"--{flag.name} has no effect: {flag.needless or _ELSEWHERE}."
            for flag in FLAGS
            if flag.name in self.given and flag.name not in self._read
        ]
