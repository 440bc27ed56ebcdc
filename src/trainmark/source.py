"""Lists trainmark's own files, and hashes them to tell one state of its code from another.

Files go by their names in the wheel, such as `train/loop.py` and `benchmarks/bert/train.py`.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path, PurePosixPath

#: These lie inside the package in a wheel, and beside `src/` in a checkout.
BUNDLED = ("benchmarks", "platforms", "slurm", "containers")
# Some installers link each file to a store, so the folders are found by way of a file.
PACKAGE = Path(__file__).resolve().parent
#: A committed list, because wheels, images and tarballs have no git to ask.
FILE_LIST = PACKAGE / "shipped_files.txt"


@functools.cache
def _bundles_root() -> Path:
    return Path(str(resources.files("trainmark.benchmarks") / "__init__.py")).resolve().parents[1]


def path_of(name: str) -> Path:
    return (_bundles_root() if name.partition("/")[0] in BUNDLED else PACKAGE) / name


def shipped_files() -> dict[str, str]:
    """Map each listed name to the file's SHA-256, or to nothing if it may change."""
    lines = FILE_LIST.read_text(encoding="utf-8-sig").splitlines()
    entries = (line.partition("\t") for line in lines if line.strip() and line[0] != "#")
    return {name.strip(): checksum.strip() for name, _, checksum in entries}


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unlisted_entries() -> list[str]:
    """Name what lies beside the listed files. An unlisted folder is one entry, and stays shut."""
    listed = {PurePosixPath(name) for name in shipped_files()}
    folders = {folder for name in listed for folder in name.parents}
    known, found = listed | folders, []
    for folder in folders:
        path = path_of(str(folder))
        if path.is_dir() and not path.is_symlink():
            found += [folder / entry.name for entry in path.iterdir()]
    return sorted(str(name) for name in found if name not in known and name.name != "__pycache__")


def unlisted_imports() -> dict[str, str]:
    """Map each unlisted module that trainmark's code imports to a file that imports it."""
    listed = shipped_files()
    stems = {PurePosixPath(name).name.removesuffix(".py") for name in unlisted_entries()}
    # Parsing every file takes a second, so only those that mention an unlisted name are parsed.
    words = [stem.encode() for stem in stems if stem.isidentifier()]
    waiting = [
        name
        for name in (_listed_python_files() if words else [])
        if any(map(path_of(name).read_bytes().__contains__, words))
    ]
    importers: dict[str, str] = {}
    while waiting:
        importer = waiting.pop()
        for name in _files_imported_by(importer):
            if name not in listed and name not in importers and path_of(name).is_file():
                importers[name] = importer
                waiting.append(name)
    return importers


def _listed_python_files() -> list[str]:
    return [name for name in shipped_files() if name.endswith(".py") and path_of(name).is_file()]


def _files_imported_by(name: str) -> Iterator[str]:
    """Yield each name that a module which this file imports from trainmark could have."""
    for module in _modules_imported_by(name):
        for depth in range(2, len(module) + 1) if module[0] == "trainmark" else ():
            stem = "/".join(module[1:depth])
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _modules_imported_by(name: str) -> Iterator[list[str]]:
    try:
        tree = ast.parse(path_of(name).read_bytes())
    except (SyntaxError, ValueError):
        return  # it cannot have run either
    this_module = ["trainmark", *name.split("/")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = this_module[: -node.level] if node.level else []
            module = package + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


@functools.cache
def source_digest() -> str:
    """Hash the listed Python files and what they import, alike in a wheel and in a checkout.

    Configs and launch scripts are left out: sites edit them, and a run stores what they gave it.
    """
    digest = hashlib.sha256()
    for name in sorted([*_listed_python_files(), *unlisted_imports()]):
        digest.update(f"{name}\0{checksum_of(path_of(name))}".encode())
    return digest.hexdigest()[:16]
