"""Label or filter a corpus with fastText, in a process for each core.

    python fasttext_corpus.py label MODEL FILE.parquet OUTPUT_FOLDER PROCESSES
    python fasttext_corpus.py filter MODEL SHARDS_FOLDER OUTPUT_FOLDER PROCESSES LABEL CONFIDENCE

The texts go to fastText as they are, in batches. It spends no time on lowering or tokenizing them.
"""

import io
import multiprocessing
import sys
from functools import partial
from pathlib import Path
from typing import Any

import fasttext
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

_BATCH_ROWS, _BATCH_BYTES = 4096, 1 << 22


def predict(texts: list[str]) -> tuple[list[str], list[float]]:
    labels, probabilities = MODEL.predict([text.replace("\n", " ") for text in texts])
    names = [ranked[0].removeprefix("__label__") for ranked in labels]
    return names, [float(ranked[0]) for ranked in probabilities]


def label(source: Path, output: Path, groups: range) -> None:
    schema = pa.schema({"predicted": pa.string(), "confidence": pa.float64()})
    batches = pq.ParquetFile(source).iter_batches(_BATCH_ROWS, groups, ["text"], use_threads=False)
    with pq.ParquetWriter(output / f"{groups.start}.parquet", schema) as writer:
        for batch in batches:
            writer.write_batch(pa.record_batch(list(predict(batch["text"].to_pylist())), schema))


def keep(output: Path, wanted: str, least: float, shard: Path) -> None:
    with (
        io.BufferedReader(pa.input_stream(shard), _BATCH_BYTES) as stream,
        pa.output_stream(output / shard.name) as out,
    ):
        while lines := stream.readlines(_BATCH_BYTES):
            answers = predict([msgspec.json.decode(line)["text"] for line in lines])
            rows = zip(lines, *answers, strict=True)
            out.write(b"".join(line for line, name, p in rows if name == wanted and p >= least))


if __name__ == "__main__":
    # The workers are forked, so they share one copy of the model.
    MODEL: Any = fasttext.load_model(sys.argv[2])
    source, output, n_processes = Path(sys.argv[3]), Path(sys.argv[4]), int(sys.argv[5])
    output.mkdir()
    with multiprocessing.get_context("fork").Pool(n_processes) as pool:
        if sys.argv[1] == "label":
            n_groups = pq.ParquetFile(source).num_row_groups
            shares = [range(first, n_groups, n_processes) for first in range(n_processes)]
            pool.map(partial(label, source, output), filter(None, shares))
        else:
            work = partial(keep, output, sys.argv[6], float(sys.argv[7]))
            pool.map(work, sorted(source.iterdir()), chunksize=1)
