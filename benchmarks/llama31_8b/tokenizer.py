"""Reads the tokenizer that `--tokenizer` names."""

from pathlib import Path
from typing import Any

from trainmark.data.weights.hub import download, is_hub_name
from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, read_text, refuse_lfs_pointer

_FILE, _LIMIT_BYTES = "tokenizer.json", 256 * MEBIBYTE
_EXAMPLE = "meta-llama/Llama-3.1-8B"
# A guess at what these lack would give other tokens than the model's, without any error.
_OTHER_FORMS = {
    "tokenizer.model": "a tokenizer.model, in the form of tiktoken (Meta's own) or SentencePiece",
    "vocab.json": "a BPE vocabulary, as vocab.json and merges.txt",
    "merges.txt": "a BPE vocabulary, as vocab.json and merges.txt",
    "vocab.txt": "a WordPiece vocabulary, as vocab.txt",
}


def read_tokenizer(source: str | None) -> Any:
    from tokenizers import Tokenizer

    if not source:
        raise InputError(
            f"`data prepare` needs --tokenizer: a {_FILE}, its folder, or a hub name "
            f"such as {_EXAMPLE}."
        )
    is_named = is_hub_name(source) and Path(source).suffix not in (".json", ".model")
    path = download(source, _FILE) if is_named else _local_file(Path(source).expanduser())
    if path is None:
        raise InputError(f"The hub gave no {_FILE} for {source}. Check the name and network.")
    text = read_text(path, _LIMIT_BYTES)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}. Name a {_FILE}.") from None
    # Some are saved with a length, to which they would cut or pad every document.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _local_file(source: Path) -> Path:
    folder = source if source.is_dir() else source.parent
    if source.is_dir():
        others = [folder / name for name in _OTHER_FORMS if (folder / name).is_file()]
    elif source.name in _OTHER_FORMS and source.is_file():
        others = [source]
    else:
        return source
    if (folder / _FILE).exists() or not others:
        return folder / _FILE
    refuse_lfs_pointer(others[0])
    raise InputError(
        f"{folder} holds {_OTHER_FORMS[others[0].name]}, but no {_FILE}, which is the only form "
        f"that trainmark reads. Give the model's hub name, as in --tokenizer {_EXAMPLE}, or copy "
        f"the {_FILE} from the top folder of its hub repository. From a folder that transformers "
        "loads, `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)` makes one."
    )
