"""Checks what the user asked for, before anything runs."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import Field

from trainmark.accept.contract import HARDWARE, NAMES, Contract, precisions_in, read_contract
from trainmark.accept.evidence import Terms
from trainmark.accept.jobs import PEER_LEVELS, Job
from trainmark.accept.own_models import SplitOptions, plan_own_model, split_options
from trainmark.accept.works import COMPONENT_NAMED, OTHER_WORKS
from trainmark.errors import InputError
from trainmark.files import encodable, make_folder
from trainmark.masking import masked
from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark
from trainmark.plan.detection import usable_cores
from trainmark.plan.frozen import Precision, Record
from trainmark.plan.launcher import JOB_VARIABLES
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import find_platform
from trainmark.plan.weak_scaling import is_cpu, plan_for
from trainmark.records.acceptance import (
    ACCEPTANCE_FILE,
    ROUNDS_FOLDER,
    SUMMARY_FILES,
    Acceptance,
    Level,
    Subject,
)
from trainmark.records.likeness import work_among
from trainmark.records.reader import read_acceptance

#: The benchmarks that fit the time planned for an acceptance.
_USUAL_BENCHMARKS = ("bert", "llama31_8b", "maskrcnn", "resnet50")


class Request(Record):
    """What is to be measured. Every node gets it, unlike the `Terms`."""

    options: Options
    #: Each benchmark's locator, by its name.
    benchmarks: dict[str, str]
    #: The benchmark with the most gradients to all-reduce. Pairs and the burn-in run it.
    heaviest: str
    #: The levels at which peers are compared.
    each: tuple[Level, ...]
    soak_s: float = 0
    #: These choose kernels for one GPU, one node and several nodes, as `run` would. The others
    #: save time by keeping one GPU's choice, which gives overlap with the all-reduce no weight.
    tuned_for_each_size: tuple[str, ...] = ()
    #: The shared folder to time.
    storage: Path | None = None
    #: The options of each benchmark that trains the user's own model, with what was found of it.
    own_options: dict[str, Options] = Field(default_factory=dict)

    def plan_of(self, name: str, precision: Precision | None, nodes: int, devices: int) -> Plan:
        """Plan a benchmark at one size, and in a precision if one was promised."""
        options = self.own_options.get(name, self.options)
        options = options.replace(precision=precision or options.precision)
        planner = plan_own_model if name in self.own_options else plan_for
        return planner(self.benchmarks[name], options, nodes, devices)

    def storage_stem(self, job: Job) -> Path:
        """Return how the folders of a test of the storage begin. A requeue finds them again."""
        assert self.storage
        tag = hashlib.sha256(os.fsencode(self.options.out) + job.hosts[0].encode()).hexdigest()
        return self.storage / f"trainmark-test-{tag[:12]}-{job.attempt}"


def read_request(
    options: Options,
    names: Sequence[str] | None = None,
    each: Sequence[Level] | None = None,
    soak_s: float = 0,
    expect: Path | None = None,
    baseline: Path | None = None,
    is_one_node: bool = False,
    storage: Path | None = None,
    write_expect: Path | None = None,
    subject: Mapping[str, str | None] | None = None,
) -> tuple[Request, Terms]:
    """Turn the command's options into what to measure, and what to hold the results to."""
    named = [find_benchmark(name) for name in names or ()]
    known = {*builtin_folders(), *(benchmark.name for benchmark in named)}
    contract = read_contract(expect, known) if expect else Contract()
    earlier = read_acceptance(baseline) if baseline else None
    benchmarks = named or _default_benchmarks(contract, earlier)
    locators = {benchmark.name: benchmark.locator for benchmark in benchmarks}
    for name in contract.speeds:
        if name in known and name not in locators:
            raise InputError(f"{expect}: [{name}] would not be measured. Add it to --benchmarks.")
    for name in (*OTHER_WORKS, *COMPONENT_NAMED, HARDWARE):
        if name in locators:
            raise InputError(f"accept reserves the name {name}. Rename that folder.")
    _refuse_what_cannot_be_judged(contract, expect, benchmarks, options)
    folder = _storage_folder(storage, contract, expect)
    if write_expect:
        make_room_for_promises(write_expect, options.out)
    options, own_options = _checked_options(options, benchmarks, contract, expect)

    heaviest = max(benchmarks, key=lambda benchmark: benchmark.manifest.memory.fixed_gb)
    if is_one_node and not options.devices and is_cpu(heaviest.locator, options):
        # One share of the cores would have no peer.
        options = options.replace(devices=min(2, usable_cores()))
    request = Request(
        options=options.replace(out=options.out.absolute()),
        benchmarks=locators,
        heaviest=heaviest.name,
        each=tuple(each or PEER_LEVELS),
        soak_s=soak_s,
        tuned_for_each_size=tuple(
            benchmark.name
            for benchmark in benchmarks
            if named
            or write_expect
            or benchmark.name in contract.speeds
            or benchmark.name not in _USUAL_BENCHMARKS
        ),
        storage=folder,
        own_options=own_options,
    )
    terms = Terms(
        contract=contract,
        baseline=earlier,
        subject=_subject(subject or {}, contract),
        quick=options.quick,
        changed_keys=_changed_keys(options, benchmarks),
        named_benchmarks=tuple(benchmark.name for benchmark in named),
        wants_pairs="pair" in (each or ()),
        is_uniform=bool(options.platform),
        write_expect=write_expect,
    )
    return request, terms


