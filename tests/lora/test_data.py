"""The forms in which users have GovReport's rows, and what is refused."""

import hashlib
import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from trainmark.benchmarks.llama2_70b_lora import provenance, row_files
from trainmark.benchmarks.llama2_70b_lora.data import check_data, open_corpus, published_files
from trainmark.errors import InputError
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

LENGTH = 16
TRAIN, VALIDATION = "train-00000-of-00001.parquet", "validation-00000-of-00001.parquet"
IDS = np.random.default_rng(0).integers(32_000, size=(29, LENGTH), dtype=np.int32)
TRAIN_IDS, VALIDATION_IDS = IDS[:24], IDS[24:]
VALIDATION_LABELS = np.where(np.arange(LENGTH) > np.arange(5)[:, None] + 6, VALIDATION_IDS, -100)


def write_parquet(path, ids, labels, kind=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    lists = (rows.tolist() if isinstance(rows, np.ndarray) else rows for rows in (ids, labels))
    columns = [pyarrow.array(rows, kind) for rows in lists]
    pyarrow.parquet.write_table(pyarrow.table(columns, ["input_ids", "labels"]), path, 7)


def records_of(ids, labels):
    """Return rows as NVIDIA's and AMD's scripts convert them."""
    masks = (labels != -100).astype(int).tolist()
    pairs = zip(ids, masks, strict=True)
    return [{"input_ids": row, "loss_mask": mask, "seq_start_id": [0]} for row, mask in pairs]


def write_npy(path, ids, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, records_of(ids, labels))


def write_sets(root, train=TRAIN, validation=VALIDATION):
    write = write_npy if train.endswith(".npy") else write_parquet
    write(root / train, TRAIN_IDS, TRAIN_IDS)
    write(root / validation, VALIDATION_IDS, VALIDATION_LABELS)


def write_pickle(path, pickled, count):
    with path.open("wb") as file:
        header = {"descr": "|O", "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(pickled)


def plan_for(root, length=LENGTH):
    options = Options(data=root, platform="CPU", settings={"max_length": length})
    return resolve("llama2_70b_lora", options)


def assert_holds_the_rows(root):
    corpus = open_corpus(plan_for(root))
    expected = TRAIN_IDS, TRAIN_IDS, VALIDATION_IDS, VALIDATION_LABELS
    for found, wanted in zip((*corpus.train, *corpus.validation), expected, strict=True):
        assert found.dtype == np.int32
        assert found.tolist() == wanted.tolist()
    return corpus


def assert_refused(root, *words):
    with pytest.raises(InputError) as caught:
        open_corpus(plan_for(root))
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    "names",
    [
        (TRAIN, VALIDATION),
        *(
            (f"{folder}/{TRAIN}", f"{folder}/{VALIDATION}")
            for folder in ("data", "scrolls_gov_report_8k", "snapshots/21ff1233/data")
        ),
        ("train/0000.parquet", "validation/0000.parquet"),
        ("Train.PARQUET", "val.parquet"),
        ("train.npy", "validation.npy"),
        ("gov_report/train.npy", "gov_report/validation.npy"),
    ],
)
def test_each_layout_gives_the_same_rows(tmp_path, names):
    write_sets(tmp_path, *names)
    (tmp_path / f"._{TRAIN}").write_text("What macOS leaves behind")
    np.save(tmp_path / "losses.npy", [1.0])
    corpus = assert_holds_the_rows(tmp_path)
    assert corpus.train_files == (tmp_path / names[0],)
    assert "not MLPerf's GovReport" in corpus.unofficial_because


@pytest.mark.parametrize(
    "kind", [pyarrow.large_list(pyarrow.int16()), pyarrow.list_(pyarrow.int64(), LENGTH)]
)
def test_any_list_of_integers_is_read_in_pieces(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(row_files, "_TOKENS_AT_ONCE", 3 * LENGTH)
    write_parquet(tmp_path / TRAIN, TRAIN_IDS, TRAIN_IDS, kind)
    write_parquet(tmp_path / VALIDATION, VALIDATION_IDS, VALIDATION_LABELS, kind)
    assert_holds_the_rows(tmp_path)


@pytest.mark.parametrize("name", ["train-{:05}-of-00012.parquet", "part{}.parquet"])
def test_shards_are_read_in_their_order(tmp_path, name):
    write_parquet(tmp_path / VALIDATION, VALIDATION_IDS, VALIDATION_LABELS)
    for number, ids in enumerate(np.split(TRAIN_IDS, 12)):
        write_parquet(tmp_path / name.format(number), ids, ids)
    assert len(assert_holds_the_rows(tmp_path).train_files) == 12


def test_the_fingerprint_follows_the_contents_and_not_the_form(tmp_path):
    def fingerprint(folder):
        return open_corpus(plan_for(tmp_path / folder)).fingerprint()

    write_sets(tmp_path / "tables")
    write_sets(tmp_path / "pickles", "train.npy", "validation.npy")
    assert fingerprint("tables") == fingerprint("pickles")
    labels = VALIDATION_LABELS.copy()
    labels[-1, -1] = -100
    write_parquet(tmp_path / "tables" / VALIDATION, VALIDATION_IDS, labels)
    assert fingerprint("tables") != fingerprint("pickles")


def test_scoring_needs_no_training_files(tmp_path):
    write_parquet(tmp_path / VALIDATION, VALIDATION_IDS, VALIDATION_LABELS)
    corpus = open_corpus(plan_for(tmp_path), with_train=False)
    assert (corpus.train.labels.shape, len(corpus.validation.labels)) == ((0, LENGTH), 5)
    assert_refused(tmp_path, "no train set", "data fetch")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([TRAIN], "no validation set"),
        ([TRAIN, VALIDATION, "train copy.parquet"], "several train sets"),
        ([f"{folder}/{name}" for folder in "ab" for name in (TRAIN, VALIDATION)], "several"),
        (["train-00001-of-00002.parquet", VALIDATION], "not one whole set"),
        ([TRAIN, "train-00001-of-00002.parquet", VALIDATION], "not one whole set"),
    ],
)
def test_missing_or_doubled_files_are_refused(tmp_path, names, words):
    for name in names:
        write_parquet(tmp_path / name, TRAIN_IDS, TRAIN_IDS)
    assert_refused(tmp_path, words)


