"""The files that a benchmark's official data and starting weights come in."""

import builtins
import re
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import urlsplit, urlunsplit

from pydantic import Field, PositiveInt

from trainmark.plan.frozen import Record

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", re.IGNORECASE)


class Download(Record):
    #: The publisher's address.
    url: Annotated[str, Field(pattern=r"^https?://[^/]+/(.*/)?\w[\w.-]*$")]
    #: The file's size, where that is published.
    bytes: PositiveInt | None = None
    #: `md5:` or `sha256:` and then the digest, where one is published.
    checksum: Annotated[str, Field(pattern="^(md5:[0-9a-f]{32}|sha256:[0-9a-f]{64})$")] | None = (
        None
    )
    #: The page on which users must log in to get the file. They then bring it themselves.
    login: str | None = None
    #: The folder of the data set in which the file is kept as it is, with `.` for the top. Without
    #: one, it is removed once `arrange_data` has used it.
    kept_in: Annotated[str, Field(pattern=r"^(\.|\w[\w.-]*(/\w[\w.-]*)*)$")] | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(urlsplit(self.url).path).name

    def is_web_page(self, start: builtins.bytes, content_type: str = "") -> bool:
        """Whether what came in place of this file is a page, by its first bytes or stated type."""
        is_page = content_type.startswith("text/html") or _WEB_PAGE.match(start)
        return bool(is_page) and not self.name.endswith((".html", ".htm"))

    def address(self, mirror: str | None) -> str:
        """A mirror's query, such as a signature, stays at the end."""
        if not mirror:
            return self.url
        parts = urlsplit(mirror)
        return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{self.name}"))
