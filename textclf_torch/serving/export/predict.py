"""Label texts with the model in this folder. Needs only `pip install onnxruntime tokenizers`.

    echo "Where is my parcel?" | python predict.py [--probabilities]
    echo '{"text": "Fits well", "rating": 4}' | python predict.py --jsonl

The script reads one UTF-8 text per line, and writes one JSON object per line. With --jsonl, each
input line is a JSON object too. That is always so if the model needs numeric or categorical columns
besides the text. From Python:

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
# A number with a decimal comma, such as 1.234,5.
COMMA_NUMBER = re.compile(r"[+-]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?")
NUMBER_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), float("nan")),
    "false": 0.0,
    "true": 1.0,
}
BATCH_ROWS = 512
READ_BYTES = 1 << 20

# One row's arrays, by the name of the graph's input.
Row = dict[str, np.ndarray]


def load_tokenizer(file: Path) -> Any:
    tokenizer: Any = Tokenizer.from_file(str(file))
    # From tokenizers 1.0 on, a tokenizer must be compiled before it can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load_graph(file: Path, options: Any = None) -> Any:
    return onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])


def compose(text: str) -> str:
    """Return the text in Unicode's composed form, NFC.

    Python takes quadratic time on a long run of combining marks, so a long text goes through the
    tokenizers library instead.
    """
    if len(text) > 500 and not unicodedata.is_normalized("NFC", text):
        return str(NFC().normalize_str(SURROGATE.sub("\ufffd", text)))
    return unicodedata.normalize("NFC", text)


def token_ids(tokenizer: Any, text: str) -> np.ndarray:
    """Return a text's token ids. Lone surrogates, which the tokenizer refuses, become U+FFFD."""
    return np.array(tokenizer.encode(SURROGATE.sub("\ufffd", text)).ids, np.int64)


def cell_text(cell: Any, column: str) -> str:
    """Return a cell as the text that a CSV file would hold: 1.0 is "1", and None or NaN is ""."""
    if cell is None:
        return ""
    if not isinstance(cell, str | int | float | Decimal | np.number | np.bool_):
        raise ValueError(
            f'The column "{column}" has a value of type {type(cell).__name__}. Give a string, a '
            "number or null."
        )
    if isinstance(cell, float | Decimal) and abs(float(cell)) < 1e16 and cell == int(cell):
        return str(int(cell))
    is_nan = cell != cell
    return "" if is_nan else str(cell)


def cell_number(cell: Any, column: str, decimal: str | None = None) -> float:
    """Return a numeric cell's value, or NaN if it is empty. Raise ValueError for anything else.

    `decimal` is the decimal mark, "." or ",", that this column had in the training file.
    """
    text = cell_text(cell, column).strip().lower()
    if decimal == "," and isinstance(cell, str) and COMMA_NUMBER.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    if text in NUMBER_WORDS:
        return NUMBER_WORDS[text]
    if len(text) <= 400 and NUMBER.fullmatch(text) and abs(float(text)) <= 1e100:
        return float(text)
    raise ValueError(
        f'The numeric column "{column}" has {cell!r:.60}, which is not a plain number such as '
        "1234.5. Write it with no currency, percent sign or comma, or leave the cell empty."
    )