def with_tenth_row(row):
    return [*TRAIN_IDS[:9].tolist(), row, *TRAIN_IDS[10:].tolist()]


@pytest.mark.parametrize(
    ("ids", "labels", "words"),
    [
        (with_tenth_row([32_000] * LENGTH), TRAIN_IDS, "row 10, has 32000 among its input_ids"),
        (with_tenth_row([-100] * LENGTH), TRAIN_IDS, "row 10, has -100 among its input_ids"),
        (TRAIN_IDS, with_tenth_row([-1] * LENGTH), "row 10, has -1 among its labels"),
        (TRAIN_IDS, with_tenth_row([2**32 + 5] * LENGTH), "outside the vocabulary of 32,000"),
        (TRAIN_IDS, with_tenth_row([1] * 15), "row 10, has 15 labels instead of 16"),
        (TRAIN_IDS, with_tenth_row([]), "row 10, has 0 labels instead of 16"),
        (TRAIN_IDS, [*with_tenth_row([])[:22], None, []], "has 0 labels"),
        (TRAIN_IDS, [*TRAIN_IDS[:22].tolist(), [], None], "row 24, has a null in its labels"),
        (with_tenth_row([None] * LENGTH), TRAIN_IDS, "row 10, has a null in its input_ids"),
        (TRAIN_IDS / 2, TRAIN_IDS, "lists of integers"),
        (["A report"], ["A summary"], "lists of integers"),
        (TRAIN_IDS, np.roll(TRAIN_IDS, -1, axis=1), "shifts the labels itself"),
        (TRAIN_IDS, np.where(np.arange(LENGTH), -100, TRAIN_IDS), "No token"),
    ],
)
def test_rows_that_would_falsify_the_loss_are_refused(tmp_path, ids, labels, words):
    write_sets(tmp_path)
    write_parquet(tmp_path / VALIDATION, ids, labels)
    assert_refused(tmp_path, VALIDATION, words)


def test_untokenized_empty_and_oversized_tables_are_refused(tmp_path, monkeypatch):
    write_sets(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(row_files, "MOST_TOKENS", TRAIN_IDS.size - 1)
        assert_refused(tmp_path, "the limit of 383 tokens")
    pyarrow.parquet.write_table(pyarrow.table({"input": ["A report"]}), tmp_path / TRAIN)
    assert_refused(tmp_path, "needs one column input_ids", "tokenized")
    write_parquet(tmp_path / TRAIN, [], [], pyarrow.list_(pyarrow.int32()))
    assert_refused(tmp_path, "no rows")


@pytest.mark.parametrize("names", [(TRAIN, VALIDATION), ("train.npy", "validation.npy")])
def test_cut_files_and_pointers_are_refused(tmp_path, names):
    write_sets(tmp_path, *names)
    path = tmp_path / names[0]
    whole = path.read_bytes()
    for length in (0, 5, 200, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(tmp_path, names[0], "download it again")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(tmp_path, "git lfs pull")


@pytest.mark.parametrize("damaged", [b"\x16\x09", b"\x16\x08"])
def test_a_damaged_count_of_rows_is_refused(tmp_path, damaged):
    write_sets(tmp_path)
    # In Thrift, 5 is 0x0a, -5 is 0x09 and 4 is 0x08. The last such field is the row group's.
    before, _, after = (tmp_path / VALIDATION).read_bytes().rpartition(b"\x16\x0a")
    (tmp_path / VALIDATION).write_bytes(before + damaged + after)
    assert_refused(tmp_path, "counts of rows")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seq_start_id": [0, 8]}, "attends across a whole row"),
        ({"loss_mask": [2] * LENGTH}, "loss_mask of 0 and 1"),
        ({"loss_mask": [0.5] * LENGTH}, "loss_mask of 0 and 1"),
        ({"loss_mask": 10**12}, "loss_mask of 0 and 1"),
        ({"loss_mask": [1] * 15}, "15 values in loss_mask"),
        ({"input_ids": np.ones(LENGTH)}, "input_ids of integers"),
        ({"input_ids": [2**32] * LENGTH}, "outside the vocabulary"),
    ],
)
def test_other_pickled_rows_are_refused(tmp_path, change, words):
    write_sets(tmp_path, "train.npy", "validation.npy")
    records = records_of(TRAIN_IDS, TRAIN_IDS)
    records[2] |= change
    np.save(tmp_path / "train.npy", records)
    assert_refused(tmp_path, "row 3,", words)


