import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import QUICK_VOCABULARY, settings, shared_data
from trainmark.benchmarks.squad.answers import best_answer
from trainmark.benchmarks.squad.features import make_windows
from trainmark.benchmarks.squad.questions import Question, QuestionSet, read_questions
from trainmark.data.text.documents import packaged_chapters
from trainmark.data.text.wordpiece import read_vocabulary
from trainmark.plan.benchmarks import find_benchmark

TOKENIZER = read_vocabulary(QUICK_VOCABULARY).tokenizer()
RECIPE = find_benchmark("squad").recipe(quick=True).replace(max_length=40, doc_stride=12)
CONTEXT = " ".join(packaged_chapters()[1][0][:8])


def document(start=8, extra=()):
    answers = [{"text": "two lambs", "answer_start": start}]
    asked = [{"id": "q1", "question": "What?", "answers": answers}, *extra]
    paragraph = {"context": "He took two lambs, and two lambs more.", "qas": asked}
    return {"data": [{"paragraphs": [paragraph]}]}


@pytest.fixture
def train(cli, tmp_path):
    def run(contents, *options):
        (tmp_path / "train.json").write_text(json.dumps(contents), encoding="utf-8-sig")
        (tmp_path / "dev.json").write_text(json.dumps(contents))
        return cli("run", "squad", "--quick", "--data=.", "--max-steps=1", "--json", *options)

    return run


@pytest.mark.parametrize(
    ("version", "name", "count", "exact", "f1"),
    [
        ("1.1", "v1.1-bert-ensemble", 10570, 86.206244, 92.195580),
        ("2.0", "v2.0-bert-single", 11873, 78.741683, 81.775281),
    ],
)
def test_published_predictions_get_their_published_scores(cli, version, name, count, exact, f1):
    data, guesses = f"squad/dev-v{version}-rebuilt.json", f"squad/predictions/{name}.json"
    files = ["--data", shared_data(data), "--predictions", shared_data(guesses)]
    scored = cli("evaluate", "squad", *files, "--json").json
    assert scored["eval_samples"] == count
    assert scored["metrics"] == pytest.approx({"exact_match": exact, "f1": f1}, abs=5e-7)


def test_a_question_without_a_prediction_scores_zero_with_a_warning(cli, tmp_path):
    unanswerable = {"id": 2, "question": "Why?", "answers": []}
    (tmp_path / "dev.json").write_text(json.dumps(document(extra=[unanswerable])))
    (tmp_path / "guess.json").write_text('{"q1": "The lambs!"}', encoding="utf-8-sig")
    ran = cli("evaluate", "squad", "--data=dev.json", "--predictions=guess.json", "--json")
    assert ran.json["metrics"] == pytest.approx({"exact_match": 0, "f1": 100 * (2 / 3) / 2})
    assert "1 of 2 questions have no prediction" in ran.err


@given(st.integers(0, len(CONTEXT.split()) - 2))
def test_an_oracles_logits_recover_the_answer_through_the_windows(word):
    words = CONTEXT.split()
    start = len(" ".join([*words[:word], ""]))
    answer = " ".join(words[word : word + 2])
    questions = QuestionSet("test", (Question("q", "What is it?", CONTEXT, (answer,), start),))
    labelled, windows = (make_windows(questions, TOKENIZER, RECIPE, mode) for mode in (True, False))
    assert np.diff(windows.starts).max() == 40
    logits = []
    for index, (first, last) in enumerate(labelled.answers):
        scores = np.zeros((len(windows.tokens[windows.of(index)]), 2))
        scores[first, 0] = scores[last, 1] = 9
        logits.append((index, scores))
    assert best_answer(CONTEXT, windows, logits, RECIPE, may_abstain=True).text == answer
    cautious = RECIPE.replace(null_threshold=-20)
    assert best_answer(CONTEXT, windows, logits, cautious, may_abstain=True).text == ""


def test_features_are_cached_by_content_and_settings(train):
    def cached(contents, *options):
        return train(contents, *options).json["data"]["details"]["features_cached"]

    assert [cached(document()), cached(document())] == [False, True]
    assert not cached(document(start=23))
    assert not cached(document(), "--set=doc_stride=7")


def test_an_offset_is_mended_when_certain_and_refused_when_not(train):
    fingerprints = {
        train(document(start)).json["data"]["fingerprint"][:16] for start in (8, 9, 8.0, "8")
    }
    assert len(fingerprints) == 1
    train(document(start=15)).refused("train.json", "question q1", "offset 15")


