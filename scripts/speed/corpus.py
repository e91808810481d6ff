"""`predict` on a corpus of repeated IMDB reviews, as whole commands, against fastText's."""

import json
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from fasttext import train_supervised

from speed.bench import Bench, Row, Rows, amount, line
from speed.commands import Cost, in_turns, process
from speed.pipelines import _FASTTEXT
from textclf_torch import runs
from textclf_torch._kernels.threads import thread_count

MEGABYTES = 500.0
_PEER = Path(__file__).with_name("fasttext_corpus.py")
_ROUNDS, _GROWTH, _SHARDS_PER_CORE = 3, 10, 4
_LABEL, _CONFIDENCE = "pos", "0.8"
_FILTER = f"keep={_LABEL}", f"min_confidence={_CONFIDENCE}"


def corpus(bench: Bench, megabytes: float = MEGABYTES) -> Rows:
    with TemporaryDirectory() as name:
        folder = Path(name)
        _train(bench, folder)
        size = _write_corpus(bench, folder, megabytes)
        parquet, shards, out = folder / "corpus.parquet", folder / "shards", folder / "out"

        def arguments(source: Path, output: str, *more: str, device: str = "cpu") -> list[str]:
            files = f"model={folder}/run", f"input={source}", f"output={out}/{output}"
            return ["-m", "textclf_torch.predict", *files, f"trainer.device={device}", *more]

        def afresh(*command: str | Path) -> Cost:
            shutil.rmtree(out, ignore_errors=True)
            return process(*command)

        def peer(mode: str, source: Path, *more: str) -> Cost:
            return afresh(_PEER, mode, folder / "ft.bin", source, out, str(thread_count()), *more)

        def rate(cost: Cost) -> str:
            return f"{size / cost.seconds:,.0f} MB/s"

        label = partial(afresh, *arguments(parquet, "labels.parquet"))
        ours, theirs = in_turns(label, partial(peer, "label", parquet), rounds=_ROUNDS)
        work = f"`predict`, {size:,.0f} MB of text in Parquet"
        yield Row(work, ours.seconds, "fastText", theirs.seconds, rate(ours))

        filtering = arguments(shards, "", *_FILTER)
        sides = partial(afresh, *filtering), partial(peer, "filter", shards, _LABEL, _CONFIDENCE)
        filtered, theirs = in_turns(*sides, rounds=_ROUNDS)
        work = "the same as `.jsonl.zst` shards, filtered"
        yield Row(work, filtered.seconds, "fastText", theirs.seconds, rate(filtered))

        for copy in range(_GROWTH):
            (folder / f"copy{copy}.parquet").hardlink_to(parquet)
        grown = afresh(*arguments(folder / "copy*.parquet", "labels.parquet")).megabytes
        costs = amount(grown, "MB"), f"ours on one: {amount(ours.megabytes, 'MB')}"
        ratio = f"{grown / ours.megabytes:.2f}x"
        yield line(f"peak memory on {_GROWTH} copies of the Parquet file", *costs, ratio, "")

        afresh(*filtering)
        yield _killed_and_resumed(filtering, out)

        if torch.cuda.is_available():
            device = "cuda" if bench.device == "cpu" else bench.device
            on_gpu = partial(afresh, *arguments(parquet, "labels.parquet", device=device))
            (gpu,) = in_turns(on_gpu, rounds=_ROUNDS)
            yield Row(
                "the Parquet file on the GPU", gpu.seconds, "our CPU", ours.seconds, rate(gpu)
            )


def _train(bench: Bench, folder: Path) -> None:
    """Fit both sides on words and bigrams."""
    source, train = bench.folder / "imdb" / "train.parquet", bench.imdb.train
    runs.train(source, folder / "run", test_size=0, tensorboard=False, device="cpu")
    pairs = zip(train.labels, train.texts, strict=True)
    lines = [f"__label__{label} {' '.join(text.split())}\n" for label, text in pairs]
    random.Random(0).shuffle(lines)
    (folder / "train.txt").write_text("".join(lines), "utf-8")
    peer = train_supervised(str(folder / "train.txt"), thread=thread_count(), **_FASTTEXT)
    peer.save_model(str(folder / "ft.bin"))


def _write_corpus(bench: Bench, folder: Path, megabytes: float) -> float:
    """Write the test reviews over and over, as Parquet and as shards. Return the text's size."""
    reviews = list(bench.imdb.test.texts)
    random.Random(0).shuffle(reviews)
    n_shards, mean = _SHARDS_PER_CORE * thread_count(), sum(map(len, reviews)) / len(reviews)
    n_rows, size = max(round(megabytes * 1e6 / mean / n_shards), 1), 0
    (folder / "shards").mkdir()
    schema = pa.schema({"id": pa.int64(), "text": pa.string()})
    # A dictionary would store each repeated review only once.
    with pq.ParquetWriter(folder / "corpus.parquet", schema, use_dictionary=False) as writer:
        for shard in range(n_shards):
            ids = range(shard * n_rows, (shard + 1) * n_rows)
            rows = [{"id": row, "text": reviews[row % len(reviews)]} for row in ids]
            writer.write_table(table := pa.Table.from_pylist(rows, schema))
            size += table["text"].nbytes
            with pa.output_stream(folder / "shards" / f"{shard:03}.jsonl.zst") as stream:
                stream.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    return size / 1e6


def _killed_and_resumed(command: list[str], out: Path) -> str:
    """`out` holds the files of an unbroken run of the command."""

    def contents() -> dict[Path, bytes]:
        return {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}

    def n_done() -> int:
        return len(list(out.glob("*.zst")))

    unbroken, n_shards = contents(), n_done()
    shutil.rmtree(out)
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as job:
        # This waits for the draft of the next shard too, so that the kill leaves half a file.
        while job.poll() is None and (2 * n_done() < n_shards or not any(out.rglob("draft-*"))):
            time.sleep(0.002)
        job.kill()
    notes = f"killed with {n_done()} of {n_shards} shards done"
    seconds = process(*command).seconds
    assert contents() == unbroken, "The resumed run's files differ from the unbroken run's."
    return line("killed halfway, and run again", amount(seconds), "", "the same files", notes)
