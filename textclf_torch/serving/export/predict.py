"""Label texts with the model in this folder. Needs only `pip install onnxruntime tokenizers`.

    echo "Where is my parcel?" | python predict.py [--probabilities]
    echo '{"text": "Fits well", "rating": 4}' | python predict.py --jsonl

It reads one UTF-8 text per line, and writes one JSON object per line. With --jsonl, and always for
a model that reads other columns, each line that it reads is a JSON object too. From Python:

    from predict import Classifier
    Classifier().predict("Where is my parcel?")
    Classifier().predict_batch(["Fits well", "Too small"], columns={"rating": [4, None]})
"""

import codecs
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

# ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from tokenizers import Tokenizer
from tokenizers.normalizers import NFC

SURROGATE = re.compile("[\ud800-\udfff]")
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")
COMMA_NUMBER = re.compile(r"[+-]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?")
NUMBER_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), float("nan")),
    "false": 0.0,
    "true": 1.0,
}
BATCH_ROWS, READ_BYTES = 512, 1 << 20

Row = dict[str, np.ndarray]


def load_tokenizer(file: Path) -> Any:
    tokenizer: Any = Tokenizer.from_file(str(file))
    # From tokenizers 1.0 on, a tokenizer must be compiled before it can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load_graph(file: Path, options: Any = None) -> Any:
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


def compose(text: str) -> str:
    """Return the text in NFC. Python's time grows with the square of a run of combining marks."""
    if len(text) > 500 and not unicodedata.is_normalized("NFC", text):
        return str(NFC().normalize_str(SURROGATE.sub("\ufffd", text)))
    return unicodedata.normalize("NFC", text)


def token_ids(tokenizer: Any, text: str) -> np.ndarray:
    return np.array(tokenizer.encode(SURROGATE.sub("\ufffd", text)).ids, np.int64)


def cell_text(cell: Any, column: str) -> str:
    """Return a cell as a CSV would hold it: the number 1.0 is "1", and a null is empty."""
    if cell is None:
        return ""
    if not isinstance(cell, str | int | float | Decimal | np.number | np.bool_):
        raise ValueError(
            f'The column "{column}" has a {type(cell).__name__}. Give a string, a number or null.'
        )
    if isinstance(cell, float | Decimal) and abs(float(cell)) < 1e16 and cell == int(cell):
        return str(int(cell))
    return str(cell) if cell == cell else ""


def cell_number(cell: Any, column: str, decimal: str | None = None) -> float:
    """Return a cell's value, or NaN if it is empty. `decimal` is the training file's mark."""
    text = cell_text(cell, column).strip().lower()
    if decimal == "," and isinstance(cell, str) and COMMA_NUMBER.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    if text in NUMBER_WORDS:
        return NUMBER_WORDS[text]
    if len(text) <= 400 and NUMBER.fullmatch(text) and abs(float(text)) <= 1e100:
        return float(text)
    raise ValueError(
        f'The column "{column}" has {cell!r:.60}, where a plain number such as 1234.5 belongs. '
        "Write it with no currency, percent sign or comma, or leave the cell empty."
    )


