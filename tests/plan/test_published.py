import csv
import json
import re
import runpy
import shutil
import subprocess

import pytest

from support import ROOT, shared_data
from trainmark.errors import InputError
from trainmark.plan.catalogue import gpu_kinds
from trainmark.plan.yardsticks.published import published_ranges, published_sets
from trainmark.report.submitted_gpus import submitted_gpus

LORA = "llama2_70b_lora"
#: The kinds that each short name of the independent table stands for.
KINDS = {
    "A100": {"A100-PCIe-80GB", "A100-SXM-80GB", "A100-SXM-40GB"},
    "H100": {"H100-SXM"},
    "H100 PCIe": {"H100-PCIe"},
    "H200": {"H200-SXM"},
    "H200 NVL": {"H200-NVL"},
    "RTX A5000": {"RTX-A5000"},
    "RTX 4090": {"RTX4090"},
}
NOT_IN_THE_CATALOGUE = ("Gaudi", "AMD Radeon RX 7900 XTX", "A10G", "H100_SXM5_96GB", "TPU")
#: Oracle's LoRA sets of 5.0 on Blackwell GPUs give them the H200's memory.
CONTRADICT_THEIR_MEMORY = re.compile(r"5\.0 Oracle \d+xBM\.GPU\.G?B200\.\d llama2_70b_lora")


