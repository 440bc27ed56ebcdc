"""The user's own model under `accept`, in comparisons, and in jobs for a cluster."""

import re
import shlex
import tomllib

import pytest
from small_models import MIXTRAL_8X7B

from simulated_cluster import THROUGHPUT, SimulatedCluster
from support import ROOT, execute
from trainmark import InputError
from trainmark.accept.own_models import own_settings
from trainmark.accept.procedure import carry_out
from trainmark.accept.reference import write_promises
from trainmark.accept.request import read_request
from trainmark.accept.verdict import judge
from trainmark.plan.options import Options


class PlannedCluster(SimulatedCluster):
    """Makes up the speeds, but describes the work from the plans that the ranks would make."""

    def judged(self, names=("causal_lm",), expect=None, baseline=None, **options):
        options = Options(platform="DGXH100", **options)
        self.request, terms = read_request(options, names, expect=expect, baseline=baseline)
        self.evidence = carry_out(self.request, terms, self.hosts, self.run_round)
        return judge(self.evidence, ["trainmark", "accept"])

    def _found(self, job):
        if own := self.request.own_options.get(job.work):
            devices = self.gpus if job.device is None else 1
            key = job.work, job.precision, len(job.hosts), devices
            if key not in self.plans:
                self.plans[key] = self.request.plan_of(*key)
            plan = self.plans[key]
            assert plan.should_fit(plan.batch_size)
            self.settings, self.tokens = own_settings(plan, own), plan.recipe.count_sample_tokens()
        return super()._found(job)


def cluster(nodes=2):
    planned = PlannedCluster(nodes, noise=0.003)
    planned.plans = {}
    return planned


def promised(tmp_path, text):
    (tmp_path / "promised.toml").write_text(text)
    return tmp_path / "promised.toml"


def promise(acceptance):
    (check,) = (one for one in acceptance.checks if "per_device" in one.name)
    return check


def test_a_promise_names_its_model_and_is_kept_or_broken(config, tmp_path):
    config("llama")
    table = '[causal_lm]\nmodel = "llama"\nmax_length = 32\ntokens_per_s_per_device = {}'
    kept = cluster().judged(expect=promised(tmp_path, table.format(30 * THROUGHPUT)))
    assert kept.verdict == "pass"
    assert f"{tmp_path}/llama at 32 tokens" in promise(kept).detail
    cut = cluster().judged(expect=promised(tmp_path, table.format(1) + "\nlayers = 1"))
    assert "cut to 1 layer at 32 tokens" in promise(cut).detail
    broken = cluster().judged(expect=promised(tmp_path, table.format(40 * THROUGHPUT)))
    assert (broken.verdict, promise(broken).status) == ("fail", "failed")


def test_the_command_names_a_model_for_one_benchmark_and_makes_no_rehearsal():
    options = Options(model="timm/resnet10t", settings={"image_size": 96})
    request, terms = read_request(options, ["resnet50", "classifier"])
    assert terms.changed_keys == ()
    assert (request.options.model, request.options.settings) == (None, {})
    own = request.plan_of("classifier", None, 1, 1).recipe
    assert (own.model, own.image_size) == ("timm/resnet10t", 96)
    options = Options(model="timm/resnet10t", settings={"optimizer": "lamb"})
    assert read_request(options, ["classifier"])[1].changed_keys == ("optimizer",)


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        ("[causal_lm]", {}, "names no model"),
        ("[causal_lm]\nmodel = 'gpt2'", {"model": "mixtral-quick"}, "a promise for model gpt2"),
        (
            "[causal_lm]\nmodel = 'gpt2'\nmax_length = 512",
            {"settings": {"max_length": 16}},
            "a promise for max_length 512",
        ),
        ("[causal_lm]\nmodel = 'gpt2'", {"settings": {"layers": 1}}, "the whole model"),
        ("[causal_lm]\nmodel = 'mixtral-quick'\narchitecture = 'other'", {}, "has changed"),
        ("[classifier]\nmodel = 'vgg61'", {}, "Did you mean vgg"),
        ("[bert]\nmax_length = 128", {}, "has no max_length"),
        ("[bert]", {"model": "gpt2"}, "one of causal_lm and classifier"),
    ],
)
def test_other_work_than_was_promised_is_refused(tmp_path, table, options, words):
    expect = promised(tmp_path, f"{table}\nsamples_per_s_per_device = 1")
    with pytest.raises(InputError, match=words):
        read_request(Options(**options), expect=expect)