@pytest.mark.parametrize("start", [8.0, "8", "8.0"])
def test_offsets_from_spreadsheets_and_half_a_surrogate_pair_are_read(tmp_path, start):
    text = json.dumps(document(start)).replace("What?", "What\\ud83d?")
    (tmp_path / "dev.json").write_text(text, encoding="utf-16")
    (question,) = read_questions(tmp_path / "dev.json").questions
    assert question.answer_start == 8
    assert question.text == "What??"


def test_a_2_0_file_is_refused_as_1_1_and_trains_as_2_0(train, tmp_path):
    contents = document(extra=[{"id": "q2", "question": "Why?", "is_impossible": True}])
    train(contents).refused("train.json", "question q2", "--set version=2.0")
    result = train(contents, "--set=version=2.0").json
    assert result["eval_samples"] == 2
    assert result["sample_unit"] == "sequences"
    for name in ("predictions.json", "nbest_predictions.json", "null_odds.json"):
        assert list(json.loads((tmp_path / "results/run_0" / name).read_text())) == ["q1", "q2"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"data": [', "not valid JSON"),
        ("[" * 100_000, "dev.json"),
        ("[]", "Expected `object`, got `array`"),
        (
            json.dumps(document(extra=[{"id": "q2"}])),
            "`question` - at `$.data[0].paragraphs[0].qas[1]`",
        ),
        (json.dumps(document(extra=[{"id": "q1", "question": "", "answers": []}])), "repeats"),
    ],
    ids=range(5),
)
def test_malformed_files_are_named(cli, tmp_path, text, words):
    (tmp_path / "dev.json").write_text(text)
    cli("evaluate", "squad", "--data=dev.json", "--predictions=dev.json").refused("dev.json", words)


@pytest.mark.parametrize(
    ("options", "f1"),
    [
        ([], 90),
        (["--model=bert-base-cased"], 87.5),
        (["--weights=google-bert/bert-base-uncased", "--set=version=2.0"], 73),
        (["--model=bert-base-cased", "--set=targets.f1=80"], 80),
    ],
)
def test_the_target_follows_model_and_version(cli, options, f1):
    assert cli("plan", "squad", "--json", *options).json["targets"] == {"f1": f1}


def test_generated_questions_are_labelled_and_pass_the_check(cli, tmp_path):
    cli("data", "prepare", "squad", "--quick", "--out=set")
    assert "generated by rule" in (tmp_path / "set" / "dev-generated.json").read_text()
    assert cli("data", "check", "squad", "--data=set").code == 0


def articles(source, chosen, path):
    path.write_text(
        json.dumps({"data": json.loads(shared_data(source).read_text())["data"][chosen]})
    )


@pytest.mark.system
@pytest.mark.minutes(3)
def test_a_foreign_model_scores_near_its_published_f1(cli, tmp_path):
    articles("squad/xquad.en.json", slice(0, None, 6), tmp_path / "dev.json")
    weights = "--weights=distilbert/distilbert-base-cased-distilled-squad"
    scored = cli("evaluate", "squad", weights, "--data=dev.json", "--out=out", "--json").json
    # XQuAD keeps one answer for each question. The published F1 takes the best of dev's several.
    files = [
        "--data",
        shared_data("squad/dev-v1.1-rebuilt.json"),
        "--predictions=out/predictions.json",
    ]
    whole = cli("evaluate", "squad", *files, "--json").json
    f1 = whole["metrics"]["f1"] * whole["eval_samples"] / scored["eval_samples"]
    assert scored["metrics"]["f1"] < f1 == pytest.approx(87, abs=4)


@pytest.mark.long
def test_fine_tuning_on_real_squad_raises_held_out_f1(cli, tmp_path):
    articles("squad/dev-v1.1-rebuilt.json", slice(0, 16), tmp_path / "train.json")
    articles("squad/dev-v1.1-rebuilt.json", slice(46, None), tmp_path / "dev.json")
    command = ["run", "squad", "--weights=google/bert_uncased_L-2_H-128_A-2", "--data=.", "--json"]
    command += ["--seed=1", "--batch-size=32"]
    command += settings(learning_rate=2e-4, epochs=1, evals_per_epoch=1, dropout=0)
    start, end = (cli(*command, *cut).json["metrics"]["f1"] for cut in (["--max-steps=1"], []))
    assert end > start + 5
