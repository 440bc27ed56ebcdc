import json
import shutil
import sys

import pytest

from support import execute
from trainmark.report.system_description import logged_status

SECRET = "hf_0123456789secret"


@pytest.fixture
def package(cli, runs):
    return lambda *more: cli("package", runs, "--out=out", "--org=Acme", "--json", *more)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_names_cannot_lead_out_and_the_users_answers_are_merged(package, tmp_path):
    answers = 'system_name = "../../My Box"\ncooling = "air"\nstatus = "\uff23loud."\nrack = 7\n'
    (tmp_path / "mine.toml").write_text(answers, encoding="utf-8-sig", newline="\r\n")
    made = package("--division=open", "--system=mine.toml", "--org=../Ac me*").json
    assert made["tree"] == "out/Ac_me"
    assert made["system"] == "My_Box"
    system = json.loads((tmp_path / "out/Ac_me/systems/My_Box.json").read_text())
    assert system["submitter"] == "../Ac me*"
    assert system["cooling"] == "air"
    assert system["status"] == "cloud"
    assert system["host_processor_model_name"]
    assert system["rack"] == 7
    assert made["extra_fields"] == ["rack"]
    assert "the quick recipe" in system["sw_notes"]
    assert execute(["sha256sum", "--check", "SHA256SUMS"], cwd=tmp_path / "out/Ac_me").code == 0
    assert execute(["sha256sum", "--check", "Ac_me.tar.gz.sha256"], cwd=tmp_path / "out").code == 0
    package("--division=open", "--org=Ac me").refused("already exists")


def test_a_closed_package_carries_the_official_scaled_score(package, runs, nvidia, tmp_path):
    """No closed run fits in a test, so these folders borrow NVIDIA's logs."""
    for folder, log in zip(sorted(runs.iterdir()), nvidia, strict=True):
        shutil.copy(log, folder / "mllog.txt")
        edit(folder / "result.json", not_submittable_because=[])
    made = package().json
    assert round(made["minutes"]["resnet"], 4) == 13.5791
    (note,) = made["notes"]
    assert "MLPerf Training 3.1 is over" in note
    assert "no longer has resnet" in note
    assert (tmp_path / "out/Acme/results/CPU/resnet/scaling.json").exists()


@pytest.mark.system
def test_a_package_among_its_runs_is_not_scored_again(cli, runs, tmp_path):
    (runs / "system.toml").symlink_to(tmp_path / "not mounted")
    assert cli("package", runs, "--out", runs, "--org=Acme", "--division=open").code == 0
    assert not (tmp_path / "not mounted").exists()
    shutil.copytree(runs / "Acme/results", runs / "final/results")
    for paths in ([runs], [runs / "Acme", runs / "final"]):
        (score,) = cli("score", *paths, "--json").json["scores"]
        assert len(score["runs"]) == 5
        assert score["valid"] is True
    cli("package", runs, "--out", runs, "--org=Acme", "--division=open").refused("already exists")


@pytest.mark.parametrize("name", ["Acme", "Acme.tar.gz", "Acme.tar.gz.sha256"])
def test_a_file_or_link_in_the_way_is_refused(package, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir()
    path.symlink_to("not mounted")
    package("--division=open").refused(name, "did not write")
    path.unlink()
    path.write_text("mine")
    package("--division=open").refused(name, "did not write")
    assert [file.read_text() for file in path.parent.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('coolng = "air"', "Did you mean cooling?"),
        ('Status = "cloud"', "Did you mean status?"),
        ('status = "sold out"', "status must be"),
        ("number_of_nodes = 2", "but this package has 1"),
        ("deep = " + "[" * 20 + "]" * 20, "nested over 8 levels"),
    ],
)
def test_a_slip_in_the_answers_is_refused(package, tmp_path, text, words):
    (tmp_path / "mine.toml").write_text(text)
    package("--division=open", "--system=mine.toml").refused(words)


@pytest.mark.parametrize(
    "typed", ["OnPrem", "onprem.", " available On-Premise", "\uff4f\uff4eprem"]
)
def test_a_status_is_read_however_it_was_typed(typed):
    assert logged_status(typed) == "onprem"


def other_system(run):
    system = json.loads((run / "system.json").read_text())
    edit(run / "system.json", nodes=[system["nodes"][0] | {"cpu": "another"}])


