"""Each flag changes the native command, and so the plan, as its help says."""

import json
import shlex

import pytest

from trainmark import api
from trainmark.cli.aime import translate
from trainmark.cli.aime.flags import FLAGS
from trainmark.cli.arguments import options_of
from trainmark.cli.main import build_parser
from trainmark.plan import resolve
from trainmark.plan.platforms import find_builtin_platform

TRAIN, BERT = "-tf images", "-m bert-base-cased -tdf t.json"
# A flag, what it needs beside it, and a word that only it brings into the native command.
EFFECTS = [
    ("-ne 3", "", "--set=epochs=3"),
    ("-b 8", "-ng 2", "--global-batch-size=16"),
    ("-gb 48", "-ng 4", "--batch-size=12"),
    ("-eb 5", TRAIN, "--set=eval_batch_size=5"),
    ("-geb 64", f"{TRAIN} -ng 4", "--set=eval_batch_size=16"),
    ("-ng 2", "", "--devices=2"),
    ("-m vgg16", "", "--model=vgg16"),
    ("-pt2", "", "--compile"),
    ("-ev", TRAIN, "--set=train_share=0.9"),
    ("-eo", f"{TRAIN} -pt -ef images", "evaluate"),
    ("-nw 3", TRAIN, "--workers=3"),
    ("-amp", "", "--precision=fp16"),
    ("-dp", "-ng 2", "--set=engine.data_parallel=2"),
    ("-ddp", "", "--set=engine.always_distribute=true"),
    (TRAIN, "", "--set=train_folder=images"),
    ("-ef held", TRAIN, "--set=engine.evaluate=true"),
    ("-lr 0.5", "", "--set=learning_rate=0.5"),
    ("-slr 2", "", "--set=decay_every_epochs=2"),
    ("-ldf 4", "", "--set=decay_divisor=4.0"),
    ("-cl", "", "--set=decay_divisor=1"),
    ("-sd 0.7", TRAIN, "--set=train_share=0.7"),
    ("-le -1", "-cf saved", "--set=epochs=22"),
    ("-w 3", "-bt", "--warmup-steps=3"),
    ("-nt", "", "--no-telemetry"),
    ("-f", "", "--set=engine.half_weights=true"),
    ("-s 5", "", "--seed=5"),
    ("-se 0", "", "--seed=0"),
    ("-ce 4", "", "--set=engine.report_every=4"),
    ("-ri 100", "", "--set=engine.telemetry_interval_ms=100"),
    ("-in net", "", "--data=net"),
    ("-ln mine.log", "", "--out=model_checkpoints/mine"),
    ("-cf there", "", "--out=model_checkpoints/there"),
    ("-cfi own.pth", "-pt", "--weights=own.pth"),
    ("-op Lamb", "", "--set=optimizer=lamb"),
    ("-do", "-ng 2", "--set=engine.zero=true"),
    ("-do9", "-ng 2", "--set=engine.zero=true"),
    ("-dm 2", "-ng 2", "--set=engine.data_parallel=2"),
    ("-syn", TRAIN, "--set=engine.synthetic_samples=100000"),
    ("-ni 50", "", "--set=engine.synthetic_samples=50"),
    ("-pb gloo", "-ng 2", "--set=engine.backend=gloo"),
    ("-na", TRAIN, "--set=augment=false"),
    ("-pt", BERT, "--weights=google-bert/bert-base-cased"),
    ("-bt", "", "--steps=60"),
    ("-bts 7", "-bt", "--steps=7"),
    ("-tdf own.json", "-m bert-base-cased", "--set=train_file=own.json"),
    ("-edf dev.json", f"{BERT} -ev", "--set=eval_file=dev.json"),
    ("-msl 128", BERT, "--set=max_length=128"),
    ("-ds 64", BERT, "--set=doc_stride=64"),
    ("-mql 20", BERT, "--set=max_query_length=20"),
    ("-wp 0.3", BERT, "--set=warmup_share=0.3"),
    ("-nbs 5", BERT, "--set=n_best=5"),
    ("-mal 9", BERT, "--set=max_answer_length=9"),
    ("-gas 4", "", "--batch-size=16"),
    ("-dlc", BERT, "--set=lowercase=true"),
    ("-v2n", BERT, '--set=version="2.0"'),
    ("-nsd -1.5", BERT, "--set=null_threshold=-1.5"),
    ("-vf v.txt", BERT, "--set=vocabulary=v.txt"),
    ("-sc", "", "--set=engine.epoch_checkpoints=false"),
    ("-sca", BERT, "--set=cache=skip"),
    ("-ctf a.npz", BERT, "--set=train_cache=a.npz"),
    ("-cef b.npz", BERT, "--set=eval_cache=b.npz"),
    ("-rnc", BERT, "--set=cache=renew"),
    ("-nb", "", "--set=engine.report_every=0"),
    ("-up", "-ng 2", "--set=engine.find_unused_parameters=true"),
    ("-st", "", "--stress"),
    ("-cpu", "", "--platform=CPU"),
]
NEEDLESS = ["-pm False", "-bb", "-ad", "-ag"]
TESTED_BY_RUNNING = {"-mi", "-lp", "-pl", "-lb", "-dn"}


