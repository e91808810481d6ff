"""The texts and the encoder of the GPU's table: real ones where they are on disk, or stand-ins."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from zipf_corpus import documents

from speed.bench import Bench
from textclf_torch.errors import InputError
from textclf_torch.features.encoder.source import locate

# For each set: its name in the table, its rows, its labels, and the range of a text's words.
_SHAPES = {
    "newsgroups": ("20 Newsgroups", 11_314, 20, (20, 350)),
    "cooking": ("`cooking`", 12_404, 736, (5, 15)),
    "imdb": ("IMDB", 25_000, 2, (50, 420)),
}
_FEWEST_ROWS, _ROWS_A_LABEL = 40, 10


class Texts(NamedTuple):
    name: str
    texts: list[str]
    labels: Any


def texts_of(bench: Bench, key: str, scale: float) -> Texts:
    """Return a share of a set's training rows, or as many generated rows of the same shape."""
    name, n_rows, n_labels, words = _SHAPES[key]
    size = max(_FEWEST_ROWS, int(scale * n_rows))
    if (bench.folder / key).is_dir():
        rows = getattr(bench, key).train
        rows = rows.take(range(0, len(rows), max(1, n_rows // size)))
        return Texts(
            name if scale == 1 else f"{len(rows):,} rows of {name}", rows.texts, rows.labels
        )
    n_labels = min(n_labels, size // _ROWS_A_LABEL)
    texts, classes = documents(size, n_labels, words)
    labels: Any = classes
    if key == "cooking":
        labels = [sorted({label, label // 16}) for label in classes.tolist()]
    return Texts(f"{size:,} generated rows like {name}", texts, labels)


def encoder_folder(texts: list[str], scratch: Path) -> tuple[str, str]:
    """Return the folder of `encoder=small` or else of a network of its shape, and a note."""
    import transformers

    try:
        return str(locate("small", None).folder), "`encoder=small`"
    except InputError:
        pass
    common = Counter(word for text in texts for word in text.lower().split()).most_common(30_000)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word for word, _ in common)]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(scratch)
    config = transformers.BertConfig(vocab_size=len(words), hidden_size=384, intermediate_size=1536)
    transformers.BertModel(config).save_pretrained(scratch)
    return str(scratch), "random weights in the shape of `encoder=small`"