def other_source(run):
    versions = json.loads((run / "result.json").read_text())["versions"]
    edit(run / "result.json", versions=versions | {"source_digest": "0" * 16})


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (other_system, "different systems"),
        (lambda run: edit(run / "config.json", precision="bf16"), "mix recipes"),
        (lambda run: shutil.copy(run.with_name("run_0") / "mllog.txt", run), "seeds are repeated"),
        (shutil.rmtree, "exactly 5 runs, not 4"),
        (
            lambda run: shutil.copytree(run, run.with_name("run_5")),
            "exactly 5 runs, not 6",
        ),
        (lambda run: edit(run / "result.json", resumed=True), "no pause"),
        (lambda run: edit(run / "result.json", versions={"trainmark": "0"}), "version that ran"),
        (other_source, "their digest"),
        (lambda run: shutil.copy(run / "mllog.txt", run.parent), "Not run folders"),
    ],
    ids=["system", "recipe", "seed", "too few", "too many", "resumed", "version", "code", "log"],
)
def test_refusals_write_nothing(package, runs, tmp_path, spoil, words):
    spoil(runs / "run_4")
    package("--division=open").refused(words)
    assert not (tmp_path / "out").exists()


def test_the_packaged_code_has_the_runs_digest_until_a_python_file_changes(package, runs, tmp_path):
    assert package("--division=open").code == 0
    code = tmp_path / "out/Acme/benchmarks/resnet/implementations/trainmark"

    def digest():
        script = "from trainmark.source import source_digest; print(source_digest())"
        return execute([sys.executable, "-c", script], PYTHONPATH=code).out.strip()

    recorded = json.loads((runs / "run_0/result.json").read_text())["versions"]["source_digest"]
    (code / "trainmark/slurm/run.sub").write_text("# a site's own")
    assert digest() == recorded
    with (code / "trainmark/benchmarks/resnet50/train.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert digest() not in ("", recorded)


def test_quick_runs_cannot_enter_the_closed_division(package):
    package().refused("the quick recipe is not the MLPerf recipe", "--division open")


def test_an_official_checkers_objection_is_an_error_though_it_exits_0(package, runs, tmp_path):
    for run in runs.iterdir():
        edit(run / "result.json", not_submittable_because=[])
    ran = package()
    assert ran.code == 1
    assert "official package checker objects" in ran.err
    assert not (tmp_path / "out").exists()


@pytest.mark.system
@pytest.mark.xdist_group("wheel")
def test_five_runs_packaged_from_a_wheel_pass_the_official_checker(installed_wheel, runs, tmp_path):
    trainmark, data = (
        installed_wheel / "bin/trainmark",
        json.loads((runs / "run_0/config.json").read_text())["options"]["data"],
    )
    options = ["--quick", "--model=squeezenet1_1", "--data", data, "--global-batch-size=4"]
    options += ["--set=targets.top1=0.9", "--set=num_classes=2", "--platform=CPU", "--runs=5"]
    assert (
        execute([trainmark, "run", "resnet50", *options], cwd=tmp_path, HF_TOKEN=SECRET).code == 0
    )
    command = [trainmark, "package", "results", "--out=out", "--org=Acme", "--division=open"]
    made = execute(command, cwd=tmp_path, HF_TOKEN=SECRET)
    assert made.code == 0, made.err
    checker = [
        sys.executable,
        "-m",
        "mlperf_logging.package_checker",
        "out/Acme",
        "training",
        "3.1.0",
    ]
    assert "FOUND NO ERRORS" in execute(checker, cwd=tmp_path).err
    assert execute(["grep", "-r", SECRET, "out", "results"], cwd=tmp_path).code == 1
    assert execute([trainmark, "report", "results"], cwd=tmp_path).code == 0

    recipe = tmp_path / "out/Acme/benchmarks/resnet/implementations/CPU"
    (recipe / ".venv").symlink_to(installed_wheel)
    again = execute([recipe / "run_and_time.sh"], DATADIR=data, CLEAR_CACHES=0)
    assert again.code == 0, again.err
    used, stored = (
        json.loads(path.read_text())
        for path in (recipe / "results/run_0/config.json", recipe / "config.json")
    )
    assert used["recipe"] == stored["recipe"]
