"""http://, gs:// and file:// URLs, against a server that each test starts on loopback."""

import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import runs
from textclf_torch.data import ReadOptions, read_corpus, remote, web
from textclf_torch.errors import InputError

pytest.importorskip("aiohttp")
EXPECTED = read_corpus(SMALL_SAMPLE, ReadOptions(), training=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        body = server.files.get(self.path)
        if server.requests in server.failing or body is None:
            self.send_error(503 if server.requests in server.failing else 404)
            return
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and server.kind == "ranges":
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(body)}")
            body = body[int(asked[1]) : int(asked[2]) + 1]
        else:
            self.send_response(200)
        if server.kind != "no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(web, "_PAUSES", (0, 0))
    for name in "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY":
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.kind, server.requests, server.failing = {}, "ranges", 0, ()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # A client may close before it has read a whole file.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no length"])
@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow"])
def test_a_file_is_read_whole_despite_a_query_and_passing_errors(server, kind, suffix):
    table, stream = pa.table({"text": EXPECTED.texts, "label": EXPECTED.labels}), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, stream)
    elif suffix == "arrow":
        with pa.ipc.new_file(stream, table.schema) as writer:
            writer.write(table)
    path = f"/rows.{suffix}?token=a/b&raw=true"
    server.files[path] = stream.getvalue() or SMALL_SAMPLE.read_bytes()
    server.kind, server.failing = kind, (1, 3)
    assert read_corpus(server.url + path, ReadOptions(), training=True) == EXPECTED


def test_a_run_saves_its_url_and_can_be_repeated(run, server):
    server.files["/rows.csv?token=secret"] = SMALL_SAMPLE.read_bytes()
    url = f"{server.url}/rows.csv?token=secret"
    first = run("train", f"data.train={url}", "report.tensorboard=false", folder="first")
    assert url in first.read("config.yaml")
    assert "secret" not in first.read("model/README.md") + first.read("report.html")
    again = run("train", "--config-path", "first", folder="again")
    assert again.read("predictions.csv") == first.read("predictions.csv")
    assert runs.predict("first", url, "labels/").rows == len(EXPECTED)
    assert Path("labels/rows.csv").exists()


def test_a_missing_file_and_a_lasting_error_get_a_message(server):
    with pytest.raises(InputError, match=r"No file matches .*/none\.csv"):
        read_corpus(f"{server.url}/none.csv", ReadOptions(), training=True)
    server.failing = range(100)
    with pytest.raises(InputError, match="503"):
        read_corpus(f"{server.url}/none.csv", ReadOptions(), training=True)


@pytest.mark.slow
def test_googles_storage_is_given_up_after_seconds(server, monkeypatch):
    """The emulator's address turns credentials off, so no other host is looked for."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setattr(remote, "_GOOGLE_SECONDS", 1)
    server.failing = range(1000)
    with pytest.raises(InputError, match=r"Cannot reach gs://bucket/a\.csv.*credentials"):
        read_corpus("gs://bucket/a.csv", ReadOptions(), training=True)
    assert server.requests


def test_a_file_url_names_a_local_file(tmp_path):
    file = tmp_path / "my données.csv"
    file.write_bytes(SMALL_SAMPLE.read_bytes())
    assert read_corpus(file.as_uri(), ReadOptions(), training=True) == EXPECTED
