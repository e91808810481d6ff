"""Test model=auto with an encoder or with other columns, for docs/methods/accuracy.md.

    python scripts/benchmark_blocks.py DATA_FOLDER [SET ...] [--encoder base] [--max-tokens 128]

Encoding is timed apart from the fit. Set TEXTCLF_CACHE to an empty folder to time all of it.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark_accuracy import Result, read, scores

from textclf_torch import TextClassifier
from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.features.encoder.encoding import Encoder

_FEW, _TABLE = "banking77_10_a_class", "clothing_reviews"
SETS = ["trec", "sst2", "banking77", _FEW, _TABLE, "hotel_reviews_zh"]
SETS += ["goemotions", "newsgroups", "imdb"]
_COLUMNS = {
    "numeric": ["Age", "Rating", "Positive Feedback Count"],
    "categorical": ["Division Name", "Department Name", "Class Name"],
}


def tested(settings: dict[str, Any], train: Corpus, test: Corpus) -> Result:
    classifier = TextClassifier(model="auto", **settings)
    own, unseen = ({"text": part.texts, **part.columns} for part in (train, test))
    started = time.perf_counter()
    classifier.fit(own, train.labels)
    seconds = time.perf_counter() - started
    return classifier.evaluate(unseen, test.labels).to_dict() | {"seconds": seconds}


def draw(corpus: Corpus, size: int, seed: int) -> Corpus:
    """Return `size` random rows of each class."""
    by_class = defaultdict(list)
    for row in np.random.default_rng(seed).permutation(len(corpus)):
        by_class[corpus.labels[row]].append(row)
    return corpus.take(sorted(row for rows in by_class.values() for row in rows[:size]))


def with_columns(folder: Path) -> list[str]:
    options = ReadOptions(text=["Title", "Review Text"], label="Recommended IND")
    other = {name: role for role, names in _COLUMNS.items() for name in names}
    train, test = (
        read_corpus(folder / _TABLE / f"{part}.csv", options, training=part == "train", other=other)
        for part in ("train", "test")
    )
    result = tested(_COLUMNS, train, test)
    return ["six columns", scores(result), "", f"{result['seconds']:.0f}"]


def with_encoder(folder: Path, name: str, encoder: str, max_tokens: int) -> list[str]:
    train, test = read(folder, "banking77" if name == _FEW else name)
    draws = [draw(train, 10, seed) for seed in range(3)] if name == _FEW else [train]
    encoder = "multilingual" if name == "hotel_reviews_zh" else encoder
    settings: dict[str, Any] = {"encoder": encoder, "encoder_max_tokens": max_tokens}
    started = time.perf_counter()
    Encoder.of(TextClassifier(**settings)).vectors([t for c in [*draws, test] for t in c.texts])
    encoding = time.perf_counter() - started
    results = [tested(settings, rows, test) for rows in draws]
    shown = scores(results[0])
    if name == _FEW:
        each = [100 * result["accuracy"] for result in results]
        shown = f"{statistics.fmean(each):.1f}, from {', '.join(f'{score:.1f}' for score in each)}"
    return [f"`{encoder}`", shown, f"{encoding:.0f}", f"{results[-1]['seconds']:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds a folder for each set")
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; all by default")
    parser.add_argument("--encoder", default="small", help="for the sets in English")
    parser.add_argument("--max-tokens", type=int, default=TextClassifier.encoder_max_tokens)
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.sets if name not in SETS]:
        parser.error(f"there is no set named {unknown[0]}. Choose from {', '.join(SETS)}.")
    print(f"| set | with | test score | encoding, s | fit, s |\n{'| --- ' * 5}|", flush=True)
    for name in arguments.sets or SETS:
        if name == _TABLE:
            cells = with_columns(arguments.data)
        else:
            cells = with_encoder(arguments.data, name, arguments.encoder, arguments.max_tokens)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
