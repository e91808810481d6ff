"""The figures of docs/methods/performance.md, from the real commands. Run it on an idle machine.

    python scripts/benchmark_scale.py [PART ...] [--scale 0.01]

growth   memory and time of a streaming run on 500,000 and 5,000,000 generated documents
imdb     a stream's accuracy beside that of a run in memory with the same features
ranks    one rank of one thread, two such ranks, and the two as nodes, on 5,000,000 documents
threads  one process with one thread and with two, on 1,000,000 documents
labels   memory of a stream with many labels and few rows: Banking77
scoring  memory of evaluate and predict on 200,000 and 2,000,000 documents

At full size it needs 5 GB of disk in --scratch. The status is 1 if a target is missed.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zipf_corpus import write_corpus

ROOT = Path(__file__).resolve().parents[1]
GROWTH_DOCUMENTS, SCORING_DOCUMENTS = (500_000, 5_000_000), (200_000, 2_000_000)
RANKS_DOCUMENTS, THREADS_DOCUMENTS, TEST_DOCUMENTS = 5_000_000, 1_000_000, 20_000
TRAIN = ["-m", "textclf_torch.train", "trainer.device=cpu", "penalty.C=10"]
STREAM, SMALL = "data.streaming=true", "features.n_buckets=1024"


class Run(NamedTuple):
    """`peak` is the resident memory of the largest process, in GB."""

    seconds: float
    peak: float
    folder: Path

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "metrics.json").read_text(encoding="utf-8")))

    @property
    def fit_seconds(self) -> float:
        """Reading, counting and solving: all but starting up, testing and writing."""
        return float(sum(self.metrics["seconds"][part] for part in ("read", "features", "fit")))

    @property
    def accuracy(self) -> float:
        return float(self.metrics["test"]["accuracy"])


class Target(NamedTuple):
    name: str
    value: float
    low: float = 0.0
    high: float = float("inf")


def execute(work: Path, *commands: list[str], threads: int | None = None) -> Run:
    """Run Python on each list of arguments at once, with a new run folder."""
    folder = Path(tempfile.mkdtemp(dir=work))
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    started, peak, failed = time.perf_counter(), 0, False
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, *command, f"hydra.run.dir={folder}"],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
            )
            for command in commands
        ]
        for process in processes:
            _, process.returncode, usage = os.wait4(process.pid, 0)
            peak, failed = max(peak, usage.ru_maxrss), failed or process.returncode != 0
        if failed:
            log.seek(0)
            sys.exit(f"A command failed:\n{log.read()}")
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Run(time.perf_counter() - started, gigabytes, folder)


def measure(name: str, work: Path, *commands: list[str], threads: int | None = None) -> Run:
    """Train, and print a line about the run."""
    run = execute(work, *commands, threads=threads)
    fit = run.metrics["fit"]
    print(
        f"{name}: {run.seconds:.1f} s in all, {run.fit_seconds:.1f} s to fit, "
        f"peak {run.peak:.2f} GB, accuracy {run.accuracy:.4f}; {fit['solver']}, "
        f"{fit['steps']} steps, objective {fit['objective']:.7f}, {fit['stop_reason']}",
        flush=True,
    )
    return run


def shards(work: Path, n_documents: int, seed: int) -> str:
    """Write a corpus, and return its glob."""
    folder = Path(tempfile.mkdtemp(dir=work)) / "shards"
    n_words = write_corpus(folder, n_documents, seed)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Generated {n_documents:,} documents: {size / 1e6:,.0f} MB, {n_words:,} distinct words")
    return f"{folder}/*.csv"


def generated(work: Path, n_documents: int) -> list[str]:
    """Return the arguments that train on a stream of this size."""
    train, test = shards(work, n_documents, seed=0), shards(work, TEST_DOCUMENTS, seed=1)
    return [*TRAIN, STREAM, f"data.train={train}", f"data.test={test}"]


def torchrun(per_node: int, n_nodes: int, arguments: list[str]) -> list[list[str]]:
    """Return a command for each node. The nodes meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    launch = ["-m", "torch.distributed.run", f"--nproc_per_node={per_node}", f"--nnodes={n_nodes}"]
    return [[*launch, *place, f"--node_rank={node}", *arguments] for node in range(n_nodes)]


