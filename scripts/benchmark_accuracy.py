"""Test the default model and model=auto on public sets, for docs/methods/accuracy.md.

    python scripts/benchmark_accuracy.py DATA_FOLDER [SET ...] [--stop-peer-at 4]

Each fit has a process of its own, so that its peak memory is its own. Linux only.
"""

import argparse
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.data.newsgroups import load_newsgroups

# Each set's files, with {} for train or test, and how to read them.
SETS: dict[str, tuple[str, dict[str, Any]]] = {
    "newsgroups": ("20news-bydate.tar.gz", {}),
    "imdb": ("{}.parquet", {}),
    "banking77": ("{}.csv", {"label": "category"}),
    "trec": ("{}.csv", {}),
    "sst2": ("{}.csv", {}),
    "hotel_reviews_zh": ("{}.csv", {}),
    "goemotions": ("{}.tsv", {"columns": ["text", "label", "id"], "label_separator": ","}),
    "reuters": ("{}.jsonl.gz", {"label": "labels"}),
    "cooking": ("{}.txt", {}),
}
Result = dict[str, Any]


def read(folder: Path, name: str) -> tuple[Corpus, ...]:
    pattern, options = SETS[name]
    if name == "newsgroups":
        return load_newsgroups(folder / name / pattern)
    return tuple(
        read_corpus(folder / name / pattern.format(part), ReadOptions(**options), training=training)
        for part, training in (("train", True), ("test", False))
    )


def fit_ours(model: str, train: Corpus, test: Corpus) -> Result:
    from textclf_torch import TextClassifier
    from textclf_torch.evaluation import encode, evaluate

    classifier = TextClassifier(model=model, device="cpu")
    # Loads the compiled kernels, as the peer's imports are loaded before its clock starts.
    few = train.take(range(0, len(train), len(train) // 60))
    classifier.fit(few.texts, few.labels)
    started = time.perf_counter()
    classifier.fit(train.texts, train.labels)
    seconds = time.perf_counter() - started
    encoded = encode(test.labels, classifier.predict(test.texts), classifier.model_.labels.names)
    scores = evaluate(*encoded, classifier.predict_proba(test.texts)).to_dict()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return scores | {"seconds": seconds, "gigabytes": peak}


def fit_peer(train: Corpus, limit: float) -> Result:
    """Time a 5-fold grid search over four values of C, on every core."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.model_selection import GridSearchCV
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import Pipeline, make_union
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2),
    )
    svm, key, labels = LinearSVC(), "svm__C", train.labels
    if train.multilabel:
        svm, key = OneVsRestClassifier(svm), "svm__estimator__C"
        labels = MultiLabelBinarizer().fit_transform(labels)
    pipeline = Pipeline([("features", features), ("svm", svm)])
    search = GridSearchCV(pipeline, {key: [0.1, 0.3, 1, 3]}, cv=5, n_jobs=-1)

    def stop(*_: object) -> None:
        print(json.dumps({"seconds": limit, "stopped": True}), flush=True)
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, limit)
    started = time.perf_counter()
    search.fit(train.texts, labels)
    return {"seconds": time.perf_counter() - started, "stopped": False}


def in_process(folder: Path, name: str, side: str, limit: float = 0) -> Result:
    command = [sys.executable, __file__, str(folder), name, "--side", side, "--limit", str(limit)]
    done = subprocess.run(command, capture_output=True, text=True, process_group=0)
    if not done.stdout:
        sys.exit(f"{side} failed on {name}:\n{done.stderr}")
    return json.loads(done.stdout)


def scores(result: Result) -> str:
    keys = ("micro_f1", "macro_f1") if result["task"] == "multilabel" else ("accuracy",)
    values = ((result[key], *result["intervals"][key]) for key in keys)
    return " / ".join(
        "{:.1f} [{:.1f}, {:.1f}]".format(*(100 * x for x in interval)) for interval in values
    )


def benchmark(folder: Path, names: list[str], stop_at: float | None) -> None:
    header = "set", "default", "auto", "auto's ECE", "seconds", "GB", "grid search", "ratio"
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|", flush=True)
    accuracies = []
    for name in names:
        default, auto = (in_process(folder, name, model) for model in ("logistic", "auto"))
        cells = [name, scores(default), scores(auto), f"{auto['calibration_error']:.3f}"]
        cells += [f"{auto['seconds']:.1f}", f"{auto['gigabytes']:.1f}"]
        if stop_at == 0:
            cells += ["", ""]
        else:
            peer = in_process(folder, name, "peer", (stop_at or 0) * auto["seconds"])
            over = "over " * peer["stopped"]
            ratio = peer["seconds"] / auto["seconds"]
            cells += [f"{over}{peer['seconds']:.0f}", f"{over}{ratio:.1f}x"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if auto["task"] != "multilabel":
            accuracies.append((default["accuracy"], auto["accuracy"]))
    means = [f"{100 * statistics.fmean(column):.2f}" for column in zip(*accuracies, strict=True)]
    if means:
        print(
            f"| mean of the {len(accuracies)} single-label sets | {' | '.join(means)} | | | | | |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds a folder for each set")
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; all by default")
    parser.add_argument(
        "--stop-peer-at",
        type=float,
        metavar="N",
        help="end the grid search once it has taken N times as long as auto; 0 skips it",
    )
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--limit", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.sets if name not in SETS]:
        parser.error(f"there is no set named {unknown[0]}. Choose from {', '.join(SETS)}.")
    if arguments.side is None:
        benchmark(arguments.data, arguments.sets or list(SETS), arguments.stop_peer_at)
        return
    train, test = read(arguments.data, arguments.sets[0])
    peer = arguments.side == "peer"
    result = fit_peer(train, arguments.limit) if peer else fit_ours(arguments.side, train, test)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
