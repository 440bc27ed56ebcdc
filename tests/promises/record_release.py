"""Records what a release offers and writes, for the tests beside this file.

Usage: PYTHONPATH=RELEASE/src python tests/promises/record_release.py RELEASE NUMBER

RELEASE is a checkout of the released commit, and NUMBER names the archive that this writes.
"""

import contextlib
import hashlib
import inspect
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

import trainmark
from trainmark.cli.main import build_parser, invoke
from trainmark.plan.benchmarks import Manifest, builtin_folders
from trainmark.plan.options import Options
from trainmark.plan.platforms import Platform, PlatformConfig, builtin_platforms

HERE = Path(__file__).parent
ARCHIVES = sorted(HERE.glob("release-*.tar.xz"))
#: Stored plans hold absolute paths, so the tests replace this one with their own.
RECORDED_IN = Path("/tmp/trainmark-release")
CHECKPOINT_STEP, LAST_STEP = 2, 4
SMALL_MASKRCNN = ["--set=width=2", "--set=pyramid_channels=4", "--set=box_head_width=8"]
# Every proposal is trained on, so the losses do not depend on how a sample of them is drawn.
SMALL_MASKRCNN += ["--set=regions_per_image=1024"]
ONE_STEP = ["--quick", "--platform=CPU", "--loader=torch", "--max-steps=1", "--global-batch-size=2"]
ONE_STEP += ["--set=targets={}", "--set=engine.evaluate=false"]
SMALL_LLAMA = ["--quick", "--data=llama-data", "--workers=0", "--set=max_length=16"]
SMALL_LLAMA += ["--set=eval_samples=4", "--set=warmup_samples=0"]
EASY_SET = ["resnet50", "--quick", "--model=resnet18", "--platform=CPU", "--set=targets.top1=0"]
EASY_SET += ["--max-steps=1", "--global-batch-size=4", "--runs=5"]
THROUGHPUT = ["throughput", "bert", "--quick", "--platform=CPU", "--steps=3", "--repeats=3"]
ACCEPT = ["accept", "--quick", "--benchmarks=bert", "--devices=2", "--each=gpu,node"]
RUNS = {
    "line": ["./line"],
    "line-zero": ["./line", "--devices=2", "--set=engine.zero=true"],
    "bert": ["bert", "--quick", "--weights=bert-weights", "--data=bert-data"],
    "squad": ["squad", "--quick", "--weights=bert-weights", "--data=squad-data"],
    "maskrcnn": ["maskrcnn", "--quick", *SMALL_MASKRCNN],
    "llama-sharded": ["llama31_8b", *SMALL_LLAMA, "--weights=llama-weights", "--devices=2"],
}


def release_name(archive):
    return archive.name.partition(".")[0]


def call(*words):
    """The command's JSON."""
    printed = Path(".printed")
    with printed.open("w") as file, contextlib.redirect_stdout(file):
        invoke(lambda: [*map(str, words), "--json"])
    values = json.loads(printed.read_text())
    printed.unlink()
    return values


def parameters(function):
    described = inspect.signature(function).parameters.values()
    return [
        [parameter.name, parameter.kind.name, parameter.default is parameter.empty]
        for parameter in described
    ]


def members(owner):
    """The parameters of each public method that trainmark defines."""
    return {
        name: parameters(member)
        for name, member in inspect.getmembers(owner, inspect.isroutine)
        if not name.startswith("_") and str(member.__module__).startswith("trainmark")
    }


def interface():
    public = {name: getattr(trainmark, name) for name in trainmark.__all__}
    built = ("run", "read_result", "DataSummary", "Evaluation", "Extent", "Schedule", "Workload")
    commands = build_parser()._subparsers._group_actions[0].choices
    records = (Options, Manifest, Platform, PlatformConfig, trainmark.Result)
    return {
        "names": sorted(public),
        "signatures": {name: parameters(public[name]) for name in built},
        "methods": {name: members(public[name]) for name in ("Recipe", "Schedule", "Workload")},
        "abstract": {
            name: sorted(public[name].__abstractmethods__) for name in ("Recipe", "Workload")
        },
        "keys": {
            record.__name__: {
                name: field.is_required() for name, field in record.model_fields.items()
            }
            for record in records
        },
        "options": {
            name: {
                flag: list(action.choices or ())
                for flag, action in parser._option_string_actions.items()
            }
            for name, parser in commands.items()
        },
    }


def state_layout(benchmark):
    """What a checkpoint of a model that is too large to keep here would have to fit."""
    trained = call("run", benchmark, *ONE_STEP, "--out=large", "--checkpoint-every=1")
    stored = torch.load(Path(trained["run_folder"], "checkpoints/step_000000001.pt"))
    model = [[name, list(tensor.shape)] for name, tensor in stored["model"].items()]
    optimizer = [
        [number, name, list(tensor.shape)]
        for number, state in sorted(stored["optimizer"]["state"].items())
        for name, tensor in sorted(state.items())
    ]
    shutil.rmtree("large")
    digest = hashlib.sha256(json.dumps([model, optimizer]).encode()).hexdigest()
    return {"tensors": digest, "fingerprint": trained["data"]["fingerprint"]}


