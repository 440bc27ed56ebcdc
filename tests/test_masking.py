"""No password or signature in an address is shown or stored."""

import json
import shutil
import string
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmark
from support import TOY, TRAINMARK, execute
from trainmark.masking import masked

SECRET = "hunter2"
LOGIN = f"https://bob:{SECRET}@127.0.0.1/model.pt"
SIGNED = f"https://127.0.0.1/model.pt?sv=1&sig={SECRET}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://bob:pw@host:8080/a.", "at https://***@host:8080/a."),
        ("https://token@host/a@b", "https://***@host/a@b"),
        ("http://bob:p@s/s#?@host/a", "http://***@host/a"),
        ("/home/bob/https:/bob:pw@host/a", "/home/bob/https:/***@host/a"),
        ("Cannot get s3://host/a?sv=1&x=2: 403.", "Cannot get s3://host/a?***: 403."),
        ("for url 'https://u:p@host/a?b=c'", "for url 'https://***@host/a?***'"),
        ("with url: /a?X-Amz-Signature=1f (Caused", "with url: /a?X-Amz-Signature=*** (Caused"),
    ],
)
def test_the_secret_goes_and_the_rest_stays(text, shown):
    assert masked(text) == masked(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Did you mean https://host/a?",
        "http://host:8080/a@b and bob@example.org",
        "docker://nvcr.io/nvidia/pytorch:24.01@sha256:1f",
        "file:///data/a:b@c",
    ],
)
def test_text_without_a_secret_is_unchanged(text):
    assert masked(text) == text


@given(st.binary(min_size=1), st.lists(st.sampled_from("a1" + string.punctuation)).map("".join))
def test_any_password_and_signature_is_masked(encoded, bare):
    secret = quote(encoded, safe="") + "0"
    assert masked(f"https://bob:{secret}@host/a?s={secret}") == "https://***@host/a?***"
    assert masked(f"https://bob:x{bare}@host/a") == "https://***@host/a"


def test_a_proxy_that_is_named_without_a_scheme_is_masked(monkeypatch):
    monkeypatch.setenv("https_proxy", "bob:p w@proxy:3128")
    assert masked("Bad proxy 'bob:p w@proxy:3128'") == "Bad proxy '***@proxy:3128'"


def files_with_the_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("address", [LOGIN, SIGNED])
@pytest.mark.parametrize(
    "command",
    [
        "data fetch squad --dry-run --mirror={}",
        "data check squad --data={}",
        "plan bert --platform=DGXH100 --weights={} --emit=sbatch",
        "evaluate bert --quick --weights={}",
        "plan bert --quick --set=learning_rate={}",
        "report {}",
    ],
)
def test_no_command_shows_a_secret(cli, command, address):
    for form in ([], ["--json"]):
        ran = cli(*command.format(address).split(), *form)
        assert "127.0.0.1" in ran.out + ran.err
        assert SECRET not in ran.out + ran.err


def test_a_run_stores_no_secret_and_resumes_when_it_is_given_again(cli, toy, tmp_path):
    source = f"--set=fault={SIGNED}"
    ran = toy(
        source, f"--weights={LOGIN}", f"--org={LOGIN}", "--max-steps=2", "--checkpoint-every=2"
    )
    folder = ran.json["run_folder"]
    assert "--weights=https://***@127.0.0.1/model.pt" in ran.json["command"]
    toy("--resume", folder, "--max-steps=4").refused("--set fault=")
    assert toy("--resume", folder, "--max-steps=4", source).json["steps"] == 4
    assert cli("report", folder, "--out=report.html").code == 0
    assert files_with_the_secret(tmp_path) == []


def test_a_secret_that_a_release_stored_reaches_no_report(cli, toy, tmp_path):
    result = Path(toy("--max-steps=2").json["run_folder"], "result.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"command": ["run", LOGIN]}))
    assert cli("report", result.parent, "--out=report.html").code == 0
    assert "***@127.0.0.1" in Path("report.html").read_text()
    assert files_with_the_secret(tmp_path) == [result]


def test_the_python_interface_raises_no_secret(cli):
    with pytest.raises(trainmark.InputError, match=r"\*\*\*@127.0.0.1"):
        trainmark.run(TOY, data=LOGIN)


def test_a_crash_shows_no_secret(tmp_path):
    broken = shutil.copytree(TOY, tmp_path / "broken")
    (broken / "recipe.py").write_text(f"raise ValueError({LOGIN!r})")
    ran = execute([*TRAINMARK, "plan", broken, "--platform=CPU"])
    assert "ValueError" in ran.err
    assert SECRET not in ran.err


@pytest.mark.system
def test_an_acceptance_stores_no_secret(cli, tmp_path):
    options = ["--quick", "--devices=1", "--each=gpu", "--benchmarks", TOY, f"--set=fault={LOGIN}"]
    ran = cli("accept", "--out=accepted", *options)
    figures = json.loads(Path("accepted/accept.json").read_text())["figures"]
    assert "https://***@127.0.0.1/model.pt" in [each["settings"].get("fault") for each in figures]
    assert SECRET not in ran.out + ran.err
    assert files_with_the_secret(tmp_path) == []
