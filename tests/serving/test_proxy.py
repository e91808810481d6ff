"""The server behind a proxy, and with clients that stall."""

import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from textclf_torch.errors import InputError
from textclf_torch.serving.server import process
from textclf_torch.settings.saved_model import ServerSettings

pytestmark = pytest.mark.slow

NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:%d; location /team/classify/ { proxy_pass %s/; } }
}"""


@pytest.fixture
def proxied(serving, model, tmp_path):
    if not shutil.which("nginx"):
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(model) as direct:
        (tmp_path / "nginx.conf").write_text(NGINX % (port, str(direct.base_url).rstrip("/")))
        url = f"http://127.0.0.1:{port}/team/classify/"
        with (
            subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf"]) as nginx,
            httpx.Client(base_url=url, trust_env=False) as client,
        ):
            try:
                while nginx.poll() is None:
                    with suppress(httpx.ConnectError):
                        client.head("health")
                        break
                    time.sleep(0.02)
                yield client
            finally:
                nginx.terminate()


def test_every_address_in_the_pages_works_under_nginxs_prefix(proxied):
    assert proxied.head("health").status_code == 200
    docs, home = proxied.get("docs"), proxied.get("")
    linked = re.findall(r"(?:src=|href=|url: )[\"']([^\"']+)", docs.text)
    assert len(linked) == 4 and all(proxied.get(docs.url.join(link)).is_success for link in linked)
    schema = proxied.get("openapi.json")
    assert schema.url.join(schema.json()["servers"][0]["url"]) == proxied.base_url
    asked = {path: home.url.join(path) for path in re.findall(r'ask\("([^"]+)"', home.text)}
    assert proxied.get(asked["model"]).is_success
    answer = proxied.post(asked["explain"], json={"texts": ["Where is my parcel?"]})
    assert answer.json()["predictions"][0]["predicted"] == "delivery"


def test_a_probe_may_name_any_host_but_gets_only_the_health(serving, model):
    with serving(model) as client:
        client.headers = {"Host": "pod.example"}
        assert client.get("/health").status_code == 200
        assert client.get("/model").status_code == 400


@pytest.mark.parametrize("allowed", [None, ["https://App.example/"]])
def test_only_named_sites_may_call_from_a_page(serving, model, allowed):
    asks = {"Access-Control-Request-Method": "POST"}
    asks |= {"Access-Control-Request-Headers": "authorization,content-type"}
    with serving(model, allowed_origins=allowed) as client:
        for origin in "https://app.example", "https://other.example":
            answer = client.options("/predict", headers=asks | {"Origin": origin})
            let_in = answer.headers.get("access-control-allow-origin") == origin
            assert let_in == answer.is_success == bool(allowed and "app" in origin)
    with pytest.raises(InputError, match="allowed_origins"):
        ServerSettings(allowed_origins=["app.example"])


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo"])
def test_a_connection_that_never_sends_a_request_is_closed(serving, model, monkeypatch, sent):
    monkeypatch.setattr(process, "IDLE_SECONDS", 0.1)
    with (
        serving(model) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), 60) as idle,
    ):
        idle.sendall(sent)
        with suppress(ConnectionResetError):
            assert idle.recv(1) == b""


def test_a_client_that_never_reads_does_not_keep_the_server_up(serving, model, monkeypatch):
    monkeypatch.setattr(process, "IDLE_SECONDS", 0.5)
    body = json.dumps({"texts": ["a"] * 40_000, "probabilities": True}).encode()
    head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with serving(model, max_texts=40_000) as client:
            deaf.connect(("127.0.0.1", client.base_url.port))
            deaf.sendall(head.encode() + body)
            start = deaf.recv(12)
    assert start == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("field", "status"),
    [
        ({"columns": {"age": ["1" * 90_000 + "x"], "channel": [None]}}, 422),
        ({"columns": {"age": ["1" * 100_001], "channel": [None]}}, 413),
        ({"columns": {"age": [1], "channel": ["a" + "\u0301\u0323" * 300]}}, 413),
        ({"label": "a" * 100_001}, 413),
    ],
    ids=["digits", "long cell", "marks", "long label"],
)
def test_limits_apply_to_every_field(serving, with_columns, field, status):
    body = {"texts": ["a"], "columns": {"age": [1], "channel": [None]}} | field
    with serving(with_columns) as client:
        assert client.post("/explain", json=body).status_code == status
