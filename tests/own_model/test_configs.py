import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from small_models import DENSE, built, plan_of

from support import TRAINMARK, execute
from trainmark import InputError


def planned(cli, model, *options):
    return cli("plan", "causal_lm", "--platform=CPU", "--model", model, "--json", *options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[1]", "no model_type"),
        ('{"dim": 4096}', "no model_type"),
        ('{"model_type": "lama"}', "Did you mean llama"),
        ('{"model_type": "bert"}', "it is an encoder"),
        ('{"model_type": "xlnet"}', "it is an encoder"),
        ('{"model_type": "t5"}', "an encoder and a decoder"),
        ('{"model_type": "bart"}', "an encoder and a decoder"),
        ('{"model_type": "vit"}', "no causal language model of the type vit"),
        ('{"model_type": "gemma3_text", "use_bidirectional_attention": true}', "see all others"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "num_attention_heads": 0}', "cannot be trained"),
        ('{"model_type": "llama", "num_hidden_layers": 0}', "no list of layers"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "more than 1,024 layers"),
    ],
)
def test_plan_refuses_a_config_that_cannot_be_trained(cli, tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    planned(cli, "config.json").refused("config.json", words)


def test_plan_refuses_a_path_without_a_config(cli, tmp_path):
    planned(cli, "absent/config.json").refused("does not exist")
    planned(cli, tmp_path).refused("has no config.json")
    planned(cli, "gpt2", "--set=facts={}").refused("Leave it out")


def test_code_beside_a_config_is_never_run(cli, config):
    own_code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    for family in ("llama", "unheard_of"):
        path = config(family, auto_map=own_code, attn_implementation="someone/kernel")
        path.with_name("own.py").write_text("raise SystemExit('it ran')")
    planned(cli, "unheard_of").refused("never runs")
    assert "own code is never run" in " ".join(planned(cli, "llama").json["notes"])
    assert sys.modules["kernels"] is None


def test_a_misspelled_size_is_not_passed_over_in_silence(cli, tmp_path, config):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 96, "layers": 2}')
    assert "defaults: num_hidden_layers 12, num_att" in " ".join(planned(cli, ".").json["notes"])
    assert "defaults" not in " ".join(planned(cli, config("gpt2")).json["notes"])


def test_quantization_is_left_out_with_a_note(cli, config):
    quantized = planned(cli, config("llama", "awq", quantization_config={"quant_method": "awq"}))
    assert "quantization is left out" in " ".join(quantized.json["notes"])
    plain = planned(cli, config("llama")).json
    assert quantized.json["recipe"]["architecture"] == plain["recipe"]["architecture"]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llava", {"model_type": "llama"}),
        ("qwen2_vl", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}),
    ],
)
def test_of_a_multimodal_model_the_language_model_is_trained(config, family, text):
    plan = plan_of(config(family, text_config=DENSE | text), max_length=16)
    workload, model = built(plan)
    assert "Only its language model" in " ".join(plan.notes)
    assert sum(weight.numel() for weight in model.parameters()) < 110_000
    assert model(workload.synthetic_batch(1, 0)).item() == pytest.approx(5.8, abs=0.2)


def test_the_length_keeps_within_learned_positions_and_may_exceed_rotary_ones(cli, config):
    assert planned(cli, config("gpt2")).json["recipe"]["max_length"] == 48
    planned(cli, "gpt2", "--set=max_length=49").refused("only 48", "--set max_length=48")
    planned(cli, config("gptj", n_positions=48), "--set=max_length=49").refused("only 48")
    longer = planned(cli, config("llama", max_position_embeddings=48), "--set=max_length=64").json
    assert "made for 48" in " ".join(longer["notes"])
    planned(cli, "llama", "--set=max_length=long").refused("max_length cannot be")
    planned(cli, "llama", "--set=layers=3").refused("the model has 2")


def test_a_config_that_has_changed_is_refused_where_its_architecture_is_named(config):
    path = config("llama")
    architecture = plan_of(path).recipe.architecture
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-16")
    assert plan_of(path, architecture=architecture).recipe.architecture == architecture
    with pytest.raises(InputError, match="has changed"):
        plan_of(config("llama", hidden_act="relu"), architecture=architecture)


class Hub(BaseHTTPRequestHandler):
    """Answers as the Hugging Face hub does for an open, a gated and an absent model."""

    body = json.dumps({"model_type": "llama", **DENSE}).encode()

    def do_HEAD(self):
        self.server.paths.add(self.path)
        errors = {"gated": "GatedRepo", "absent": "RepoNotFound"}
        error = errors.get(self.path.split("/")[2])
        self.send_response(401 if error else 200)
        headers = {"ETag": '"1"', "X-Repo-Commit": 40 * "a", "Content-Length": len(self.body)}
        for name, value in ({"X-Error-Code": error} if error else headers).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.mark.system
def test_only_the_config_is_asked_of_the_hub_and_each_failure_has_its_fix(tmp_path):
    script = """
import sys
from trainmark import InputError
from trainmark.benchmarks.causal_lm.config import read_config
for name in sys.argv[1:]:
    try:
        print(read_config(name).values["model_type"])
    except InputError as error:
        print(error)
"""

    def read(home, *names):
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {"HF_ENDPOINT": address, "HF_HOME": home, "NO_PROXY": "127.0.0.1"}
        ran = execute([sys.executable, "-c", script, *names], HF_HUB_OFFLINE=0, **variables)
        assert ran.code == 0, ran.err
        return ran.out.splitlines()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opened, gated, absent = read(tmp_path / "home", "a/open", "a/gated", "a/absent")
        assert read("/proc/no-home", "a/open") == ["llama"]
        server.shutdown()
    assert opened == "llama"
    assert "it is gated" in gated
    assert "no such model" in absent
    assert all(path.endswith("/config.json") for path in server.paths if "/a/" in path)
    cached, unseen = read(tmp_path / "home", "a/open", "a/other")
    assert cached == "llama"
    assert "cannot be reached" in unseen


@pytest.mark.system
def test_a_model_of_the_real_hub_has_its_published_size(tmp_path):
    command = ["plan", "causal_lm", "--platform=CPU", "--model=distilbert/distilgpt2", "--json"]
    ran = execute([*TRAINMARK, *command], HF_HOME=tmp_path)
    if "cannot be had from the Hugging Face hub" in ran.err:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert ran.json["recipe"]["architecture"].startswith("gpt2-81.9M-")
    assert not list(tmp_path.rglob("*.safetensors"))
