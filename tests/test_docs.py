import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import trainmark
from support import ROOT, TRAINMARK, execute, final_weights, losses
from trainmark.cli.arguments import options_of
from trainmark.cli.main import build_parser
from trainmark.plan.resolve import resolve

FOLDERS = (".", "docs", "platforms", "benchmarks/*")
PAGES = [page for folder in FOLDERS for page in ROOT.glob(f"{folder}/*.md")]


def write_example(name, folder):
    page = (ROOT / "docs/adding-a-benchmark.md").read_text()
    (folder / name).mkdir()
    for file, text in re.findall(rf"`{name}/([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.S):
        assert "trainmark." not in text, "an example may import only public names"
        (folder / name / file).write_text(text)


def test_the_example_benchmark_runs_from_outside_the_package(tmp_path):
    write_example("line", tmp_path)
    ran = execute([*TRAINMARK, "run", "./line", "--platform=CPU", "--json"], cwd=tmp_path)
    assert ran.code == 0, ran.err
    assert ran.json["eval_samples"] == 100, ran.err
    assert ran.json["metrics"]["loss"] <= 0.001


def test_the_examples_operator_is_checked_against_its_eager_code(cli, tmp_path):
    write_example("wave", tmp_path)
    result = cli("run", "./wave", "--max-steps=1", "--json").json
    system = json.loads(Path(result["run_folder"], "system.json").read_text())
    (check,) = system["kernel_check"]["operators"]
    assert check["name"] == "gelu"
    assert 0 < check["error"] < 1


@pytest.mark.system
def test_the_sharded_example_trains_on_two_ranks_as_on_one(cli, tmp_path):
    write_example("wave", tmp_path)
    command = ["run", "./wave", "--seed=1", "--checkpoint-every=16", "--json"]
    alone = cli(*command, "--kernels=plain").json
    sharded = cli(*command, "--devices=2", "--kernels=tuned", "--set=recomputed_layers=1").json
    assert sharded["status"] == "success"
    assert {kernel["name"]: kernel["chosen"] for kernel in sharded["kernels"]} == {"gelu": "tuned"}
    config = json.loads(Path(sharded["run_folder"], "config.json").read_text())
    assert config["recipe"]["shard_devices"] == 2
    assert losses(sharded["run_folder"]) == pytest.approx(losses(alone["run_folder"]), rel=1e-3)
    expected = final_weights(alone["run_folder"])
    torch.testing.assert_close(final_weights(sharded["run_folder"]), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.system
def test_the_flops_of_a_sample_are_the_same_when_two_ranks_split_it(cli, tmp_path):
    write_example("wave", tmp_path)
    recipe, train = tmp_path / "wave/recipe.py", tmp_path / "wave/train.py"
    offer = "context_parallel_sizes=(1, 2)"
    recipe.write_text(recipe.read_text().replace("saturating_batch=1024", offer))
    loss = "    def loss(self, model, batch):\n"
    half = "        batch = batch[self.ranks.rank :: self.plan.layout.context_parallel_size]\n"
    train.write_text(train.read_text().replace(loss, loss + half))

    def flops_per_sample(*options):
        measured = cli("throughput", "./wave", "--batch-size=8", "--steps=1", "--json", *options)
        return measured.json["flops_per_s"] / measured.json["samples_per_s"]

    split = flops_per_sample("--devices=2", "--set=context_parallelism=2")
    assert split == pytest.approx(flops_per_sample("--devices=1"))


@pytest.mark.parametrize("name", ["write_aime_page.py", "write_key_reference.py"])
def test_a_generated_page_has_not_drifted(name):
    script = runpy.run_path(ROOT / "scripts" / name)
    assert script["PAGE"].read_text() == script["page"]()


def test_every_command_shown_is_one_that_the_parser_takes():
    blocks = [
        block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
    ]
    commands = re.findall(r"(?<!=)\btrainmark ([a-z][^\n>#]*)", "".join(blocks).replace("\\\n", ""))
    assert len(commands) > 30
    for command in commands:
        arguments = build_parser().parse_args(shlex.split(command))
        if command.startswith(("run ", "plan ", "diagnose ")):
            assert resolve(arguments.benchmark, options_of(arguments)).batch_size > 0


def test_every_help_page_ends_with_examples_that_the_parser_takes(cli):
    def with_subcommands(parser):
        yield parser
        for action in parser._actions:
            for inner in action.choices.values() if isinstance(action.choices, dict) else ():
                yield from with_subcommands(inner)

    for parser in with_subcommands(build_parser()):
        examples = parser.format_help().split("\nexamples:\n")[1].splitlines()
        assert all(example.strip().startswith(parser.prog) for example in examples)
        for example in examples:
            build_parser().parse_args(shlex.split(example)[1:])
    bare = cli()
    assert bare.code == 0
    assert bare.out == build_parser().format_help()


def test_the_scripts_behind_the_figures_still_load():
    loading = "import acceptance, baselines, compare, ours, scale"
    ran = execute([sys.executable, "-c", loading], cwd=ROOT / "perf", PYTHONPATH=ROOT / "tests")
    assert ran.code == 0, ran.err


def test_links_lead_to_a_page_and_a_heading_in_it():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings
                ]


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    for name in trainmark.__all__:
        assert hasattr(trainmark, name)
        assert re.search(rf"`{name}[`(]", page), name
