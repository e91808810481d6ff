"""Label texts with the model in this folder. Needs only `pip install onnxruntime tokenizers`.

    echo "Where is my parcel?" | python predict.py [--probabilities]

It reads one UTF-8 text per line, and writes one JSON object per line. From Python:

    from predict import Classifier
    Classifier().predict("Where is my parcel?")
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

# ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

SURROGATE = re.compile("[\ud800-\udfff]")


def load_tokenizer(file: Path) -> Any:
    tokenizer: Any = Tokenizer.from_file(str(file))
    # From tokenizers 1.0 on, a tokenizer must be compiled before it can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Classifier:
    """The exported model in `folder`, which by default is the folder of this file."""

    def __init__(self, folder: "str | Path" = Path(__file__).parent) -> None:
        folder = Path(folder)
        description = json.loads((folder / "export.json").read_bytes())
        self.labels = description["labels"]
        self.tokenizers = {
            name: load_tokenizer(folder / file) for name, file in description["inputs"].items()
        }
        options = onnxruntime.SessionOptions()
        # One text is too little work for threads, and optimising the graph only delays the start.
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"]
        )
        self.outputs = [output.name for output in self.session.get_outputs()]

    def run(self, text: str) -> dict[str, Any]:
        """Return the graph's outputs for one text."""
        text = SURROGATE.sub("\ufffd", text)
        inputs = {
            name: np.array(tokenizer.encode(text).ids, np.int64)
            for name, tokenizer in self.tokenizers.items()
        }
        return dict(zip(self.outputs, self.session.run(None, inputs), strict=True))

    def predict(self, text: str, probabilities: bool = False) -> dict[str, Any]:
        """Return "predicted", "confidence", "no_known_feature" and, if asked, "probabilities".

        "predicted" is a label, a list of labels, or None if the model abstains.
        """
        outputs = self.run(text)
        ids = outputs["predicted"].tolist()
        names = [self.labels[n] for n in ids] if isinstance(ids, list) else self.labels[ids]
        answer = {
            "predicted": names if outputs["answered"] else None,
            "confidence": round(float(outputs["confidence"]), 6),
            "no_known_feature": bool(outputs["no_known_feature"]),
        }
        if probabilities:
            values = outputs["probabilities"].round(9).tolist()
            answer["probabilities"] = dict(zip(self.labels, values, strict=True))
        return answer


def main(arguments: list[str]) -> None:
    if arguments not in ([], ["--probabilities"]):
        sys.exit(__doc__)
    classifier = Classifier()
    with (
        open(0, encoding="utf-8-sig", errors="replace", newline="\n") as lines,
        open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace") as answers,
    ):
        for line in lines:
            answer = classifier.predict(line, probabilities=bool(arguments))
            print(json.dumps(answer, ensure_ascii=False), file=answers)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        sys.exit(141)
