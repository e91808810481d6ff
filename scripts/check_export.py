"""Hold the ONNX export to its model on every test row of public data sets.

    python -m venv bare && bare/bin/pip install onnxruntime tokenizers
    python scripts/check_export.py DATA_FOLDER WORK_FOLDER bare/bin/python [SET ...]

Each export runs in that other Python, which must have no PyTorch. Models are kept in the work
folder, and used again.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
from benchmark_accuracy import read

from textclf_torch import TextClassifier, load, runs

_ANSWER = """
import importlib.util, json, sys
assert importlib.util.find_spec("torch") is None, "This Python has PyTorch."
from predict import Classifier
classifier = Classifier()
json.dump([classifier.predict(text, True) for text in json.load(sys.stdin)], sys.stdout)
"""


def compare(folder: Path, texts: list[str], python: Path) -> list[str]:
    """Return the rows, those with the same labels, the largest difference, and the size."""
    exported, model = runs.export(folder / "model", folder / "export"), load(folder / "model")
    given = json.dumps(texts).encode()
    command = [str(python.absolute()), "-c", _ANSWER]
    answers = json.loads(subprocess.check_output(command, input=given, cwd=exported.folder))
    pairs = zip(answers, model.predict(texts), strict=True)
    same = sum(answer["predicted"] == label for answer, label in pairs)
    probabilities = np.array([list(answer["probabilities"].values()) for answer in answers])
    difference = np.abs(probabilities - model.predict_proba(texts)).max()
    return [f"{len(texts):,}", f"{same:,}", f"{difference:.1e}", f"{exported.megabytes:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in "data", "work", "python":
        parser.add_argument(name, type=Path)
    parser.add_argument("sets", nargs="*", default=["banking77", "goemotions", "hotel_reviews_zh"])
    arguments = parser.parse_args()
    print("| data | model | test rows | same labels | largest difference | export, MB |")
    print("| --- " * 6 + "|")
    for name in arguments.sets:
        train, test = read(arguments.data, name)
        for model in "logistic", "auto":
            folder = arguments.work / f"{name}_{model}"
            if not (folder / "model").exists():
                TextClassifier(model=model).fit(train.texts, train.labels).save(folder / "model")
            cells = compare(folder, test.texts, arguments.python)
            print(f"| {' | '.join([name, model, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
