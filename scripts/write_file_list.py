"""Generate the list of the files that `package` may publish. A test checks for drift."""

import hashlib
import subprocess
from pathlib import Path

from trainmark.source import BUNDLED, FILE_LIST

ROOT = Path(__file__).resolve().parent.parent
LIST = ROOT / "src/trainmark" / FILE_LIST.name
HEADING = """\
# The files that `trainmark package` publishes. `make file-list` writes this from those that git
# tracks. One with a SHA-256 after a tab is published only while it is unchanged.
"""


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def files_from(command: str, *options: str) -> list[str]:
    listing = git(command, *options, "-z", "--", "src/trainmark", *BUNDLED)
    return listing.decode().split("\0")[:-1]


def file_list() -> str:
    """Only what was given to `git add` counts, so that a site's private edit is never listed."""
    lines, edited = {LIST.name}, files_from("diff", "--name-only")
    for file in files_from("ls-files"):
        name, path = file.removeprefix("src/trainmark/"), ROOT / file
        if path.is_symlink() or not path.is_file() or path == LIST:
            continue
        if name.endswith(".py"):
            # Each run records a digest of these, and they are published as they ran.
            lines.add(name)
        else:
            contents = git("show", f":{file}") if file in edited else path.read_bytes()
            lines.add(f"{name}\t{hashlib.sha256(contents).hexdigest()}")
    return HEADING + "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    LIST.write_text(file_list(), encoding="utf-8")