def test_a_hostile_pickle_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "proof",)

    write_sets(tmp_path, "train.npy", "validation.npy")
    np.save(tmp_path / "train.npy", [{"input_ids": MakesFolder()}])
    assert_refused(tmp_path, "could execute code", "Parquet")
    assert not (tmp_path / "proof").exists()
    np.load(tmp_path / "train.npy", allow_pickle=True)
    assert (tmp_path / "proof").exists()


def test_numpy_1_writes_nvidias_published_size_and_is_read(tmp_path):
    """NumPy 1 pickles with protocol 3, and under another name for its module."""
    ids = np.arange(173 * 8192, dtype=np.int32).reshape(173, 8192) % 32_000
    labels = np.where(ids % 3, ids, -100)
    pickled = io.BytesIO()
    pickle.dump(np.array(records_of(ids, labels)), pickled, protocol=3)
    path = tmp_path / "validation.npy"
    write_pickle(path, pickled.getvalue().replace(b"cnumpy._core.", b"cnumpy.core."), 173)
    assert path.stat().st_size == 8_521_136
    corpus = open_corpus(plan_for(tmp_path, 8192), with_train=False)
    assert np.array_equal(corpus.validation.labels, labels)
    assert corpus.unofficial_because == ""
    write_npy(path, ids.astype(np.int64), labels)
    corpus = open_corpus(plan_for(tmp_path, 8192), with_train=False)
    assert "cannot be verified" in corpus.unofficial_because


def test_pickles_are_verified_by_the_sum_of_both(tmp_path, monkeypatch):
    write_sets(tmp_path, "train.npy", "validation.npy")
    sums = sorted(hashlib.md5(path.read_bytes()).hexdigest() for path in tmp_path.iterdir())
    combined = hashlib.md5("".join(sums).encode()).hexdigest()
    monkeypatch.setattr(provenance, "_NPY_CHECKSUM", f"md5:{combined}")
    # They travel from rank 0 to the others.
    files = pickle.loads(pickle.dumps(published_files(plan_for(tmp_path), looks_official=True)))
    assert [file.is_intact(print) for file in files] == [True, True]
    write_npy(tmp_path / "validation.npy", VALIDATION_IDS, VALIDATION_IDS)
    assert [file.is_intact(print) for file in files] == [False, False]


def test_the_check_counts_targets_and_names_what_is_odd(tmp_path):
    write_sets(tmp_path)
    report = check_data(plan_for(tmp_path))
    assert (report["train_samples"], report["train_scored_tokens"]) == (24, 24 * 15)
    assert (report["eval_samples"], report["eval_scored_tokens"]) == (5, 9 + 8 + 7 + 6 + 5)
    assert report["warnings"] == []
    labels = TRAIN_IDS[:3].copy()
    labels[0], labels[1, :2] = -100, 7
    write_parquet(tmp_path / VALIDATION, TRAIN_IDS[:3], labels)
    assert check_data(plan_for(tmp_path))["warnings"] == [
        "No token is scored in 1 of the validation rows.",
        "2 of the validation labels differ from their tokens.",
        "The training set also has 3 of the validation rows.",
    ]


def test_a_snapshot_in_the_hubs_cache_is_staged_as_files(cli, tmp_path):
    write_sets(tmp_path / "blobs", "aa.parquet", "bb.parquet")
    (folder := tmp_path / "snapshot/data").mkdir(parents=True)
    (folder / TRAIN).symlink_to("../../blobs/aa.parquet")
    (folder / VALIDATION).symlink_to("../../blobs/bb.parquet")
    assert cli("data", "stage", "llama2_70b_lora", "--data=snapshot", "--out=local").code == 0
    shutil.rmtree(tmp_path / "blobs")
    assert_holds_the_rows(tmp_path / "local")
