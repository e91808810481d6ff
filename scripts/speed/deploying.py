"""Banking77's models as exports and behind the server, without an encoder and with `small`."""

import asyncio
import csv
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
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
from textclf_torch import TextClassifier, runs
from textclf_torch.serving.export.predict import Classifier

_CLIENTS, _ROUNDS, _LONG_RUN = 8, 5, 100_000
# With an encoder, only every tenth row is used, to train and to time.
_STEP = 10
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
    yield from encoder_export(bench)


def encoder_export(bench: Bench) -> Rows:
    texts = bench.banking77.test.texts[::_STEP]
    with _encoder_model(bench) as model:
        exports = [runs.export(model, model.with_name(x), precision=x) for x in ("int8", "float32")]
        sides = [Classifier(export.folder) for export in exports]
    notes = f"{exports[0].megabytes:.0f} MB against {exports[1].megabytes:.0f} MB"
    ways: dict[str, Callable[[Classifier], Any]] = {
        "one at a time": lambda classifier: list(map(classifier.predict, texts)),
        "in a batch": lambda classifier: classifier.predict_batch(texts),
    }
    for way, label in ways.items():
        int8, exact = _seconds_per_text([partial(label, side) for side in sides], len(texts))
        yield Row(f"an int8 export of `small`, a text, {way}", int8, "float32", exact, notes)


def server(bench: Bench) -> Rows:
    texts = bench.banking77.test.texts
    with (
        _models(bench) as (run, pickled),
        _serving("-m", "textclf_torch.serve", f"model={run}", "port=0") as ours,
        _serving(PEER.with_name("sklearn_server.py"), pickled) as peer,
    ):
        expected = _predicted(run, bench.folder / "banking77" / "test.csv")
        yield _requests("the server", ours, "FastAPI and scikit-learn", peer, texts)
        before = ours.megabytes()
        answers = ours.ask(list(islice(cycle(texts), _LONG_RUN)))
        memory = f"{before:.1f} MB before, {ours.megabytes():.1f} MB after"
    found = [(answer["predicted"], answer["confidence"]) for answer in answers]
    equal = sum(answer == row for answer, row in zip(found, cycle(expected)))
    notes = f"{equal:,} answers equal `predict`'s in label and confidence"
    yield line(f"the server's memory over {_LONG_RUN:,} requests", memory, "", "", notes)
    yield from encoder_server(bench)


def encoder_server(bench: Bench) -> Rows:
    texts = bench.banking77.test.texts[::_STEP]
    with _encoder_model(bench) as model:
        command = "-m", "textclf_torch.serve", f"model={model}", "port=0"
        # A batch has at most `max_texts` texts, so the second server gathers none.
        with _serving(*command) as ours, _serving(*command, "max_texts=1") as singly:
            yield _requests("the server with `small`", ours, "with no batches", singly, texts)


def _requests(name: str, ours: Server, peer_name: str, peer: Server, texts: list[str]) -> Row:
    sides = [partial(side.ask, texts) for side in (ours, peer)]
    our_time, peer_time = _seconds_per_text(sides, len(texts))
    notes = f"{1 / our_time:,.0f} requests a second against {1 / peer_time:,.0f}"
    work = f"{name}, a request of one text, {_CLIENTS} clients"
    return Row(work, our_time, peer_name, peer_time, notes)


def _seconds_per_text(sides: Sequence[Callable[[], Any]], n_texts: int) -> list[float]:
    """Return each side's median over rounds in which the sides take turns."""
    rounds = [[once(side).seconds for side in sides] for _ in range(_ROUNDS)]
    return [median(times) / n_texts for times in zip(*rounds, strict=True)]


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
def _encoder_model(bench: Bench) -> Iterator[Path]:
    train = bench.banking77.train
    classifier = TextClassifier(model="auto", encoder="small")
    classifier.fit(train.texts[::_STEP], train.labels[::_STEP])
    with TemporaryDirectory() as folder:
        classifier.save(model := Path(folder, "model"))
        yield model


@contextmanager
def _serving(*arguments: str | Path) -> Iterator[Server]:
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            yield Server(child.pid, int(child.stdout.readline().rpartition(b":")[2]))
        finally:
            child.terminate()
