"""Banking77's default model as an export and behind the server, beside a scikit-learn pickle."""

import asyncio
import csv
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from speed.bench import Bench, Row, Rows, line
from speed.commands import PEER, banking77, in_turns, process
from speed.timing import once
from textclf_torch import runs

_CLIENTS, _ROUNDS, _LONG_RUN = 8, 5, 100_000
_HEAD = "POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


class Server(NamedTuple):
    pid: int
    port: int

    def ask(self, texts: list[str]) -> list[dict[str, Any]]:
        """Send a request for each text, from several clients that keep their connections."""
        answers, jobs = [b""] * len(texts), enumerate(texts)

        # Bare sockets, since an HTTP library would take more time than the server does.
        async def client() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            for row, text in jobs:
                body = json.dumps({"texts": [text]})
                writer.write(f"{_HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                (size,) = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
                answers[row] = await reader.readexactly(int(size))
            writer.close()

        async def clients() -> None:
            await asyncio.gather(*(client() for _ in range(_CLIENTS)))

        asyncio.run(clients())
        return [json.loads(answer)["predictions"][0] for answer in answers]

    def megabytes(self) -> float:
        resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)])
        return int(resident) * 1024 / 1e6


def export(bench: Bench) -> Rows:
    with _models(bench) as (run, pickled):
        script = runs.export(run, run.with_name("export")).folder / "predict.py"
        ours, peer = in_turns(partial(process, script), partial(process, PEER, "predict", pickled))
    notes = f"{ours.megabytes:.0f} MB against {peer.megabytes:.0f} MB"
    work = "an export, from its start to its first answer"
    yield Row(work, ours.seconds, "a scikit-learn pickle", peer.seconds, notes)


def server(bench: Bench) -> Rows:
    texts = bench.banking77.test.texts
    with (
        _models(bench) as (run, pickled),
        _serving("-m", "textclf_torch.serve", f"model={run}", "port=0") as ours,
        _serving(PEER.with_name("sklearn_server.py"), pickled) as peer,
    ):
        expected, sides = _predicted(run, bench.folder / "banking77" / "test.csv"), (ours, peer)
        rounds = [[once(partial(one.ask, texts)).seconds for one in sides] for _ in range(_ROUNDS)]
        our_time, peer_time = (median(times) / len(texts) for times in zip(*rounds, strict=True))
        notes = f"{1 / our_time:,.0f} requests a second against {1 / peer_time:,.0f}"
        work = f"the server, a request of one text, {_CLIENTS} clients"
        yield Row(work, our_time, "FastAPI and scikit-learn", peer_time, notes)
        before = ours.megabytes()
        answers = ours.ask(list(islice(cycle(texts), _LONG_RUN)))
        memory = f"{before:.1f} MB before, {ours.megabytes():.1f} MB after"
    found = [(answer["predicted"], answer["confidence"]) for answer in answers]
    equal = sum(answer == row for answer, row in zip(found, cycle(expected)))
    notes = f"{equal:,} answers equal `predict`'s in label and confidence"
    yield line(f"the server's memory over {_LONG_RUN:,} requests", memory, "", "", notes)


def _predicted(run: Path, source: Path) -> list[tuple[str, float]]:
    runs.predict(run, source, output := run.with_name("labelled.csv"))
    with output.open(encoding="utf-8", newline="") as file:
        return [(row["predicted"], float(row["confidence"])) for row in csv.DictReader(file)]


@contextmanager
def _models(bench: Bench) -> Iterator[tuple[Path, Path]]:
    """Yield our run's folder and the peer's pickle."""
    files = [bench.folder / "banking77" / f"{part}.csv" for part in ("train", "test")]
    with TemporaryDirectory() as folder:
        run, pickled = Path(folder, "run"), Path(folder, "model.pickle")
        process("-m", "textclf_torch.train", *banking77(bench), f"hydra.run.dir={run}")
        process(PEER, "train", *files, pickled)
        yield run, pickled


@contextmanager
def _serving(*arguments: str | Path) -> Iterator[Server]:
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            yield Server(child.pid, int(child.stdout.readline().rpartition(b":")[2]))
        finally:
            child.terminate()