@pytest.mark.parametrize(("is_lora", "least", "lacking"), [(False, 191, 6), (True, 154, 7)])
def test_the_sets_agree_with_a_table_that_was_derived_independently(is_lora, least, lacking):
    sets = [each for each in published_sets() if (each.benchmark == LORA) == is_lora]
    ours = {(s.round, s.submitter, s.system, s.benchmark): s for s in sets}
    with shared_data("published/sets.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["benchmark"] == LORA) == is_lora]
    matched = 0
    for row in rows:
        if any(name in f"{row['gpu']} {row['system']}" for name in NOT_IN_THE_CATALOGUE):
            assert all(each.system != row["system"] for each in ours.values())
            continue
        key = row["round"], row["submitter"], row["system"], row["benchmark"]
        if CONTRADICT_THEIR_MEMORY.fullmatch(" ".join(key)):
            assert key not in ours
            continue
        alike = [
            each
            for each in published_sets()
            if (each.benchmark, each.gpus) == (row["benchmark"], int(row["gpus"]))
            and each.gpu in KINDS.get(row["gpu"], {row["gpu"]})
            and each.global_batch == int(row["global_batch"])
        ]
        found = ours.get(key)
        minutes = pytest.approx(float(row["minutes"]), abs=0.0051)
        if found:
            assert found in alike, row
            assert found.minutes == minutes, row
            matched += 1
        else:
            # That table lists runs again whenever they were submitted again, and ours does not.
            assert any(each.round <= row["round"] and each.minutes == minutes for each in alike), (
                row
            )
    # It lacks the sets whose logs have a job's name where others have a plain number.
    recent = [each for each in sets if each.round >= "3.1"]
    assert len(recent) - matched == lacking
    assert matched >= least


def test_each_set_is_of_a_kind_in_the_catalogue_and_its_parts_give_its_time():
    kinds = {kind.name for kind in gpu_kinds()}
    for each in published_sets():
        assert each.gpu in kinds
        assert each.gpus % each.nodes == 0
        if each.round != "0.5":
            # The mean of the samples is rounded, which shows in LoRA's few thousand.
            training = (each.samples - 0.5) / each.samples_per_s / 60
            unscaled = training + (each.evaluation_minutes or 0)
            assert 0.9999 < each.minutes / unscaled < 1.2, each


def test_packed_bert_counts_sequences_and_not_rows():
    # NVIDIA packs two sequences into each of 8 x 48 rows. Its reference needs 2.5 to 3 million.
    (eight,) = (each for each in published_ranges("bert", "H100-SXM") if each.gpus == 8)
    nvidia = [each for each in eight.sets if each.submitter == "NVIDIA"]
    assert {each.global_batch for each in nvidia} == {768}
    assert all(2.3e6 < each.samples < 3e6 for each in eight.sets)


def described(name, memory=None, **more):
    counts = {"number_of_nodes": "2", "accelerators_per_node": 4}
    return {"accelerator_model_name": name, "accelerator_memory_capacity": memory} | counts | more


@pytest.mark.parametrize(
    ("name", "memory", "system", "kind"),
    [
        ("NVIDIA H100-PCIe", "80 GB", "SR670v2-8xH100_PCIe_310W", "H100-PCIe"),
        ("NVIDIA H100-SXM5-80GB", "81559 MiB", "eos", "H100-SXM"),
        ("NVIDIA H100 80GB HBM3", "79.6 GiB", "DGXH100", "H100-SXM"),
        ("NVIDIA H100 NVL", "94 GB", "box-NVLink", "H100-NVL"),
        ("NVIDIA A100 - PCIe - 80 GB", "80 GB", "R750", "A100-PCIe-80GB"),
        ("NVIDIA A100", "40G", "X660 G45_SXM4-40G", "A100-SXM-40GB"),
        ("NVIDIA A100-SXM4-80GB (500W)", "80G", "nf5488a5", "A100-SXM-80GB"),
        ("NVIDIA Blackwell GPU (GB200)", "189471 MiB", "GB200_NVL72", "GB200"),
        ("NVIDIA L40S", "46068 MiB", "8xL40S_PCIe_48GB", "L40S"),
    ],
)
def test_a_submitters_name_gives_exactly_its_kind(name, memory, system, kind):
    found = submitted_gpus(described(name, memory), system)
    assert (found.kind.name, found.nodes, found.gpus) == (kind, 2, 8)


@pytest.mark.parametrize(
    ("description", "system", "driver", "reason"),
    [
        (described("NVIDIA A100", "40G"), "nf5488", "", "may be"),
        (described("NVIDIA A100-PCIE-80GB (300W)", "40 GB"), "R750", "", "disagrees"),
        (described("NVIDIA H100-SXM5-80GB"), "8xH100-PCIE-80GBx8", "", "disagrees"),
        (described("NVIDIA H200"), "8xH200_NVL", "", "disagrees"),
        (described("NVIDIA H100-SXM5-80GB"), "box", "NVIDIA H100 PCIe", "disagrees"),
        (described("NVIDIA H100-SXM5-96GB"), "box", "", "has no"),
        (described("NVIDIA V100-SXM3-32GB (450W)"), "dgx2h", "", "has no"),
        (described("NVIDIA A10G"), "g5", "", "has no"),
        (described("NVIDIA GeForce RTX 3090 Ti"), "box", "", "has no"),
        (described("NVIDIA L4", accelerators_per_node="0"), "box", "", "no count"),
        ({}, "box", "", "has no"),
    ],
)
def test_a_namesake_or_a_doubtful_name_gives_no_kind(description, system, driver, reason):
    with pytest.raises(InputError, match=reason):
        submitted_gpus(description, system, driver)


def commit(clone):
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@b.c commit -qm logs"):
        subprocess.run(["git", *command.split()], cwd=clone, check=True)


def test_the_script_makes_the_shipped_rows_from_real_logs(tmp_path, monkeypatch):
    clone = tmp_path / "training_results_v5.1"
    shutil.copytree(shared_data("llama-logs/AMD"), clone / "AMD")
    shutil.copytree(clone / "AMD", clone / "Again")
    commit(clone)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(ROOT / "scripts/published/sets.py")
    walker = runpy.run_path(ROOT / "scripts/published/submissions.py")
    opened = walker["Clone"](clone)
    first, again = walker["submissions"](opened, tmp_path / "work")
    row = script["published_set"](first, opened)
    assert row in published_sets()
    assert script["identity"](first) == script["identity"](again)
    # The official summarizer's score, and the mean of the logs' counts without the two extremes.
    assert row.minutes == pytest.approx(99.7085435, rel=1e-6)
    assert (row.gpu, row.precision, row.samples) == ("MI355X", "fp8", (172_000 + 184_288) / 2)


def write_lora_submission(folder, learning_rate):
    """Write a set of 8 x B200, with a config for fp8 under the usual name and one for fp4."""
    events = [
        ("global_batch_size", 8, {}),
        ("opt_base_learning_rate", learning_rate, {}),
        ("opt_learning_rate_training_steps", 800, {}),
        ("opt_learning_rate_warmup_factor", 0.0, {}),
        ("run_start", None, {}),
        ("eval_accuracy", 0.94, {"samples_count": 1536}),
        ("eval_accuracy", 0.92, {"samples_count": 1920}),
        ("run_stop", None, {"status": "success"}),
    ]
    lines = (
        {"time_ms": 60_000 * minute, "key": key, "value": value, "metadata": metadata}
        for minute, (key, value, metadata) in enumerate(events)
    )
    system = described("NVIDIA B200", number_of_nodes=1, accelerators_per_node=8, division="closed")
    configs = f"benchmarks/{LORA}/config"
    files = {
        "systems/box.json": json.dumps(system),
        f"results/box/{LORA}/result_0.txt": "".join(f":::MLLOG {json.dumps(x)}\n" for x in lines),
        f"{configs}_DGXB200_1x8x1.sh": "export FP8=True\nexport LR=0.0005\nexport MAX_STEPS=800",
        f"{configs}_box.sh": "source ./config_low.sh\nexport LR=6e-4\nexport MAX_STEPS=800",
        f"{configs}_low.sh": "export FP4=True",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(("rate", "precision"), [(5e-4, "fp8"), (6e-4, "fp4"), (7e-4, "")])
def test_a_lora_set_has_the_precision_of_the_config_with_its_schedule(
    tmp_path, monkeypatch, rate, precision
):
    clone = tmp_path / "training_results_v5.1"
    write_lora_submission(clone / "Acme", rate)
    commit(clone)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    sets, curves, walker = (
        runpy.run_path(ROOT / f"scripts/published/{name}.py")
        for name in ("sets", "curves", "submissions")
    )
    opened = walker["Clone"](clone)
    (submission,) = walker["submissions"](opened, tmp_path / "work")
    row = sets["published_set"](submission, opened)
    assert (row.precision, row.minutes, row.samples) == (precision, 3, 1920)
    runs = curves["read_runs"](submission, row.precision)
    assert [run.samples for run in runs] == ([] if precision == "fp4" else [[1536, 1920]])


@pytest.mark.parametrize(
    ("gpu", "round_", "tokens_per_s"),
    [("H100-SXM", "4.1", 2200), ("H200-SXM", "4.1", 2700), ("B200", "5.0", 5400)],
)
def test_lora_throughputs_agree_with_those_derived_independently(gpu, round_, tokens_per_s):
    (eight,) = (each for each in published_ranges(LORA, gpu) if each.gpus == 8)
    fastest = next(each for each in eight.sets if each.round == round_)
    assert fastest.samples_per_s * 8192 / 8 == pytest.approx(tokens_per_s, rel=0.03)
    assert fastest.evaluation_minutes / fastest.minutes == pytest.approx(0.1, abs=0.015)
    assert fastest.precision == "fp8"


def test_plan_shows_lora_both_tuned_and_portable_code(cli):
    words = ("plan", LORA, "--platform=DGXH100")
    text = " ".join(cli(*words).out.split())
    assert "27.5 to 116 min: 18 sets of rounds 4.0 to 4.1, in bf16 and fp8 where stated" in text
    assert cli(*words, "--json").json["published"][0]["gpus"] == 8
    assert cli(*words, "--set=lora_rank=8", "--json").json["published"] == []


def test_plan_shows_a_pcie_card_its_own_times_and_its_own_size_first(cli):
    text = " ".join(cli("plan", "resnet50", "--platform=8xH100-PCIe").out.split())
    assert "published 20.8 to 24.2 min: 8 sets of rounds 3.0 to 4.0, in fp16" in text
    assert "H100-SXM" not in text
    assert "trademarks of MLCommons" in text
    published = cli("plan", "resnet50", "--platform=4xH100-PCIe", "--json").json["published"]
    assert {each["gpu"] for each in published} == {"H100-PCIe"}
    assert published[0]["gpus"] == 4
    released = "benchmark gpu gpus minutes round submitter system differs platform"
    assert published[0].keys() >= set(released.split())


def test_plan_says_what_is_not_published_or_not_the_same_work(cli):
    def plan(*words):
        return " ".join(cli("plan", *words).out.split())

    assert "published none on this kind of GPU" in plan("bert", "--platform=8xH100-NVL")
    assert "none on 3 GPUs. On 4, " in plan("bert", "--platform=3xH100-PCIe")
    assert "round 0.5, in fp32. The unoptimised reference" in plan("resnet50", "--platform=P100")
    assert "The target was 0.712" in plan("bert", "--platform=DGX1")
    quick = cli("plan", "bert", "--platform=DGXH200", "--quick", "--json")
    assert quick.json["published"] == []


@pytest.mark.parametrize("change", ["--model=resnet18", "--set=image_size=160"])
def test_plan_sets_no_published_time_beside_other_work(cli, change):
    words = ("plan", "resnet50", "--platform=8xH100", change)
    assert cli(*words, "--json").json["published"] == []
    assert "\n  published " not in cli(*words).out


def test_other_work_stays_out_of_a_range_that_has_like_sets():
    (eight,) = (each for each in published_ranges("bert", "A100-SXM-40GB") if each.gpus == 8)
    assert "0.7" in {each.round for each in eight.sets}
    assert "0.7" not in eight.rounds