def test_a_model_too_large_for_a_node_is_judged_only_where_it_is_whole(tmp_path):
    (tmp_path / "config.json").write_text(MIXTRAL_8X7B)
    expect = promised(tmp_path, "[causal_lm]\nmodel = '.'\nsamples_per_s_per_device = 900")
    on_one = cluster(1).judged(expect=expect)
    assert (on_one.verdict, promise(on_one).status) == ("inconclusive", "inconclusive")
    assert "cut to" in promise(on_one).detail
    on_two = cluster(2).judged(expect=expect)
    assert on_two.verdict == "pass"
    assert "2 x 8 devices" in promise(on_two).detail


def test_written_promises_name_the_model_and_are_kept(config, tmp_path):
    reference, path = cluster(), tmp_path / "written.toml"
    acceptance = reference.judged(model=str(config("llama")), settings={"max_length": 32})
    write_promises(reference.evidence, acceptance, path)
    table = tomllib.loads(path.read_text())["causal_lm"]
    assert (table["model"], table["max_length"]) == (str(config("llama")), 32)
    assert cluster().judged(expect=path).verdict == "pass"
    assert cluster().judged(expect=path, model=str(config("llama", "moved"))).verdict == "pass"


def test_a_baseline_holds_for_the_same_config_anywhere_and_for_no_other(config, tmp_path):
    def judged(path, max_length, baseline=tmp_path):
        options = {"model": str(path), "settings": {"max_length": max_length}}
        return cluster().judged(baseline=baseline, **options)

    earlier = judged(config("llama"), 32, baseline=None)
    (tmp_path / "accept.json").write_text(earlier.model_dump_json())
    assert judged(config("llama", "moved"), 32).verdict == "pass"
    assert judged(config("llama"), 16).verdict == "inconclusive"
    assert judged(config("llama", hidden_act="relu"), 32).verdict == "inconclusive"


def test_two_configs_of_one_name_are_not_compared(cli, config):
    def measure(out, path):
        brief = ["--set=max_length=32", "--steps=1", "--warmup-steps=0", "--repeats=2"]
        assert cli("throughput", "causal_lm", "--model", path, "--out", out, *brief).code == 0
        path.unlink()

    measure("first", config("llama"))
    measure("moved", config("llama", "elsewhere"))
    measure("changed", config("llama", hidden_act="relu"))
    assert "different work" not in cli("compare", "first", "moved").out.lower()
    assert "different work" in cli("compare", "first", "changed").out.lower()


@pytest.mark.parametrize(
    "command",
    [
        ["throughput", "causal_lm", "--model", "llama"],
        ["diagnose", "causal_lm", "--set=model=llama"],
        ["accept", "--benchmarks=causal_lm", "--model=llama", "--out=out"],
        ["plan", "causal_lm", "--model=llama"],
    ],
)
def test_an_emitted_job_has_the_configs_full_path_and_mounts_it(cli, config, tmp_path, command):
    config("llama")
    script = cli(*command, "--platform=DGXH100", "--emit=pbs", "--image=image.sif").out
    folder = tmp_path / "llama"
    assert re.search(f"model[= ]{re.escape(str(folder))}\\b", script)
    assert f"{folder}:{folder}:ro" in script
    assert "facts" not in script


@pytest.mark.parametrize(
    "words", ["--model llama", "--set=model=llama/config.json", "--expect promised.toml"]
)
def test_slurms_scripts_mount_the_config(config, tmp_path, words):
    path = config("llama")
    promised(tmp_path, f'[causal_lm]\nmodel = "{path}"')
    sources = (
        f"source {shlex.quote(str(ROOT / 'slurm' / name))}" for name in ("common.sh", "options.sh")
    )
    script = f'{"; ".join(sources)}; read_options {words}; echo "$MOUNTS"; echo "${{options[-1]}}"'
    ran = execute(["bash", "-c", script], cwd=tmp_path, CONT="image", TRAINMARK_ROOT=ROOT)
    mounts, value = ran.out.splitlines()
    assert f"{path}:{path}:ro" in mounts.split(",")
    assert value.removeprefix("model=").startswith(f"{tmp_path}/")


@pytest.mark.system
def test_accept_trains_both_kinds_of_model_on_real_ranks(cli, config, tmp_path):
    config("mixtral")
    text = '[causal_lm]\nmodel = "mixtral"\nmax_length = 32\ntokens_per_s_per_device = 1\n'
    text += (
        '[classifier]\nmodel = "timm/test_resnet"\nimage_size = 32\nsamples_per_s_per_device = 1'
    )
    options = ["--benchmarks=causal_lm,classifier", "--devices=1", "--each=node", "--json"]
    ran = cli("accept", "--out=out", "--expect", promised(tmp_path, text), *options).json
    models = {figure["benchmark"]: figure["settings"]["model"] for figure in ran["figures"]}
    assert models == {
        "causal_lm": f"{tmp_path}/mixtral (quick recipe)",
        "classifier": "timm/test_resnet (quick recipe)",
    }
    assert ran["verdict"] == "inconclusive"
