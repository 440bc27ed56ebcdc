"""The quick data set: public-domain English that ships in the package."""

from importlib import resources
from pathlib import Path

from trainmark.benchmarks.bert.data import Corpus
from trainmark.benchmarks.bert.instances import InstanceMaker
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.shards import MemoryShard
from trainmark.benchmarks.bert.text import Document, read_documents
from trainmark.benchmarks.bert.vocabulary import Vocabulary

TEXT = Path(str(resources.files("trainmark.benchmarks.bert") / "quick" / "text.txt.xz"))
_HELD_OUT_EVERY = 10


def packaged_chapters() -> tuple[list[Document], list[Document]]:
    """Those for training, and those held out."""
    chapters = list(read_documents(TEXT))
    train = [chapter for index, chapter in enumerate(chapters) if index % _HELD_OUT_EVERY]
    return train, chapters[::_HELD_OUT_EVERY]


def packaged_corpus(recipe: BertRecipe, vocabulary: Vocabulary, with_train: bool) -> Corpus:
    maker = InstanceMaker(vocabulary, recipe.max_length, recipe.max_predictions)
    train, held_out = packaged_chapters()
    shards = [MemoryShard(maker.make(train, recipe.duplicates, "train"))] if with_train else []
    return Corpus(shards, [MemoryShard(maker.make(held_out, 1, "eval"))], manifest={})
