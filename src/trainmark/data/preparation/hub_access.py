"""Gives downloads from the Hugging Face hub its client's address and token, and words refusals.

That client does not download them, since it starts a broken file anew in each process.
"""

from http import HTTPStatus
from typing import NamedTuple

from trainmark.errors import InputError

_HUB = "https://huggingface.co/"
#: The hub answers with any of these for a repository that it will not show.
REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class HubFile(NamedTuple):
    """A file in one of the hub's repositories."""

    #: Its address, without the hub's own.
    path: str

    @classmethod
    def at(cls, url: str) -> "HubFile | None":
        return cls(url.removeprefix(_HUB)) if url.startswith(_HUB) else None

    @property
    def address(self) -> str:
        """Its address at `HF_ENDPOINT`, or else at the hub itself."""
        from huggingface_hub import constants

        return f"{constants.ENDPOINT}/{self.path}"

    def refusal(self, status: int, had_token: bool) -> str:
        """Say why the hub may have refused the file, and what to do."""
        page = _HUB + self.path.partition("/resolve/")[0]
        start = f"{self.address} was refused with the status {status}"
        if not had_token:
            return (
                f"{start}, and no token was sent. Log in at {page}, and accept its terms if it "
                "has any. Then set HF_TOKEN to a token that may read, or run `hf auth login`."
            )
        if status == HTTPStatus.UNAUTHORIZED:
            return (
                f"{start}, so your token is wrong or has expired. Make one at {_HUB}settings/"
                "tokens, and set HF_TOKEN to it or run `hf auth login`."
            )
        return (
            f"{start}, although your token was sent. See that {page} still exists, that its owner "
            "has granted your account access, and that the token may read gated repositories."
        )


def login_header() -> str | None:
    """Return the HTTP header with `HF_TOKEN` or the saved login, if there is one to send."""
    from huggingface_hub import constants, get_token

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("Your Hugging Face token has characters that none has. Copy it again.")
    return f"Authorization: Bearer {token}" if token else None