def write_inputs(release):
    page = (release / "docs/adding-a-benchmark.md").read_text()
    Path("line").mkdir()
    for name, text in re.findall(r"`line/([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.S):
        Path("line", name).write_text(text)

    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *letters]
    tokens += [f"##{letter}" for letter in letters]
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=96,
    )
    transformers.BertForPreTraining(config).save_pretrained("bert-weights")
    Path("bert-weights/vocab.txt").write_text("\n".join(tokens))

    animals = ["cat", "dog", "owl", "fox", "hen", "cow"]
    stories = [
        f"The {one} saw the {other}. It ran far away. Then the {other} went home."
        for one in animals
        for other in animals
    ]
    Path("stories.txt").write_text("\n\n".join(stories))
    shared = ["--quick", "--weights=bert-weights", "--workers=1"]
    call("data", "prepare", "bert", *shared, "--data=stories.txt", "--out=bert-data")

    Path("squad-data").mkdir()
    for split, part in (("train", stories[:30]), ("dev", stories[30:])):
        paragraphs = [
            {
                "context": story,
                "qas": [
                    {
                        "id": f"{split}{number}",
                        "question": "Who saw?",
                        "answers": [{"text": story[4:7], "answer_start": 4}],
                    }
                ],
            }
            for number, story in enumerate(part)
        ]
        document = {"data": [{"paragraphs": paragraphs}]}
        Path(f"squad-data/{split}.json").write_text(json.dumps(document))


def write_llama_inputs():
    """Weights that are zero outside a corner stay so in training, and their shards compress."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.train(["stories.txt"], tokenizers.trainers.WordLevelTrainer(special_tokens=["?"]))
    tokenizer.save("tokenizer.json")
    text = ["--data=stories.txt", "--tokenizer=tokenizer.json"]
    call("data", "prepare", "llama31_8b", "--quick", *text, "--out=llama-data")

    trained = call("run", "llama31_8b", *SMALL_LLAMA, "--platform=CPU", "--max-steps=1")
    shutil.copytree(Path(trained["run_folder"], "checkpoints"), "llama-weights")
    shutil.rmtree("results")
    for checkpoint in Path("llama-weights").glob("*.pt"):
        checkpoint.unlink()
    for file in Path("llama-weights").glob("*.safetensors"):
        weights = safetensors.torch.load_file(file)
        for name, weight in weights.items():
            if weight.ndim == 2:
                weight[:, 8:] = 0
            if weight.ndim == 2 and "proj" in name:
                weight[8:] = 0
        safetensors.torch.save_file(weights, file, {"format": "pt"})


def write_measurements():
    timed, accepted = call(*THROUGHPUT, "--out=timed"), call(*ACCEPT, "--out=accepted")
    return {"samples_per_s": timed["samples_per_s"], "verdict": accepted["verdict"]}


def write_runs():
    """Each run stops at its checkpoint. A copy goes on, and gives the losses to expect."""
    expected = {}
    for name, (benchmark, *options) in RUNS.items():
        options += ["--platform=CPU", "--seed=1", f"--checkpoint-every={CHECKPOINT_STEP}"]
        call("run", benchmark, *options, f"--max-steps={CHECKPOINT_STEP}", f"--out=runs/{name}")
        shutil.copytree(f"runs/{name}/run_0", "copy")
        call("run", benchmark, "--resume=copy", f"--max-steps={LAST_STEP}")
        lines = map(json.loads, Path("copy/metrics.jsonl").read_text().splitlines())
        expected[name] = [line["loss"] for line in lines if line["event"] == "train"]
        shutil.rmtree("copy")
    call("run", *EASY_SET, "--out=set")
    for weights in Path("set").glob("*/checkpoints/*"):
        weights.unlink()
    return {"losses": expected, "minutes": call("score", "set")["scores"][0]["minutes"]}


def main(release, number):
    assert Path(trainmark.__file__).is_relative_to(release)
    RECORDED_IN.mkdir()
    with contextlib.chdir(RECORDED_IN):
        write_inputs(release)
        write_llama_inputs()
        record = interface() | write_runs() | write_measurements()
        record["large"] = {name: state_layout(name) for name in ("resnet50", "spark")}
        record["plans"] = {
            f"{benchmark} {platform}": call("plan", benchmark, f"--platform={platform}")
            for benchmark in builtin_folders()
            for platform in builtin_platforms()
        }
        Path("expected.json").write_text(json.dumps(record))
    with tarfile.open(HERE / f"release-{number}.tar.xz", "w:xz") as archive:
        archive.add(
            RECORDED_IN, ".", filter=lambda entry: None if "__pycache__" in entry.name else entry
        )
    shutil.rmtree(RECORDED_IN)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
