"""Reads documents from JSON lines, tables, WikiExtractor's output or plain text."""

import bz2
import functools
import gzip
import html
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from trainmark.data.tables import TABLE_SUFFIXES, table_batches
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, decoded, encodable, refuse_lfs_pointer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

#: Public-domain English that ships in the package.
QUICK_TEXT = Path(str(resources.files("trainmark.data.text") / "quick" / "text.txt.xz"))
_HELD_OUT_EVERY = 10
#: Its sentences.
Document = list[str]
# Large sets are compressed with `zstd --long=31`, whose window is refused unless it is allowed.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_OPENERS: dict[str, Any] = {
    ".bz2": bz2.open,
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
COMPRESSED_SUFFIXES, JSON_SUFFIXES = tuple(_OPENERS), (".json", ".jsonl")
_ARCHIVE = re.compile(r".*\.(zip|7z|rar|lz4|br|tgz|tar(\.\w+)?)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"""(?:(?<=[a-z0-9)]{2}[.!?])|(?<=[.!?]["')]))\s+(?=["'(]?[A-Z0-9])""")
_JSON_START = re.compile(r"\{|\[\s*(\{|$)")
_MARKUP_START = re.compile(r"<(\?xml|mediawiki|page>|siteinfo>|!doctype|html)", re.IGNORECASE)
_LINE_LIMIT = 16 * MEBIBYTE
# Longer documents are cut, so that a file without blank lines is still read in bounded memory.
_DOCUMENT_LIMIT = MEBIBYTE // 4


def read_texts(path: Path) -> Iterator[str]:
    """Yield each document in one piece. A JSON line's or a table row's is left as it is."""
    are_whole, pieces = _contents(path)
    return pieces if are_whole else map("\n".join, _joined(pieces))


def read_documents(path: Path) -> Iterator[Document]:
    """Yield each document as a list of sentences."""
    are_whole, pieces = _contents(path)
    for paragraphs in _joined(_paragraphs_of(pieces) if are_whole else pieces):
        yield [sentence for paragraph in paragraphs for sentence in _SENTENCE_END.split(paragraph)]


def _contents(path: Path) -> tuple[bool, Iterator[str]]:
    """Return whether a file's pieces are whole texts, and the pieces.

    Records give whole texts. Other files give paragraphs, with an empty one between documents.
    """
    if path.is_file():  # a look into a pipe would take the start of its text away
        refuse_lfs_pointer(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return True, _text_column(path)
    if _ARCHIVE.fullmatch(path.name):
        raise InputError(
            f"{path} is packed in a form that is not read. Unpack it. Single files may be "
            f"compressed as {', '.join(COMPRESSED_SUFFIXES)}."
        )
    lines: Iterator[str] = itertools.dropwhile(lambda line: not line, _lines(path))
    first = next(lines, "")
    lines = itertools.chain([first], lines)
    if _MARKUP_START.match(first):
        raise InputError(
            f"{path} is a raw MediaWiki dump, or other XML or HTML, whose markup would become "
            "training text. Extract the text first: for a dump, with WikiExtractor."
        )
    if first.startswith("<doc "):
        return False, _tagged(lines)
    is_named_json = any(suffix.lower() in JSON_SUFFIXES for suffix in path.suffixes)
    if is_named_json or _JSON_START.match(first):
        return True, _json_lines(lines, path)
    return False, lines


def _paragraphs_of(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from filter(None, map(str.strip, text.splitlines()))
        yield ""


def _joined(paragraphs: Iterable[str]) -> Iterator[list[str]]:
    document: list[str] = []
    size = 0
    for paragraph in itertools.chain(paragraphs, [""]):
        if document and (not paragraph or size > _DOCUMENT_LIMIT):
            yield document
            document, size = [], 0
        if paragraph:
            document.append(paragraph)
            size += len(paragraph)


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_split_lines(path), start=1):
        if len(line) >= _LINE_LIMIT or "\0" in line:
            raise InputError(
                f"{path}, line {number}, is binary or longer than {_LINE_LIMIT:,} "
                "characters. Keep only text files in --data."
            )
        yield line.strip()


def _split_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines, at any line ending, up to the first that passes the limit."""
    endings, unfinished = io.IncrementalNewlineDecoder(None, translate=True), ""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            for piece in decoded(file, path):
                *lines, unfinished = (unfinished + endings.decode(piece)).split("\n")
                yield from lines
                if len(unfinished) >= _LINE_LIMIT:
                    break
        if unfinished:
            yield unfinished
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy it again.") from None


def _tagged(lines: Iterable[str]) -> Iterator[str]:
    """Yield WikiExtractor's paragraphs without titles, and an empty one between articles."""
    is_title = False
    for line in filter(None, lines):
        if line.startswith("<doc ") or line == "</doc>":
            yield ""
        elif not is_title:
            yield html.unescape(line)
        is_title = line.startswith("<doc ")


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(filter(None, lines), start=1):
        try:
            text = encodable(json.loads(line)["text"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f'{path}, record {number}, is not a JSON object with a "text". '
                "Save one such object on each line, and nothing else."
            ) from None
        yield text


def _text_column(path: Path) -> Iterator[str]:
    for batch in table_batches(path):
        if batch.schema.names.count("text") != 1:
            raise InputError(
                f'{path} needs one column named "text", and has {abridge(batch.schema.names, 20)}. '
                "Rename the one that holds the documents."
            )
        column = batch.column("text")
        try:
            texts = column.drop_null().to_pylist()
        except UnicodeDecodeError:
            raise InputError(f"{path} holds text that is not UTF-8. Copy it again.") from None
        if not all(isinstance(text, str) for text in texts):
            raise InputError(
                f'The column "text" of {path} holds {column.type}. Save it as strings.'
            )
        yield from texts


def packaged_chapters() -> tuple[list[Document], list[Document]]:
    """Return the quick text's chapters for training, and those held out."""
    chapters = list(read_documents(QUICK_TEXT))
    train = [chapter for index, chapter in enumerate(chapters) if index % _HELD_OUT_EVERY]
    return train, chapters[::_HELD_OUT_EVERY]