def check_options(options: Options, names: Sequence[str] | None, expect: Path | None) -> list[str]:
    """Refuse options that these benchmarks, or the usual ones, have no plan for.

    Return the models of the user's that they would train.
    """
    named = [find_benchmark(name) for name in names or ()]
    known = {*builtin_folders(), *(benchmark.name for benchmark in named)}
    contract = read_contract(expect, known) if expect else Contract()
    benchmarks = named or _default_benchmarks(contract, None)
    own_options = _checked_options(options, benchmarks, contract, expect).own
    return [str(own.model) for own in own_options.values()]


def _checked_options(
    options: Options, benchmarks: Sequence[Benchmark], contract: Contract, expect: Path | None
) -> SplitOptions:
    split = split_options(options, benchmarks, contract, expect)
    for benchmark in benchmarks:
        own = split.own.get(benchmark.name)
        # What this node's hardware lacks is a finding about it, and no reason to refuse.
        anywhere = (own or split.shared).replace(platform=options.platform or "CPU", precision=None)
        if own:
            plan_own_model(benchmark.locator, anywhere).recipe.refuse_unknown_model()
        else:
            plan_for(benchmark.locator, anywhere)
    return split


def _refuse_what_cannot_be_judged(
    contract: Contract, path: Path | None, benchmarks: Iterable[Benchmark], options: Options
) -> None:
    for benchmark in benchmarks:
        tables = contract.speeds.get(benchmark.name, ())
        where = f"{path}: [{benchmark.name}]"
        if options.precision and set(precisions_in(tables)) - {options.precision}:
            raise InputError(
                f"{where} promises another precision than --precision {options.precision}. "
                "Leave out the option."
            )
        promises_tokens = any("tokens_per_s_per_device" in table.promises for table in tables)
        if promises_tokens and not benchmark.recipe(quick=False).count_sample_tokens():
            raise InputError(
                f"{where} has no tokens/s, since its samples have no fixed number of tokens. "
                "Promise samples_per_s_per_device."
            )


def _storage_folder(option: Path | None, contract: Contract, expect: Path | None) -> Path | None:
    """Return the folder to time: the option's, or else that of `[storage]`."""
    folder = option
    if expect and contract.storage.path and not option:
        folder = expect.parent / contract.storage.path
    if folder is None:
        if contract.storage.promises:
            raise InputError(f"{expect}: [storage] names no folder. Add path, or give --storage.")
        return None
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(
            f"The storage to time, {folder}, is no folder that can be written. Check the path, "
            "and that it is mounted, in the container too."
        )
    return folder.absolute()


def make_room_for_promises(path: Path, out: Path) -> None:
    """Refuse a `--write-expect` that cannot be written, or that would replace a file."""
    own_files = (ACCEPTANCE_FILE, ROUNDS_FOLDER, *SUMMARY_FILES)
    if path.resolve() in (out.resolve(), *(out.resolve() / name for name in own_files)):
        raise InputError(
            f"--write-expect names {path}, which accept writes itself. Choose another."
        )
    if os.path.lexists(path):
        raise InputError(f"--write-expect would replace {path}. Choose another name.")
    try:
        make_folder(path.parent)
    except InputError:
        raise InputError(
            f"--write-expect cannot write into {path.parent}. Choose another."
        ) from None


def _subject(given: Mapping[str, str | None], contract: Contract) -> Subject:
    """Take each name from the options, or else from the contract, or else from the scheduler."""
    names = {key: given.get(key) or getattr(contract, key) for key in NAMES}
    names["cluster"] = names["cluster"] or os.environ.get("SLURM_CLUSTER_NAME", "")
    names["job"] = next(filter(None, map(os.environ.get, JOB_VARIABLES)), "")
    return Subject(**{key: masked(encodable(text)) for key, text in names.items()})


def _default_benchmarks(contract: Contract, baseline: Acceptance | None) -> list[Benchmark]:
    """List the usual benchmarks, and any other that a promise or the baseline has."""
    wanted = {*_USUAL_BENCHMARKS, *contract.speeds}
    if baseline:
        wanted.update(figure.benchmark for figure in baseline.figures)
    return [find_benchmark(name) for name in builtin_folders() if name in wanted]


def _changed_keys(options: Options, benchmarks: Iterable[Benchmark]) -> tuple[str, ...]:
    """List the recipe keys given with `--set`, and those of a platform that change the work."""
    keys = list(options.settings)
    if options.platform:
        for benchmark in benchmarks:
            _, config = find_platform(options.platform, benchmark)
            keys += work_among(benchmark.name, config.recipe)
    return tuple(dict.fromkeys(keys))
