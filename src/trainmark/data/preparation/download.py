"""Downloads one file through libcurl. A file gets its name only when it is whole and right.

No answer may touch the bytes that are already there before it has shown itself to be the file.
"""

import re
import ssl
import sys
import time
from pathlib import Path
from typing import IO

import pycurl

from trainmark import __version__
from trainmark.data.checksums import difference
from trainmark.errors import RunError, explain
from trainmark.plan.benchmarks import Download
from trainmark.progress_bar import ShowProgress, showing_progress

#: After each try in a row that got no further than an earlier one.
_PAUSES_S = (1, 2, 5, 15, 30)
_STALL_S = 60
_WHOLE_FILE, _TIMEOUT, _BAD_RANGE, _TOO_MANY_REQUESTS = 200, 408, 416, 429
_HOPELESS = (
    pycurl.E_UNSUPPORTED_PROTOCOL,
    pycurl.E_URL_MALFORMAT,
    pycurl.E_FILE_COULDNT_READ_FILE,
    pycurl.E_PEER_FAILED_VERIFICATION,
)


class DownloadError(RunError):
    """A file could not be downloaded."""

    #: The HTTP status with which the server refused it, or 0.
    status = 0


class _TransferError(Exception):
    def __init__(
        self, text: str, is_final: bool = False, is_past_end: bool = False, status: int = 0
    ) -> None:
        super().__init__(text.rstrip("."))
        self.is_final, self.is_past_end, self.status = is_final, is_past_end, status


class _WrongAnswerError(_TransferError):
    """What the server sends is not the file."""


def download(published: Download, url: str, path: Path, login: str | None = None) -> None:
    """Download a file to `path`, going on with an earlier attempt, and verify it.

    `login` is an Authorization header, which libcurl takes along to no other host.
    """
    partial = path.with_name(f"{path.name}.partial")
    # The second round is for bytes that went wrong on the way, or in an earlier attempt.
    for _ in range(2):
        with showing_progress(f"Downloading {published.name}") as report:
            _complete(published, url, login, partial, report)
        fault = difference(partial, published)
        if fault is None:
            partial.replace(path)
            return
        partial.unlink()
        print(f"{published.name} {fault}, so it was removed.", file=sys.stderr)
    raise RunError(
        f"What {url} sends {fault}. A proxy or the server is at fault. Get the file in another "
        "way and name its folder with --data, or name a server that has it with --mirror."
    )


def _complete(
    published: Download, url: str, login: str | None, partial: Path, report: ShowProgress
) -> None:
    partial.touch()
    if published.bytes and partial.stat().st_size > published.bytes:
        partial.write_bytes(b"")
    furthest, pauses, from_start = partial.stat().st_size, iter(_PAUSES_S), False
    while partial.stat().st_size != published.bytes:
        offset = 0 if from_start else partial.stat().st_size
        try:
            _Transfer(published, partial, offset).perform(url, login, report)
        except _TransferError as error:
            from_start = error.is_past_end and offset > 0
            if from_start:
                continue
            if partial.stat().st_size > furthest and not error.is_final:
                furthest, pauses = partial.stat().st_size, iter(_PAUSES_S)
            elif error.is_final or (pause := next(pauses, None)) is None:
                failure = DownloadError(
                    f"Cannot download {url}: {error}. Check the network and https_proxy, and run "
                    "the command again to go on. On a machine without a network, name a folder "
                    "that holds the file with --data."
                )
                failure.status = error.status
                raise failure from None
            else:
                time.sleep(pause)
        else:
            return


