"""The examples that close each command's `--help`."""

#: By the words that name the command.
EXAMPLES: dict[str, tuple[str, ...]] = {
    "trainmark": ("run resnet50 --quick", "throughput bert", "accept --out accepted"),
    "trainmark run": (
        "run resnet50 --quick",
        "run resnet50 --data /data/imagenet --runs 5 --clear-caches",
        "run resnet50 --resume results/run_2",
    ),
    "trainmark plan": (
        "plan bert --platform DGXH100 --nodes 4",
        "plan bert --platform DGXH100 --data /shared/bert --emit sbatch",
    ),
    "trainmark evaluate": (
        "evaluate resnet50 --data /data/imagenet --weights timm/resnet50.a1_in1k",
    ),
    "trainmark data": (
        "data fetch maskrcnn --out /shared/coco",
        "data check maskrcnn --data /shared/coco",
    ),
    "trainmark data fetch": ("data fetch maskrcnn --out /shared/coco",),
    "trainmark data prepare": (
        "data prepare llama31_8b --data texts --tokenizer tokenizer.json --out tokens",
    ),
    "trainmark data check": ("data check maskrcnn --data /shared/coco",),
    "trainmark data stage": ("data stage maskrcnn --data /shared/coco --out /scratch/coco",),
    "trainmark throughput": (
        "throughput bert --repeats 5 --out before",
        "throughput resnet50 --devices 1,2,4,8 --precision fp32,bf16",
    ),
    "trainmark diagnose": ("diagnose resnet50", "diagnose resnet50 --data /data/imagenet"),
    "trainmark doctor": ("doctor",),
    "trainmark selftest": ("selftest --minutes 30 --out selftest.json",),
    "trainmark accept": (
        "accept --out rehearsed --quick",
        "accept --out accepted --expect promised.toml",
        "accept --out again --baseline accepted --soak 12h",
    ),
    "trainmark compare": ("compare before after",),
    "trainmark score": ("score results", "score logs --ruleset 5.1.0"),
    "trainmark package": (
        "package results --org Acme --out draft",
        "package results --org Acme --out final --system draft/system.toml",
    ),
    "trainmark report": ("report results --out report.html",),
    "trainmark aime": ("aime --num_gpus 2 --batch_size 192 -amp",),
}


def examples_of(command: str) -> str | None:
    lines = [f"  trainmark {words}" for words in EXAMPLES.get(command, ())]
    return "\n".join(["examples:", *lines]) if lines else None
