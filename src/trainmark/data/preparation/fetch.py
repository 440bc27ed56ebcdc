"""`data fetch`: turns the publishers' files into a folder that `run --data` takes."""

import importlib.util
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from trainmark.data.checksums import difference
from trainmark.data.preparation.completion_marker import CompletionMarker
from trainmark.data.preparation.delivery import (
    Delivery,
    is_same_file,
    lend,
    names_in,
    with_paths_in,
)
from trainmark.data.preparation.hub_access import REFUSALS, HubFile, login_header
from trainmark.data.preparation.ledger import Ledger, sums_of
from trainmark.errors import InputError, abridge
from trainmark.files import free_bytes, is_hidden, make_folder, replacing, visible_entries
from trainmark.folder_lock import FolderLock
from trainmark.plan.benchmarks import Download
from trainmark.plan.plan import Plan
from trainmark.wording import format_bytes

_SCRATCH, _LEDGER = ".trainmark-downloads", ".trainmark-fetched.json"
_MOST_LISTED = 100
_START_BYTES = 1024


class Fetch:
    """Downloads into a scratch folder, arranges the data there, and then moves it into `--out`."""

    def __init__(
        self, plan: Plan, mirror: str | None, check_data: Callable[[Plan], dict[str, Any]]
    ) -> None:
        """Check the request. `plan` is of the benchmark that owns the data.

        `check_data` does what `data check` does, for a folder that a release left without a ledger.
        """
        self._plan, self._mirror, self._out = plan, mirror, plan.options.out
        self._check_data = check_data
        self._manifest, self._scratch = plan.benchmark.manifest, self._out / _SCRATCH
        self._work = self._scratch / ".arranged"
        self._marker = CompletionMarker(command="data fetch", source=plan.benchmark.name)
        self._ledger = Ledger()
        #: The files of the ledger that are missing or differ.
        self._faults: set[str] = set()
        if not self._manifest.downloads:
            raise InputError(f"{plan.benchmark.name} has no official data to fetch.")
        if mirror:
            _check_mirror(mirror)
        if plan.data and not plan.data.is_dir():
            raise InputError(f"--data {plan.data} is not a folder. Name the one with the files.")
        self._downloads = self._wanted_downloads()

    def _wanted_downloads(self) -> list[Download]:
        """Leave out the starting weights if `--weights` names some, unless they were fetched."""
        plan, downloads = self._plan, list(self._manifest.downloads)
        has_weights = plan.options.weights and self._manifest.starting_weights
        if not has_weights or self._manifest.arrange_data:
            return downloads
        fetched = (Ledger.read(self._out / _LEDGER) or Ledger()).files
        return [
            file
            for file in downloads
            if file.kept_in != plan.starting_weights_name or self._kept_name(file) in fetched
        ]

    def describe(self) -> dict[str, Any]:
        """Return what would be downloaded, and the room for it. Unknown sizes are left out."""
        written = [file for file in self._downloads if self._takes_room(file)]
        estimated_gb = self._manifest.fetched_gb + sum(file.estimated_gb for file in written)
        return {
            "files": [
                {
                    **file.model_dump(exclude={"kept_in"}),
                    "url": self._address(file),
                    "brought": self._at_hand(file),
                }
                for file in self._downloads
            ],
            "needed_bytes": sum(file.bytes or 0 for file in written) + round(estimated_gb * 1e9),
            "free_bytes": free_bytes(self._out),
            "terms": self._manifest.terms,
        }

    def _takes_room(self, file: Download) -> bool:
        """Say whether a file has to be downloaded, or copied from `--data`."""
        source, name = self._at_hand(file), self._kept_name(file)
        return source is None or (name is not None and source != self._out / name)

    def perform(self) -> dict[str, Any]:
        """Fetch the data, go on with an interrupted fetch, or verify a finished one."""
        earlier = self._earlier_marker()
        if earlier is None:
            self._check_folder()
            self._check_can_finish()
        elif earlier.outcome is not None:
            return self._verify_and_mend(earlier.outcome)
        make_folder(self._out)
        with FolderLock(self._out):
            if self._earlier_marker() is None:
                Ledger().write(self._out / _LEDGER)
                self._marker.leave_in(self._out)
            return self._go_on()

    def _earlier_marker(self) -> CompletionMarker | None:
        found = CompletionMarker.found_in(self._out)
        return found if found and found.is_for_the_work_of(self._marker) else None

    def _go_on(self) -> dict[str, Any]:
        self._ledger = Ledger.read(self._out / _LEDGER) or self._begun_by_a_release()
        self._faults = set(self._ledger.faults_in(self._out))
        self._check_can_finish()
        make_folder(self._work)
        return self._finish(self._make_everything())

    def _verify_and_mend(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Verify a finished folder, and mend what is wrong.

        Verifying writes nothing, so many jobs may do it at once, also in a read-only folder.
        """
        if ledger := Ledger.read(self._out / _LEDGER):
            self._ledger, self._faults = ledger, set(ledger.faults_in(self._out))
            self._faults |= self._kept_names() - ledger.files.keys()
            wrong = sorted(self._faults)
        else:
            wrong = self._check_what_a_release_fetched(outcome)
        if wrong:
            print(f"Missing or damaged in {self._out}: {abridge(wrong)}", file=sys.stderr)
            # For files that an earlier call left out. What is in a scratch folder has its room.
            if ledger and self._faults - ledger.files.keys() and not self._scratch.exists():
                self._check_room()
            make_folder(self._out)
            with FolderLock(self._out):
                return {**self._mend(outcome), "mended": wrong[:_MOST_LISTED]}
        if self._scratch.exists():
            with FolderLock(self._out):
                shutil.rmtree(self._scratch)
        return outcome

    def _mend(self, outcome: dict[str, Any]) -> dict[str, Any]:
        make_folder(self._work)
        if not self._mend_kept_files():
            self._check_can_finish()
            outcome = self._make_everything()
        return self._finish(outcome)

    def _mend_kept_files(self) -> bool:
        """Get single files again. Return whether that was all that the folder needed."""
        if not self._faults or not self._faults <= self._kept_names() & self._ledger.files.keys():
            return False
        for file in self._downloads:
            if self._kept_name(file) in self._faults:
                self._obtain(file)
        found = sums_of(self._work, self._faults, "Comparing with what was fetched before")
        return all(found.get(name) == self._ledger.files.get(name) for name in self._faults)

    def _make_everything(self) -> dict[str, Any]:
        files = {file.name: self._obtain(file) for file in self._downloads}
        if self._manifest.arrange_data is None:
            return {}
        arranged = self._ledger.files.keys() - self._kept_names()
        for name in self._faults & arranged:
            if is_same_file(self._work / name, self._out / name):
                (self._work / name).unlink()
        lent = lend(self._out, self._work, arranged - self._faults)
        outcome = self._arrange(files)
        if lent and (self._faults & arranged) - set(names_in(self._work)):
            # The function took the files that it found for finished work.
            for name in lent:
                (self._work / name).unlink(missing_ok=True)
            outcome = self._arrange(files)
        return outcome

    def _arrange(self, files: dict[str, Path]) -> dict[str, Any]:
        assert self._manifest.arrange_data
        arrange = self._plan.benchmark.load(self._manifest.arrange_data)
        try:
            outcome = arrange(self._plan, files, self._scratch, self._work)
        except InputError as error:
            raise InputError(f"{error}{self._discard_doubtful()}") from None
        return with_paths_in(self._out, self._work, outcome)

    def _discard_doubtful(self) -> str:
        """Discard downloads without a checksum, and return what to tell the user about them."""
        doubtful = [file for file in self._downloads if not file.checksum]
        for file in doubtful:
            self._place_for(file).unlink(missing_ok=True)
        if brought := list(filter(None, map(self._at_hand, doubtful))):
            return f" No checksum is published for {abridge(brought)}, so replace what is wrong."
        if not doubtful:
            return ""
        names = abridge(file.name for file in doubtful)
        return f" No checksum is published for {names}, so fetch again for a new copy."

    def _finish(self, outcome: dict[str, Any]) -> dict[str, Any]:
        delivery = Delivery(self._work, self._out, self._ledger, keeps_earlier=True)
        # What was not made again, such as a file that a release left unfinished, is no fault.
        gone = self._faults - set(names_in(self._work))
        files = {name: entry for name, entry in delivery.ledger.files.items() if name not in gone}
        delivery.ledger.replace(files=files).write(self._out / _LEDGER)
        delivery.perform()
        self._marker.replace(outcome=outcome).leave_in(self._out)
        shutil.rmtree(self._scratch)
        return outcome

    def _begun_by_a_release(self) -> Ledger:
        """Take over a fetch that has no ledger, and so arranged the data in `--out` itself."""
        if (downloads := self._out / ".downloads").is_dir():
            downloads.rename(self._scratch)
        make_folder(self._work)
        for unfinished in self._out.glob(".*.partial/"):
            unfinished.rename(self._work / unfinished.name)
        in_folders = (name for name in names_in(self._out) if "/" in name)
        names = {name for name in in_folders if not any(map(is_hidden, name.split("/")))}
        files = sums_of(self._out, names - self._kept_names(), "Recording checksums")
        ledger = Ledger(files=Ledger.of_unverified(names).files | files)
        ledger.write(self._out / _LEDGER)
        return ledger

    def _check_what_a_release_fetched(self, outcome: dict[str, Any]) -> list[str]:
        """Name what is wrong in a folder without a ledger, by checksums and `data check`."""
        self._ledger = Ledger.of_unverified(names_in(self._out))
        kept = {name: file for file in self._downloads if (name := self._kept_name(file))}
        bad = [name for name, file in kept.items() if _fault_of(self._out / name, file)]
        wrong = bad or self._problems_in_data(outcome)
        trusted = [name for name, file in kept.items() if file.checksum and name not in bad]
        sums = sums_of(self._out, trusted if wrong else [], "Recording checksums")
        self._faults = self._ledger.files.keys() - sums.keys()
        self._ledger = Ledger(files={**self._ledger.files, **sums})
        return wrong

    def _problems_in_data(self, outcome: dict[str, Any]) -> list[str]:
        if not (self._manifest.arrange_data and self._manifest.check_data):
            return []
        plan = self._plan.replace(options=self._plan.options.replace(data=self._out))
        try:
            report = self._check_data(plan)
        except InputError as error:
            return [str(error)]
        counts = {key: count for key, count in outcome.items() if isinstance(count, int)}
        changed = [
            f"{key} is {report[key]:,} instead of {count:,}"
            for key, count in counts.items()
            if report.get(key, count) != count
        ]
        problems = [*report["problems"], *changed]
        if self._manifest.starting_weights and not plan.starting_weights:
            problems.append("the weights")
        return problems

    def _check_folder(self) -> None:
        names = {file.name for file in self._downloads}
        if weights := self._plan.options.weights:
            path, out = Path(weights).absolute(), self._out.absolute()
            names.update(path.relative_to(out).parts[:1] if path.is_relative_to(out) else ())
        entries = visible_entries(self._out) if self._out.exists() else []
        if others := [entry.name for entry in entries if entry.name not in names]:
            raise InputError(f"{self._out} already holds {abridge(others)}. Choose another --out.")
        self._check_room()

    def _check_room(self) -> None:
        room = self.describe()
        if room["needed_bytes"] > room["free_bytes"]:
            raise InputError(
                f"This needs about {format_bytes(room['needed_bytes'])}, but {self._out} has "
                f"{format_bytes(room['free_bytes'])} free. Make room, or choose another --out."
            )

    def _check_can_finish(self) -> None:
        """Refuse now what would fail after hours of downloading."""
        for module in self._manifest.fetch_needs:
            if not importlib.util.find_spec(module):
                raise InputError(
                    f"Converting this data needs {module}. "
                    f"In the checkout, run: pip install '.[{module}]'"
                )
        locked = [file for file in self._downloads if file.login and not self._at_hand(file)]
        if locked and not self._mirror:
            raise InputError(
                f"This data needs a login. Get {', '.join(file.name for file in locked)} from "
                f"{locked[0].login}, and run this command again with --data FOLDER."
            )

    def _kept_name(self, file: Download) -> str | None:
        """Return a download's name in the data set, if it stays there as it is."""
        if self._manifest.arrange_data and not file.kept_in:
            return None
        return str(PurePosixPath(file.kept_in or ".", file.name))

    def _kept_names(self) -> set[str]:
        return set(filter(None, map(self._kept_name, self._downloads)))

    def _place_for(self, file: Download) -> Path:
        name = self._kept_name(file)
        return self._work / name if name else self._scratch / file.name

    def _at_hand(self, file: Download) -> Path | None:
        """Find the file that the user brought, or that an earlier call left in the data set."""
        name = self._kept_name(file)
        paths = [self._out / name] if name else []
        paths += [folder / file.name for folder in (self._plan.data, self._out) if folder]
        if name in self._faults and name in self._ledger.written():
            paths = [path for path in paths if not is_same_file(path, self._out / name)]
        return next((path for path in paths if path.is_file()), None)

    def _obtain(self, file: Download) -> Path:
        name, path = self._kept_name(file), self._place_for(file)
        make_folder(path.parent)
        source = self._at_hand(file)
        if source is None:
            self._download(file, path)
            return path
        is_in_place = name is not None and source == self._out / name
        is_verified = is_in_place and name in self._ledger.files and name not in self._faults
        if not is_verified and (fault := _fault_of(source, file)):
            raise InputError(f"{source} {fault}. Download it again from {file.url}.")
        if name is None:
            return source
        path.unlink(missing_ok=True)
        if is_in_place:
            path.symlink_to(source)
        else:
            with replacing(path) as partial:
                shutil.copyfile(source, partial)
        return path

    def _download(self, file: Download, path: Path) -> None:
        downloaded = self._scratch / file.name
        if path.exists():
            path.replace(downloaded)
        if not downloaded.exists() or self._is_doubtful(file, downloaded):
            downloaded.unlink(missing_ok=True)
            self._transfer(file, downloaded)
        downloaded.replace(path)

    def _on_hub(self, file: Download) -> HubFile | None:
        """Say where a file lies on the hub, unless a mirror serves it and must get no token."""
        return None if self._mirror else HubFile.at(file.url)

    def _address(self, file: Download) -> str:
        on_hub = self._on_hub(file)
        return on_hub.address if on_hub else file.address(self._mirror)

    def _transfer(self, file: Download, path: Path) -> None:
        # Only here, so that a host without pycurl can do everything else.
        from trainmark.data.preparation.download import DownloadError, download

        on_hub = self._on_hub(file)
        login = login_header() if on_hub else None
        try:
            download(file, self._address(file), path, login)
        except DownloadError as error:
            if not (on_hub and error.status in REFUSALS):
                raise
            refusal = on_hub.refusal(error.status, had_token=bool(login))
            raise InputError(f"{refusal} {self._manifest.terms}".rstrip()) from None

    def _is_doubtful(self, file: Download, left: Path) -> bool:
        """Say whether to discard what an earlier call left.

        That may be a link to a damaged file.
        """
        name = self._kept_name(file)
        return bool(name and is_same_file(left, self._out / name)) or bool(_fault_of(left, file))


def _fault_of(path: Path, published: Download) -> str | None:
    if not path.is_file():
        return "is missing"
    with path.open("rb") as file:
        if not published.checksum and published.is_web_page(file.read(_START_BYTES)):
            return "is a web page, such as a proxy's login page"
    return difference(path, published)


def _check_mirror(mirror: str) -> None:
    """Refuse a malformed `--mirror`, without showing it: its password might go unmasked."""
    with suppress(ValueError):
        parts = urlsplit(mirror)
        is_remote = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if (is_remote or parts.scheme == "file") and len(mirror.split()) == 1:
            return
    raise InputError(
        "--mirror is not an address that begins with http://, https:// or file://. For a folder, "
        "use --data. In a password, write a space as %20, / as %2F, ? as %3F and # as %23."
    )