def growth(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    sizes = [int(n * options.scale) for n in GROWTH_DOCUMENTS]
    small, large = (measure(f"{n:,} documents", work, generated(work, n)) for n in sizes)
    yield Target("highest peak, GB", max(small.peak, large.peak), high=2)
    yield Target("ratio of peaks", large.peak / small.peak, high=1.2)
    yield Target("ratio of times", large.seconds / small.seconds, high=11)


def imdb(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    files = [f"data.{p}={options.data.resolve()}/imdb/{p}.parquet" for p in ("train", "test")]
    arguments = [*TRAIN, "features=hashed", *files]
    whole = measure("IMDB in memory", work, arguments)
    streamed = measure("IMDB as a stream", work, [*arguments, STREAM])
    yield Target("difference in accuracy", abs(whole.accuracy - streamed.accuracy), high=0.01)


def ranks(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    arguments = generated(work, int(RANKS_DOCUMENTS * options.scale))
    arguments += [f"features.n_buckets={options.buckets}"] if options.buckets else []
    layouts = {"one rank": (1, 1), "two ranks": (2, 1), "two nodes": (1, 2)}
    one, two, nodes = (
        measure(name, work, *torchrun(*layout, arguments), threads=1)
        for name, layout in layouts.items()
    )
    yield Target("speed-up of two ranks", one.fit_seconds / two.fit_seconds, low=1.6)
    yield Target("speed-up of two nodes", one.fit_seconds / nodes.fit_seconds)


def threads(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    arguments = generated(work, int(THREADS_DOCUMENTS * options.scale))
    one, two = (measure(f"threads: {n}", work, arguments, threads=n) for n in (1, 2))
    yield Target("speed-up of two threads", one.fit_seconds / two.fit_seconds, low=1.5)


def labels(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    files = [f"data.{p}={options.data.resolve()}/banking77/{p}.csv" for p in ("train", "test")]
    run = measure("Banking77 as a stream", work, [*TRAIN, STREAM, *files, "data.label=category"])
    yield Target("peak, GB", run.peak, high=2)


def scoring(work: Path, options: argparse.Namespace) -> Iterator[Target]:
    model = f"model={execute(work, generated(work, 1000)).folder}"
    peaks: dict[str, list[float]] = {"evaluate": [], "predict": []}
    for n_documents in SCORING_DOCUMENTS:
        glob = shards(work, int(n_documents * options.scale), seed=2)
        for command, arguments in (
            ("evaluate", [STREAM, f"data.test={glob}"]),
            ("predict", [f"input={glob}", f"output={work}/predicted.csv"]),
        ):
            run = execute(work, ["-m", f"textclf_torch.{command}", model, *arguments])
            print(f"{command}: {run.seconds:.1f} s in all, peak {run.peak:.2f} GB", flush=True)
            peaks[command].append(run.peak)
    for command, (small, large) in peaks.items():
        yield Target(f"ratio of {command}'s peaks", large / small, high=1.2)


def main() -> int:
    parts = {part.__name__: part for part in (growth, imdb, ranks, threads, labels, scoring)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="all unless some are named")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the corpora's sizes")
    parser.add_argument("--buckets", type=int, help="features.n_buckets, in the part ranks")
    parser.add_argument("--scratch", type=Path, help="a folder on disk for the corpora and counts")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="the folder that holds imdb/ and banking77/",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose among {', '.join(parts)}")
    missed = False
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        work = Path(folder).resolve()
        measure("Warm-up, which compiles the kernels", work, [*generated(work, 1000), SMALL])
        for part in options.parts or parts:
            for name, value, low, high in parts[part](work, options):
                met = low <= value <= high
                print(f"  {name}: {value:.4g}{'' if met else f', outside [{low}, {high}]'}")
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
