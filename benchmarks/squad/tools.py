"""What SQuAD does without a model: loading, checking and preparing data, and scoring files."""

import sys
from pathlib import Path
from typing import Any, cast

from trainmark.benchmarks.squad import generated
from trainmark.benchmarks.squad.dataset import QuestionSet, read_questions
from trainmark.benchmarks.squad.forms import LIMIT_BYTES, find_files
from trainmark.benchmarks.squad.recipe import SquadRecipe
from trainmark.benchmarks.squad.scoring import score
from trainmark.data.published import PublishedFile, of_published_size
from trainmark.errors import InputError, abridge
from trainmark.files import read_json, write_json
from trainmark.plan.plan import Plan


def check_has_data(plan: Plan) -> None:
    recipe = cast(SquadRecipe, plan.recipe)
    if not (plan.data or plan.options.quick or recipe.train_file or recipe.eval_file):
        raise InputError(
            "squad needs --data with its JSON files. "
            "Without them, --quick uses questions generated from text inside the package."
        )


def load_split(plan: Plan, split: str) -> QuestionSet:
    if files := _files_of(plan, split):
        return read_questions(*files)
    if not plan.options.quick:
        check_has_data(plan)
        raise InputError(
            f"No {split} file is named. Add --data, or --set train_file and eval_file."
        )
    return generated.generated_questions(split)


def _files_of(plan: Plan, split: str) -> list[Path]:
    recipe = cast(SquadRecipe, plan.recipe)
    if named := recipe.train_file if split == "train" else recipe.eval_file:
        return [Path(named)]
    return find_files(plan.data, split, recipe.version) if plan.data else []


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    splits = ("train", "dev") if plan.evaluates else ("train",)
    return of_published_size(plan, [file for split in splits for file in _files_of(plan, split)])


def score_predictions(plan: Plan) -> dict[str, Any]:
    path, questions = plan.options.predictions, load_split(plan, "dev")
    assert path is not None
    predictions = read_json(path, LIMIT_BYTES)
    if not isinstance(predictions, dict):
        raise InputError(f'{path} is not a JSON object. Write {{"question id": "answer", ...}}.')
    if odd := [key for key, answer in predictions.items() if not isinstance(answer, str)]:
        raise InputError(f'{path}: the answers to {abridge(odd)} are not text. Abstain with "".')
    missing = [question.id for question in questions.questions if question.id not in predictions]
    if missing:
        print(
            f"Warning: {len(missing):,} of {len(questions):,} questions have no prediction and "
            f"score 0: {abridge(missing)}.",
            file=sys.stderr,
        )
    metrics = score(questions, predictions)
    return {"metrics": metrics, "eval_samples": len(questions), "unanswered": len(missing)}


def check_data(plan: Plan) -> dict[str, Any]:
    train, dev = load_split(plan, "train"), load_split(plan, "dev")
    problems = train.with_true_offsets()[1]
    asked = {(question.context, question.text) for question in train.questions}
    leaked = [item.id for item in dev.questions if (item.context, item.text) in asked]
    if leaked:
        problems.append(f"{dev.source} repeats training questions: {abridge(leaked)}.")
    return {
        "train_questions": len(train),
        "eval_samples": len(dev),
        "version": "2.0" if train.has_unanswerable or dev.has_unanswerable else "1.1",
        "problems": problems,
    }


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    if plan.data:
        raise InputError("SQuAD files need no preparing: pass their folder to `run --data`.")
    paths = {split: out / f"{split}-generated.json" for split in ("train", "dev")}
    counts = {}
    for split, path in paths.items():
        questions = load_split(plan, split).questions
        paragraphs = [
            {
                "context": item.context,
                "qas": [
                    {
                        "id": item.id,
                        "question": item.text,
                        "answers": [{"text": item.answers[0], "answer_start": item.answer_start}],
                    }
                ],
            }
            for item in questions
        ]
        article = {"title": generated.LABEL, "paragraphs": paragraphs}
        write_json(path, {"version": "1.1", "data": [article]})
        counts[f"{split}_questions"] = len(questions)
    return counts
