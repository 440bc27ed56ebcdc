"""Fetching and verifying the data and the base weights, against a hub on loopback."""

import hashlib
import shutil

import pyarrow.parquet
import pytest
from huggingface_hub import constants
from mirror import (
    GRANTED_TOKEN,
    WAITING_TOKEN,
    HubHandler,
    lora_stand_in,
    serving,
    write_lora_weights,
)

from trainmark.benchmarks.llama2_70b_lora import provenance
from trainmark.data import checksum_cache
from trainmark.data.checksums import PublishedFile
from trainmark.data.preparation import download, fetch
from trainmark.plan.benchmarks import find_benchmark

TRAIN, VALIDATION = "train-00000-of-00001.parquet", "validation-00000-of-00001.parquet"
INDEX, PART = "model.safetensors.index.json", "model-00007-of-00029.safetensors"
WEIGHTS = "llama2-quick"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return lora_stand_in(tmp_path_factory.mktemp("lora"))


@pytest.fixture
def files(stand_in, monkeypatch):
    """The folder of the files that count as official."""
    monkeypatch.setattr(provenance, "_FOLDER", stand_in)
    return stand_in.parent / "files"


@pytest.fixture
def storage(files):
    with serving(files) as server:
        yield server


@pytest.fixture
def hub(files, storage, monkeypatch, tmp_path):
    monkeypatch.setattr(download, "_PAUSES_S", ())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN", GRANTED_TOKEN)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    with serving(files, HubHandler) as server:
        server.storage = storage.url
        monkeypatch.setattr(constants, "ENDPOINT", server.url.removesuffix("/files"))
        yield server


@pytest.fixture
def get(cli, stand_in, hub):
    return lambda *options: cli("data", "fetch", stand_in, "--out=set", *options)


@pytest.fixture
def fetched(files, tmp_path):
    shutil.copytree(files, tmp_path / "set" / WEIGHTS)
    for name in (TRAIN, VALIDATION):
        (tmp_path / "set" / WEIGHTS / name).rename(tmp_path / "set" / name)
    return tmp_path / "set"


def assert_is_whole(folder, files):
    for file in files.iterdir():
        place = folder if file.suffix == ".parquet" else folder / WEIGHTS
        assert (place / file.name).read_bytes() == file.read_bytes()


def test_the_token_reaches_the_hub_and_nothing_else(get, hub, storage, files, tmp_path):
    ran = get("--json")
    assert ran.code == 0, ran.err
    assert_is_whole(tmp_path / "set", files)
    assert "Llama 2 Community License" in ran.err.partition("Downloading")[0]
    revisions = {path.partition("/resolve/")[2].partition("/")[0] for path in hub.paths}
    assert revisions == {
        "21ff1233ee3e87bc780ab719c755170148aba1cb",
        "647cb0c8858ddefd10231a20ddfa68e4eb5e850e",
    }
    assert storage.logins == [None] * 31
    records = [path.read_text() for path in (tmp_path / "set").glob(".*.json")]
    assert GRANTED_TOKEN not in "".join([ran.out, ran.err, *records])


def test_a_mirror_gets_no_token(get, hub, storage, files, tmp_path):
    assert get("--mirror", storage.url).code == 0
    assert_is_whole(tmp_path / "set", files)
    assert (hub.paths, set(storage.logins)) == ([], {None})


@pytest.mark.parametrize(
    ("token", "words"),
    [("", "no token was sent"), ("hf_old", "has expired"), (WAITING_TOKEN, "granted your account")],
)
def test_a_refusal_says_what_to_do_and_a_saved_login_mends_it(
    get, cli, stand_in, storage, monkeypatch, tmp_path, token, words
):
    monkeypatch.setenv("HF_TOKEN", token)
    ran = get()
    ran.refused(words)
    assert "Llama 2 Community License" in ran.err.partition(words)[2]
    assert not token or token not in ran.err
    cli("data", "check", stand_in, "--data=set").refused("has not finished")
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(f"{GRANTED_TOKEN}\r\n")
    assert get().code == 0
    assert storage.requests.count((TRAIN, 0)) == 1