class Classifier:
    """The exported model in `folder`, which by default is the folder of this file."""

    def __init__(self, folder: "str | Path" = Path(__file__).parent) -> None:
        folder = Path(folder)
        description = json.loads((folder / "export.json").read_bytes())
        self.labels, self.text_columns = description["labels"], description["text"]
        self.numeric, self.categorical = description["numeric"], description["categorical"]
        self.decimals = description["decimals"]
        self.tokenizers = {
            name: load_tokenizer(folder / file) for name, file in description["inputs"].items()
        }
        options = onnxruntime.SessionOptions()
        # One text is too little work for threads, and optimising the graph only delays the start.
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = load_graph(folder / "model.onnx", options)
        self.outputs = [output.name for output in self.session.get_outputs()]
        if self.categorical:
            self.category_tokenizer = load_tokenizer(folder / "categories.json")
        self.encoder = description["encoder"]
        if self.encoder:
            self.encoder_tokenizer = load_tokenizer(folder / "encoder_tokenizer.json")
            self.encoder_session = load_graph(folder / "encoder.onnx")

    def predict(
        self, text: str, probabilities: bool = False, columns: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return "predicted", "confidence", "no_known_feature" and, if asked, "probabilities".

        "predicted" is a label, a list of labels, or None if the model abstains. `columns` has a
        cell for each other column that the model reads. A missing or bad one raises ValueError.
        """
        return self.answer(self.run(text, columns), probabilities)

    def predict_batch(
        self,
        texts: Sequence[str],
        probabilities: bool = False,
        columns: Mapping[str, Sequence[Any]] | None = None,
    ) -> list[dict[str, Any]]:
        """Return what `predict` gives for each text. `columns` has a list of cells for each."""
        if isinstance(texts, str):
            raise ValueError("Expected a list of texts, but got a single string. Use predict.")
        table = {} if columns is None else columns
        cells = {name: list(table[name]) for name in self.other_columns if name in table}
        for name, column in cells.items():
            if len(column) != len(texts):
                raise ValueError(f'The column "{name}" needs one cell for each text.')
        rows, answers = list(enumerate(texts)), []
        for start in range(0, len(rows), BATCH_ROWS):
            batch = [
                self.encode(text, {name: column[row] for name, column in cells.items()})
                for row, text in rows[start : start + BATCH_ROWS]
            ]
            answers += [self.answer(outputs, probabilities) for outputs in self.run_batch(batch)]
        return answers

    @property
    def other_columns(self) -> list[str]:
        return [*self.numeric, *self.categorical]

    def run(self, text: str, columns: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the graph's outputs for one text."""
        return self.run_batch([self.encode(text, {} if columns is None else columns)])[0]

    def encode(self, text: str, cells: Mapping[str, Any]) -> Row:
        """Return a row's inputs to model.onnx, with the encoder's `ids` in place of its vector."""
        row = {name: token_ids(tokenizer, text) for name, tokenizer in self.tokenizers.items()}
        for name in self.other_columns:
            if name not in cells:
                raise ValueError(f'The model needs the column "{name}". Its cell may be null.')
        if self.numeric:
            numbers = (
                cell_number(cells[name], name, self.decimals.get(name)) for name in self.numeric
            )
            row["numbers"] = np.array(list(numbers))
        if self.categorical:
            found = [
                token_ids(self.category_tokenizer, cell_text(cells[name], name))
                for name in self.categorical
            ]
            row["category_ids"] = np.array([ids[0] if len(ids) else -1 for ids in found], np.int64)
        if self.encoder:
            # The model gives its encoder a question mark for half a surrogate pair.
            text = self.encoder["prefix"] + text[: self.encoder["max_characters"]]
            text = SURROGATE.sub("?", text.lower() if self.encoder["lowercase"] else text)
            row["ids"] = token_ids(self.encoder_tokenizer, text)
        return row

    def run_batch(self, rows: list[Row]) -> list[dict[str, Any]]:
        """Return the graph's outputs for rows from `encode`. An encoder reads them together."""
        if self.encoder and rows:
            rows = [dict(row) for row in rows]
            ids = [row.pop("ids") for row in rows]
            batch = {"ids": np.concatenate(ids), "lengths": np.array([*map(len, ids)], np.int64)}
            for row, vector in zip(rows, self.encoder_session.run(None, batch)[0], strict=True):
                row["vector"] = vector
        return [dict(zip(self.outputs, self.session.run(None, row), strict=True)) for row in rows]

    def answer(self, outputs: dict[str, Any], probabilities: bool = False) -> dict[str, Any]:
        """Turn the graph's outputs into what `predict` returns."""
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


def waiting_lines() -> Iterator[list[str]]:
    """Yield the lines of standard input that have arrived, and never wait to fill a batch."""
    decoder, unfinished = codecs.getincrementaldecoder("utf-8-sig")("replace"), ""
    with open(0, "rb", buffering=0) as source:
        while data := source.read(READ_BYTES):
            *lines, unfinished = (unfinished + decoder.decode(data)).split("\n")
            for start in range(0, len(lines), BATCH_ROWS):
                yield lines[start : start + BATCH_ROWS]
    if last := unfinished + decoder.decode(b"", final=True):
        yield [last]


def parse(line: str, text_columns: list[str] | None) -> tuple[str, dict[str, Any]]:
    """Return a line's text and cells, as the predict command reads them from a file.

    With `text_columns` the line is a JSON object, which has either those columns or "text".
    """
    text, cells = line.removesuffix("\r"), {}
    if text_columns:
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError):
            cells = {}
        if not cells or not isinstance(cells, dict):
            raise ValueError('Expected a JSON object such as {"text": "Fits well", "rating": 4}.')
        names = text_columns if cells.keys() >= set(text_columns) else ["text"]
        if names[0] not in cells:
            raise ValueError(f"The object needs its text, under {json.dumps(text_columns)[1:-1]}.")
        text = "\n".join(filter(None, (cell_text(cells[name], name) for name in names)))
    return compose(re.sub("\r\n?", "\n", text)), cells


def main(arguments: list[str]) -> None:
    if not set(arguments) <= {"--probabilities", "--jsonl"}:
        sys.exit(__doc__)
    classifier, n_done = Classifier(), 0
    is_json = "--jsonl" in arguments or classifier.other_columns
    text_columns = classifier.text_columns if is_json else None
    with open(1, "w", encoding="utf-8", errors="backslashreplace") as answers:
        for lines in waiting_lines():
            rows, problem = [], None
            try:
                for line in lines:
                    if line.strip() or not is_json:
                        rows.append(classifier.encode(*parse(line, text_columns)))
                    n_done += 1
            except ValueError as error:
                problem = f"Error in line {n_done + 1}: {error}"
            for outputs in classifier.run_batch(rows):
                answer = classifier.answer(outputs, "--probabilities" in arguments)
                print(json.dumps(answer, ensure_ascii=False), file=answers)
            answers.flush()
            if problem:
                sys.exit(problem)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        sys.exit(141)