class _Transfer:
    """One request for the bytes from `offset` on."""

    def __init__(self, published: Download, partial: Path, offset: int) -> None:
        self._published, self._partial, self._offset = published, partial, offset
        #: Takes an answer that begins anew, until that has proved better than `partial`.
        self._restarted = partial.with_name(f"{partial.name}.anew")
        self._protocol, self._status = "file", 0
        self._headers: dict[str, str] = {}
        self._file: IO[bytes] | None = None
        self._callback_error: Exception | None = None

    def perform(self, url: str, login: str | None, report: ShowProgress) -> None:
        self._restarted.unlink(missing_ok=True)
        try:
            self._request(url, login, report)
            self._check_end()
        except _WrongAnswerError:
            if self._file and not self._restarted.exists():
                self._file.truncate(self._offset)
            raise
        except _TransferError:
            if (
                self._restarted.exists()
                and self._restarted.stat().st_size > self._partial.stat().st_size
            ):
                self._restarted.replace(self._partial)
            raise
        else:
            if self._restarted.exists():
                self._restarted.replace(self._partial)
        finally:
            if self._file:
                self._file.close()
            self._restarted.unlink(missing_ok=True)

    def _request(self, url: str, login: str | None, report: ShowProgress) -> None:
        def on_progress(total: int, done: int, *uploaded: int) -> None:
            report(self._offset + done, self._offset + total if total else 0)

        options = {
            pycurl.URL: url,
            pycurl.HEADERFUNCTION: self._on_header,
            pycurl.WRITEFUNCTION: self._on_block,
            pycurl.USERAGENT: f"trainmark/{__version__}",
            pycurl.FOLLOWLOCATION: True,
            pycurl.FAILONERROR: True,
            pycurl.CONNECTTIMEOUT: _STALL_S,
            pycurl.LOW_SPEED_LIMIT: 1,
            pycurl.LOW_SPEED_TIME: _STALL_S,
            pycurl.NOPROGRESS: False,
            pycurl.XFERINFOFUNCTION: on_progress,
        }
        if login:
            options[pycurl.HTTPHEADER] = [login]
        if self._offset:
            options[pycurl.RANGE] = f"{self._offset}-"
        # Python's own choice, which follows SSL_CERT_FILE.
        if authorities := ssl.get_default_verify_paths().cafile:
            options[pycurl.CAINFO] = authorities
        curl = pycurl.Curl()
        try:
            for option, value in options.items():
                curl.setopt(option, value)
            curl.perform()
        except pycurl.error as error:
            raise self._callback_error or self._failure(*error.args) from None
        finally:
            curl.close()

    def _failure(self, code: int, text: str) -> _TransferError:
        is_refused = self._status // 100 == 4 and self._status not in (_TIMEOUT, _TOO_MANY_REQUESTS)
        is_past_end = self._status == _BAD_RANGE or code == pycurl.E_BAD_DOWNLOAD_RESUME
        # A proxy that refuses a tunnel has a status too, but another code.
        status = self._status if code == pycurl.E_HTTP_RETURNED_ERROR else 0
        return _TransferError(text, code in _HOPELESS or is_refused, is_past_end, status)

    def _on_header(self, raw: bytes) -> None:
        line = raw.decode("latin-1").strip().lower()
        # A proxy's answer and each redirection come first, with headers of their own.
        if start := re.match(r"(http/\S+) +(\d{3})", line):
            self._protocol, self._status, self._headers = start[1], int(start[2]), {}
        else:
            name, _, value = line.partition(":")
            self._headers[name] = value.strip()

    def _on_block(self, block: bytes) -> int:
        """Write a block, and return how many bytes were taken.

        Any other number ends the transfer.
        """
        try:
            self._file = self._file or self._open_for(block)
            size = self._published.bytes
            if size and self._file.tell() + len(block) > size:
                raise _WrongAnswerError(f"it sends more than the published {size:,} bytes")
            self._file.write(block)
            self._file.flush()
        except _TransferError as error:
            self._callback_error = error
        except OSError as error:
            self._callback_error = RunError(f"{explain(error, self._partial)} Then fetch again.")
        return 0 if self._callback_error else len(block)

    def _open_for(self, first_block: bytes) -> IO[bytes]:
        if self._status == _WHOLE_FILE:
            self._offset = 0
        has_published_size = self._check_start(first_block)
        if self._offset:
            return self._partial.open("ab")
        # With the published size it is the file, for which there may not be room twice.
        is_safe = has_published_size or not self._partial.stat().st_size
        return (self._partial if is_safe else self._restarted).open("wb")

    def _check_start(self, first_block: bytes) -> bool:
        """Refuse an answer that is not the file. Return whether it states the published size."""
        published, size = self._published, self._announced_size()
        if size is not None and size == published.bytes:
            return True
        start = b"" if self._offset else first_block
        if published.is_web_page(start, self._headers.get("content-type", "")):
            raise _WrongAnswerError("the answer is a web page, such as a proxy's login page")
        if size is not None and published.bytes:
            raise _WrongAnswerError(f"it has {size:,} bytes instead of {published.bytes:,}")
        if not (published.bytes or published.checksum or self._marks_its_end()):
            raise _WrongAnswerError(
                "the server does not state the file's length, so half of it would pass for all"
            )
        return False

    def _announced_size(self) -> int | None:
        if self._status == _WHOLE_FILE:
            size = self._headers.get("content-length", "")
        else:
            size = self._headers.get("content-range", "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None

    def _marks_its_end(self) -> bool:
        """Say whether a whole answer can be told from a broken one.

        HTTP/1 may end an answer by closing the connection, just as a broken one ends.
        """
        is_framed = self._headers.keys() & {"content-length", "transfer-encoding"}
        return bool(is_framed) or not self._protocol.startswith("http/1")

    def _check_end(self) -> None:
        if self._file is None:
            # A file:// address gives nothing past its end, where a server would say so.
            raise _TransferError("the answer is empty", is_past_end=self._protocol == "file")
        size = self._published.bytes or self._announced_size()
        if size and self._file.tell() < size:
            raise _TransferError(f"it ends after {self._file.tell():,} of {size:,} bytes")
        if self._restarted.exists() and self._file.tell() < self._partial.stat().st_size:
            is_proved = self._published.checksum and not difference(
                self._restarted, self._published
            )
            if not is_proved:
                raise _WrongAnswerError(
                    f"the answer is shorter than what has already arrived in {self._partial}"
                )