@pytest.fixture
def dry(cli, monkeypatch, tmp_path):
    for module in (translate, resolve):
        monkeypatch.setattr(module, "detect_platform", lambda: find_builtin_platform("DGX1"))
    saved = tmp_path / "model_checkpoints/saved/run_0/checkpoints"
    saved.mkdir(parents=True)
    for epoch in (9, 12):
        (saved / f"epoch_{epoch}.pt").touch()
    return lambda flags: cli("aime", *flags.split(), "--dry-run", "--json")


def words(ran):
    return shlex.split(ran.json["native_command"])[1:]


def test_a_dry_run_needs_no_gpu(cli):
    assert "--devices=2" in words(cli("aime", "-ng", "2", "--dry-run", "--json"))


def test_every_flag_has_a_test():
    tested = {case[0].split()[0] for case in EFFECTS} | {flag.split()[0] for flag in NEEDLESS}
    assert tested | TESTED_BY_RUNNING == {flag.short for flag in FLAGS}
    assert len(FLAGS) == 74 + 1


@pytest.mark.parametrize(("flag", "context", "word"), EFFECTS, ids=[case[0] for case in EFFECTS])
def test_effect(dry, flag, context, word):
    ran = dry(f"{context} {flag}")
    assert word in words(ran)
    assert word not in words(dry(context))
    short, *value = flag.split()
    (name,) = (known.name for known in FLAGS if known.short == short)
    assert f"--{name} has no effect" not in json.dumps(ran.json["notes"])
    assert words(dry(" ".join([context, f"--{name}", *value]))) == words(ran)
    native = build_parser().parse_args(words(ran))
    if words(ran)[0] != "throughput":
        assert api.make_plan(native.benchmark, options_of(native)).benchmark.name == words(ran)[1]


@pytest.mark.parametrize(
    "flags", [*NEEDLESS, "-msl 5", "-do", "-ev", f"{BERT} -dp", "-cpu -lp", "-bts 3"]
)
def test_a_flag_without_effect_says_so(dry, flags):
    assert "has no effect" in dry(flags).json["notes"][0]


def test_live_plot_swaps_the_lines_for_the_live_view(dry):
    assert set(words(dry(""))) - set(words(dry("-lp"))) == {"--set=engine.report_every=10"}


def test_the_defaults_are_that_tools(dry):
    defaults = {"--model=resnet50", "--batch-size=64", "--precision=fp32", "--set=epochs=10"}
    assert defaults | {"--set=learning_rate=0.001", "--set=optimizer=sgd"} <= set(words(dry("")))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-b 8 -gb 20 -ng 2", "must be --batch_size"),
        ("-le 3", "no checkpoint of epoch 3"),
        ("-gas 5", "does not split"),
    ],
)
def test_contradictions_are_refused(dry, flags, cause):
    dry(flags).refused(cause)
