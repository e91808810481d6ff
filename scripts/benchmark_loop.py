"""Play the labeller with true labels, to measure the rounds of `update` and the `shares` intervals.

    python scripts/benchmark_loop.py DATA_FOLDER rounds [MODEL [SEEDS]]
    python scripts/benchmark_loop.py DATA_FOLDER coverage
    python scripts/benchmark_loop.py DATA_FOLDER speed

`rounds` also runs small-text's strategies, if that package is installed.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from textclf_torch import TextClassifier, TextVectorizer, load, runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.evaluation.shares import ShareEstimates, best_slope

ROUND, ROUNDS, DRAWS = 200, 7, 10_000
SETS = {"banking77": ["category"], "hwu64": ["scenario", "intent"], "trec": ["label"]}
QUICK: dict[str, Any] = {"tensorboard": False, "resamples": 1000}
# A chooser takes the model so far and the labelled rows, and returns the next rows to label.
Chooser = Callable[[TextClassifier, list[int], np.ndarray], Any]


def read(folder: Path, name: str, part: str) -> pd.DataFrame:
    rows = pd.read_csv(next((folder / name).glob(f"{part}.csv*")))
    return pd.DataFrame({"text": rows.text, "label": rows[SETS[name]].agg("/".join, axis=1)})


def by_commands(
    pool: pd.DataFrame, test: pd.DataFrame, model: str, seed: int
) -> tuple[list[float], list[str]]:
    """Return the test accuracy after each round, and the advice that each update gave.

    The commands see only the audit's random sample as their test rows, as a user's would.
    """

    def labelled(file: Path) -> Path:
        rows = pd.read_csv(file, keep_default_na=False)
        rows.assign(label=pool.label.to_numpy()[rows.id]).to_csv(file, index=False)
        return file

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        texts = folder / "texts.csv"
        pool[["text"]].to_csv(texts, index_label="id")
        runs.audit(None, folder / "audit", input=texts, to_label=ROUND, split_seed=seed)
        first, sample = (folder / "audit" / name for name in ("to_label.csv", "random_sample.csv"))
        settings = {"model": model, "test": labelled(sample), "split_seed": seed, **QUICK}
        runs.train(labelled(first), folder / "first", **settings)
        run = runs.update(folder / "first", None, folder / "0", input=texts)
        scores, advice = [], []
        for number in range(1, ROUNDS + 1):
            scores.append(load(run.folder).score(test.text, test.label))
            advice.append((run.metrics["more_labels"] or {}).get("verdict", ""))
            if number < ROUNDS:
                added = labelled(run.folder / "to_label.csv")
                run = runs.update(run.folder, added, folder / str(number), input=texts)
    return scores, advice


def by_chooser(
    pool: pd.DataFrame, test: pd.DataFrame, model: str, seed: int, choose: Chooser
) -> list[float]:
    """Return the test accuracy after each round. The first round is random."""
    order = np.random.default_rng(seed).permutation(len(pool))
    labelled, scores = order[:ROUND].tolist(), []
    for number in range(1, ROUNDS + 1):
        fitted = TextClassifier(model=model).fit(pool.text[labelled], pool.label[labelled])
        scores.append(fitted.score(test.text, test.label))
        if number < ROUNDS:
            labelled += list(choose(fitted, labelled, order[~np.isin(order, labelled)]))
    return scores


def choosers(pool: pd.DataFrame) -> dict[str, Chooser]:
    def by_margin(model: TextClassifier, _: list[int], rest: np.ndarray) -> np.ndarray:
        second, first = np.sort(model.predict_proba(pool.text[rest]))[:, -2:].T
        return rest[np.argsort(first - second)[:ROUND]]

    found: dict[str, Chooser] = {"random": lambda _, __, rest: rest[:ROUND], "margin": by_margin}
    if find_spec("small_text") is None:
        return found
    small_text = import_module("small_text")
    features = TextVectorizer().fit_transform(pool.text)
    classes, labels = np.unique(pool.label, return_inverse=True)
    dataset = small_text.SklearnDataset(features, labels, target_labels=np.arange(len(classes)))

    def chooser(strategy: Any) -> Chooser:
        def choose(model: TextClassifier, labelled: list[int], rest: np.ndarray) -> Any:
            class Predicting:
                def predict_proba(self, _: Any) -> np.ndarray:
                    return np.asarray(model.predict_proba(pool.text))

            known = np.array(labelled)
            return strategy.query(Predicting(), dataset, rest, known, labels[known], n=ROUND)

        return choose

    for name in "BreakingTies", "LeastConfidence", "PredictionEntropy":
        found[f"small-text {name}"] = chooser(getattr(small_text, name)())
    return found


def rounds(folder: Path, model: str = "logistic", n_seeds: str = "3") -> None:
    curves: dict[str, list[Any]] = {}
    n_loops = n_early = n_stops = 0
    for name in SETS:
        pool, test = read(folder, name, "train"), read(folder, name, "test")
        seeds = range(int(n_seeds))
        loops = [by_commands(pool, test, model, seed) for seed in seeds]
        for scores, advice in loops:
            gains = np.subtract(scores[2:], scores[:-2])
            n_loops += 1
            n_stops += "unlikely" in advice
            n_early += any((gains >= 0.02) & (np.array(advice[:-2]) == "unlikely"))
        results = {"clusters": [scores for scores, _ in loops]}
        for method, choose in choosers(pool).items():
            results[method] = [by_chooser(pool, test, model, seed, choose) for seed in seeds]
        for method, scores_by_seed in results.items():
            curves.setdefault(method, []).append(100 * np.mean(scores_by_seed, 0))
            print(name, method, curves[method][-1].round(1), flush=True)
    for method, by_set in curves.items():
        print("mean", method, np.mean(by_set, 0).round(1))
    print(f"Of {n_loops} loops, {n_stops} were told to stop, and {n_early} of those too early.")


def coverage(folder: Path) -> None:
    def measure(title: str, train: pd.DataFrame, corpus: pd.DataFrame, label: str) -> None:
        model = TextClassifier().fit(train.text, train.label)
        probabilities = model.predict_proba(corpus.text)
        truth = (corpus.label.to_numpy(object)[:, None] == model.classes_).astype(float)
        column, means = list(model.classes_).index(label), probabilities.mean(0)
        share, random = truth[:, column].mean(), np.random.default_rng(0)
        ours, alone = [], []
        for _ in range(DRAWS):
            rows = random.choice(len(truth), 200, replace=False)
            slope = best_slope(probabilities[rows], truth[rows])
            estimate = ShareEstimates.of(means, len(truth), probabilities[rows], truth[rows], slope)
            ours.append(estimate.intervals(0.95)[column])
            # The sample's own interval gets the same credit for covering part of the corpus.
            trials = 200 / (1 - 200 / len(truth))
            alone.append(wilson(truth[rows, column].mean() * trials, trials, 0.95))
        low, high = np.transpose(ours)
        print(
            f"{title}: true {share:.3f}, counted {np.mean(probabilities.argmax(1) == column):.3f}, "
            f"coverage {np.mean((low <= share) & (share <= high)):.3f}, "
            f"width {np.mean(high - low) / np.ptp(alone, axis=1).mean():.2f} of the sample's own"
        )

    tweets = pd.read_csv(next((folder / "airline_tweets").glob("*.csv*")))
    for airline, corpus in tweets.groupby("airline"):
        measure(str(airline), tweets[tweets.airline != airline], corpus, "negative")
    options = ReadOptions(columns=["label", "text"], format="tsv")
    sms = read_corpus(folder / "sms_spam" / "SMSSpamCollection", options, training=True)
    messages = pd.DataFrame({"text": sms.texts, "label": sms.labels})
    messages = messages.drop_duplicates("text").sample(frac=1, random_state=0)
    train, rest = messages[:2000], messages[2000:]
    ham, spam = rest[rest.label == "ham"], rest[rest.label == "spam"]
    for share in 0.01, 0.05:
        corpus = pd.concat([ham, spam[: round(len(ham) * share / (1 - share))]])
        measure(f"SMS with {share:.0%} spam", train, corpus, "spam")


def speed(folder: Path) -> None:
    """Time the whole `shares` and `predict` commands on a small and on two large corpora."""
    tweets = pd.read_csv(next((folder / "airline_tweets").glob("*.csv*")))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        run = runs.train(tweets[["text", "label"]], work / "run", **QUICK).folder
        corpus = tweets.drop(columns="label")
        corpus.to_csv(work / "small.csv", index=False)
        pd.concat([corpus] * 70).to_csv(work / "large.csv", index=False)
        pd.concat([corpus] * 70).to_parquet(work / "large.parquet", index=False)
        for name in "small.csv", "large.csv", "large.parquet":
            seconds: dict[str, list[float]] = {"predict": [], "shares": []}
            for number in range(3):
                output = work / f"{number}-{name}"
                own = {
                    "predict": [f"output={output}"],
                    "shares": [f"hydra.run.dir={output}.d", "by=airline"],
                }
                for command, arguments in own.items():
                    start = [sys.executable, "-m", f"textclf_torch.{command}", f"model={run}"]
                    started = time.perf_counter()
                    line = [*start, f"input={work / name}", *arguments]
                    subprocess.run(line, check=True, capture_output=True)
                    seconds[command].append(time.perf_counter() - started)
            print(name, {command: round(min(times), 2) for command, times in seconds.items()})


if __name__ == "__main__":
    warnings.showwarning = lambda *_, **__: None
    parts: dict[str, Callable[..., None]] = {"rounds": rounds, "coverage": coverage, "speed": speed}
    parts[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