def test_a_mangled_or_withheld_token_is_not_sent(get, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"\u201c{GRANTED_TOKEN}\u201d")
    get().refused("Copy it again")
    monkeypatch.setenv("HF_TOKEN", GRANTED_TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    get().refused("no token was sent")


def test_a_second_command_goes_on_within_a_part(get, storage, files, tmp_path):
    storage.faults += ["", "", "cut", "busy"]
    ran = get()
    assert ran.code == 1
    assert "s1gned" not in ran.err
    storage.requests.clear()
    assert get().code == 0
    first = files / "model-00001-of-00029.safetensors"
    assert storage.requests[0] == (first.name, first.stat().st_size // 2)
    assert_is_whole(tmp_path / "set", files)


def test_those_who_have_weights_get_the_data_alone(get, hub, files, monkeypatch, tmp_path):
    write_lora_weights(tmp_path / "set/own", seed=1)
    assert get("--weights=set/own").code == 0
    assert [path.rpartition("/")[2] for path in hub.paths] == [VALIDATION, TRAIN]
    with monkeypatch.context() as patch:
        patch.setattr(fetch, "free_bytes", lambda path: 100_000)
        get().refused("Make room")
    assert get().code == 0
    assert_is_whole(tmp_path / "set", files)
    (tmp_path / "set" / WEIGHTS / PART).write_bytes(b"damaged")
    assert get("--weights=set/own", "--json").json["mended"] == [f"{WEIGHTS}/{PART}"]
    assert_is_whole(tmp_path / "set", files)


def test_the_room_for_the_real_weights_is_checked_first(cli, hub, monkeypatch, tmp_path):
    monkeypatch.setattr(fetch, "free_bytes", lambda path: 2 * 68_976_648_192)
    cli("data", "fetch", "llama2_70b_lora", "--out=set").refused("138.2 GB", "Make room")
    assert (hub.paths, (tmp_path / "set").exists()) == ([], False)


def test_brought_files_need_room_for_their_copies(get, hub, files, tmp_path):
    ran = get("--data", files, "--json")
    size = sum(file.stat().st_size for file in files.iterdir() if file.suffix != ".json")
    assert ran.json["needed_bytes"] == pytest.approx(size, abs=1)
    assert hub.paths == []
    assert_is_whole(tmp_path / "set", files)


def test_the_check_tells_official_from_other_files(cli, stand_in, fetched):
    def check():
        return cli(
            "data", "check", stand_in, "--data=set", "--weights", fetched / WEIGHTS, "--json"
        )

    report = check().json
    assert (report["status"], len(report["as_published"])) == ("success", 32)
    assert report["unofficial_because"] == report["weights_unofficial_because"] == ""
    table = pyarrow.parquet.read_table(fetched / TRAIN)
    pyarrow.parquet.write_table(table.take([0] * 24), fetched / TRAIN)
    ran = check()
    assert ran.code == 1
    assert f"{TRAIN} is damaged" in ran.json["problems"][0]
    (fetched / TRAIN).unlink()
    for number in range(2):
        pyarrow.parquet.write_table(table.slice(12 * number, 12), fetched / f"{number}.parquet")
    assert "no published checksums" in check().json["unofficial_because"]


def test_only_the_published_weights_pass_and_runs_read_them_once(
    cli, stand_in, fetched, monkeypatch
):
    reads, is_intact = [], PublishedFile.is_intact

    def recording(file, report):
        reads.append(file.path.name)
        return is_intact(file, report)

    def faults():
        options = "--weights", fetched / WEIGHTS, "--set=training_steps=2", "--json"
        codes = cli("run", stand_in, "--data=set", *options).json["not_submittable_codes"]
        return set(codes) & {"unofficial_data", "unofficial_weights", "unverified_data"}

    monkeypatch.setattr(checksum_cache, "LARGE_BYTES", 1)
    monkeypatch.setattr(PublishedFile, "is_intact", recording)
    assert faults() == faults() == set()
    assert len(reads) == len(set(reads)) == 32
    # A fine-tune that was saved in the same parts has the same index.
    write_lora_weights(fetched / "tuned", seed=1)
    shutil.copy(fetched / "tuned" / PART, fetched / WEIGHTS)
    assert faults() == {"unverified_data"}
    index = fetched / WEIGHTS / INDEX
    index.write_text(index.read_text() + "\n")
    assert faults() == {"unofficial_weights"}


def test_nemos_checkpoint_is_named_as_such(cli, fetched):
    (fetched / "model/context").mkdir(parents=True)
    ran = cli("data", "check", "llama2_70b_lora", "--data=set", "--set=max_length=16")
    assert ran.code
    assert "checkpoint of NeMo" in ran.out + ran.err


def test_every_file_has_a_checksum_and_those_of_the_rows_give_amds_combined_one():
    downloads = find_benchmark("llama2_70b_lora").manifest.downloads
    assert len({file.name for file in downloads}) == 33
    assert len({file.checksum for file in downloads if file.checksum}) == 33
    rows = [file.checksum.removeprefix("md5:") for file in downloads if ".parquet" in file.name]
    combined = hashlib.md5("".join(sorted(rows)).encode()).hexdigest()
    assert combined == "682a5f40b790a56751bf8303554efc08"
