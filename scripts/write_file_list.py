"""Generate the list of the files that `package` may publish. A test checks for drift."""

import subprocess
from pathlib import Path

from trainmark.source import BUNDLED, FILE_LIST, checksum_of

ROOT = Path(__file__).resolve().parent.parent
LIST = ROOT / "src/trainmark" / FILE_LIST.name
HEADING = """\
# The files that `trainmark package` publishes. `make file-list` writes this from those that git
# tracks. One with a SHA-256 after a tab is published only while it is unchanged.
"""


def file_list() -> str:
    command = ["git", "ls-files", "-z", "--", "src/trainmark", *BUNDLED]
    tracked = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    lines = {LIST.name}
    for file in filter(None, tracked.stdout.split("\0")):
        name, path = file.removeprefix("src/trainmark/"), ROOT / file
        if path.is_file() and not path.is_symlink() and path != LIST:
            # Each run records a digest of the Python files, which are published as they ran.
            lines.add(name if name.endswith(".py") else f"{name}\t{checksum_of(path)}")
    return HEADING + "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    LIST.write_text(file_list(), encoding="utf-8")