class Classifier:
    """Runs the exported model in `folder`, which by default is the folder that holds this file."""

    def __init__(self, folder: "str | Path" = Path(__file__).parent) -> None:
        folder = Path(folder)
        description = json.loads((folder / "export.json").read_bytes())
        self.labels = description["labels"]
        self.values = description["values"]
        self.parents = description["parents"]
        self.text_columns = description["text"]
        self.text_pair = description["text_pair"]
        self.numeric = description["numeric"]
        self.categorical = description["categorical"]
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
        """Label one text, and return a dictionary with the answer.

        "predicted" is a label, a list of labels, or None if the model abstains. "confidence" is the
        probability of that answer, and "no_known_feature" is true if the model recognised nothing
        in the row. With `probabilities`, the dictionary has every label's probability too.

        `columns` has a value for each numeric or categorical column that the model reads. A missing
        column or a bad value raises ValueError.
        """
        return self.answer(self.run(text, columns), probabilities)

    def predict_batch(
        self,
        texts: Sequence[str],
        probabilities: bool = False,
        columns: Mapping[str, Sequence[Any]] | None = None,
    ) -> list[dict[str, Any]]:
        """Label a list of texts, and return a dictionary for each, as `predict` does.

        `columns` maps each numeric or categorical column to a list with one value for each text.
        """
        if isinstance(texts, str):
            raise ValueError(
                "predict_batch takes a list of texts, but got a single string. For one text, call "
                "predict."
            )
        table = {} if columns is None else columns
        cells = {name: list(table[name]) for name in self.other_columns if name in table}
        for name, column in cells.items():
            if len(column) != len(texts):
                raise ValueError(
                    f'The column "{name}" needs one cell for each text, but it has {len(column)} '
                    f"cells for {len(texts)} texts."
                )
        rows = list(enumerate(texts))
        answers = []
        for start in range(0, len(rows), BATCH_ROWS):
            batch = [
                self.encode(text, {name: column[row] for name, column in cells.items()})
                for row, text in rows[start : start + BATCH_ROWS]
            ]
            answers += [self.answer(outputs, probabilities) for outputs in self.run_batch(batch)]
        return answers

    @property
    def other_columns(self) -> list[str]:
        """The names of the columns that the model reads besides the text."""
        return [*filter(None, [self.text_pair]), *self.numeric, *self.categorical]

    def run(self, text: str, columns: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the raw outputs of model.onnx for one text, by output name."""
        return self.run_batch([self.encode(text, {} if columns is None else columns)])[0]

    def encode(self, text: str, cells: Mapping[str, Any]) -> Row:
        """Turn a text and its other columns' cells into the arrays that the graphs take.

        If the model has an encoder, the result has the encoder's token `ids`, which `run_batch`
        turns into the `vector` input of model.onnx.
        """
        for name in self.other_columns:
            if name not in cells:
                raise ValueError(
                    f'The model needs the column "{name}". Add it, with null if it has no value.'
                )
        second = cell_text(cells[self.text_pair], self.text_pair) if self.text_pair else ""
        row = {
            name: token_ids(tokenizer, second if name.startswith("second_") else text)
            for name, tokenizer in self.tokenizers.items()
        }
        if self.numeric:
            numbers = (
                cell_number(cells[name], name, self.decimals.get(name)) for name in self.numeric
            )
            row["numbers"] = np.array(list(numbers))
        if self.categorical:
            cell_ids = [
                token_ids(self.category_tokenizer, cell_text(cells[name], name))
                for name in self.categorical
            ]
            row["category_ids"] = np.array(
                [ids[0] if len(ids) else -1 for ids in cell_ids], np.int64
            )
        if self.encoder:
            row["ids"] = self.encoder_ids(text)
            if self.text_pair:
                row["second_ids"] = self.encoder_ids(second)
        return row

    def encoder_ids(self, text: str) -> np.ndarray:
        text = self.encoder["prefix"] + text[: self.encoder["max_characters"]]
        # As in training, a lone surrogate becomes a question mark, since UTF-8 cannot hold it.
        text = SURROGATE.sub("?", text.lower() if self.encoder["lowercase"] else text)
        return token_ids(self.encoder_tokenizer, text)

    def run_batch(self, rows: list[Row]) -> list[dict[str, Any]]:
        """Run model.onnx on each row from `encode`, and return each row's outputs by name.

        If the model has an encoder, encoder.onnx first computes all the rows' vectors in one call.
        """
        if self.encoder and rows:
            rows = [dict(row) for row in rows]
            ids = [row.pop("ids") for row in rows]
            if self.text_pair:
                ids += [row.pop("second_ids") for row in rows]
            batch = {"ids": np.concatenate(ids), "lengths": np.array([*map(len, ids)], np.int64)}
            vectors = self.encoder_session.run(None, batch)[0]
            if self.text_pair:
                first, second = np.split(vectors, 2)
                vectors = np.hstack([np.abs(first - second), first * second, first - second])
            for row, vector in zip(rows, vectors, strict=True):
                row["vector"] = vector
        return [dict(zip(self.outputs, self.session.run(None, row), strict=True)) for row in rows]

    def answer(self, outputs: dict[str, Any], probabilities: bool = False) -> dict[str, Any]:
        """Turn one row's outputs from model.onnx into the dictionary that `predict` returns."""
        ids = outputs["predicted"].tolist()
        names = [self.labels[n] for n in ids] if isinstance(ids, list) else self.labels[ids]
        answer = {
            "predicted": names if outputs["answered"] else None,
            "confidence": round(float(outputs["confidence"]), 6),
            "no_known_feature": bool(outputs["no_known_feature"]),
        }
        if self.values:  # The labels are ordered.
            answer["expected"] = float((outputs["probabilities"] * self.values).sum().round(6))
        # If the labels have levels and the whole path is unsure, give the deepest sure parent.
        for level in [] if outputs["answered"] else self.parents:
            sums = np.bincount(level["nodes"], outputs["probabilities"])
            if sums.max() >= level["min_confidence"]:
                answer["predicted"] = level["names"][sums.argmax()]
                answer["confidence"] = round(float(sums.max()), 6)
        if probabilities:
            values = outputs["probabilities"].round(9).tolist()
            answer["probabilities"] = dict(zip(self.labels, values, strict=True))
        return answer


def waiting_lines() -> Iterator[list[str]]:
    """Yield standard input in batches of the complete lines that have arrived so far.

    It never waits for a batch to fill, so a program can send one line and read its answer.
    """
    decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
    unfinished = ""
    with open(0, "rb", buffering=0) as source:
        while data := source.read(READ_BYTES):
            *lines, unfinished = (unfinished + decoder.decode(data)).split("\n")
            for start in range(0, len(lines), BATCH_ROWS):
                yield lines[start : start + BATCH_ROWS]
    if last := unfinished + decoder.decode(b"", final=True):
        yield [last]


def parse(line: str, text_columns: list[str] | None) -> tuple[str, dict[str, Any]]:
    """Split a line of input into its text and its other columns' cells.

    If `text_columns` is None, the whole line is the text. Otherwise the line is a JSON object, with
    its text under either those keys or "text". Several text columns are joined by line breaks.
    """
    text = line.removesuffix("\r")
    cells = {}
    if text_columns:
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError):
            cells = {}
        if not cells or not isinstance(cells, dict):
            raise ValueError('Expected a JSON object such as {"text": "Fits well", "rating": 4}.')
        names = text_columns if cells.keys() >= set(text_columns) else ["text"]
        if names[0] not in cells:
            keys = json.dumps(text_columns)[1:-1]
            raise ValueError(f"The JSON object has no text to label. Put the text under {keys}.")
        text = "\n".join(filter(None, (cell_text(cells[name], name) for name in names)))
    return compose(re.sub("\r\n?", "\n", text)), cells


def main(arguments: list[str]) -> None:
    """Answer each line of standard input, and exit with an error at the first bad line."""
    if not set(arguments) <= {"--probabilities", "--jsonl"}:
        sys.exit(__doc__)
    classifier = Classifier()
    n_done = 0
    is_json = "--jsonl" in arguments or bool(classifier.other_columns)
    text_columns = classifier.text_columns if is_json else None
    with open(1, "w", encoding="utf-8", errors="backslashreplace") as answers:
        for lines in waiting_lines():
            rows = []
            problem = None
            try:
                for line in lines:
                    if line.strip() or not is_json:
                        rows.append(classifier.encode(*parse(line, text_columns)))
                    n_done += 1
            except ValueError as error:
                problem = f"Error in line {n_done + 1}: {error}"
            # The lines before a bad one are still answered.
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
