"""Build the FastAPI app that serves a model."""

import asyncio
import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from fastapi_offline import FastAPIOffline

from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server import answers, guards, messages
from textclf_torch.serving.server.messages import ExplainRequest, PredictRequest
from textclf_torch.settings.saved_model import ServerSettings

# A request with at most this many bytes, and this many scores (texts x labels), is answered on the
# event loop. Handing it to the worker thread would take about as long as answering it.
_SHORT_BYTES = 4096
_SHORT_SCORES = 4096
_SCHEMA_REF = "#/components/schemas/{name}"
_BODIES = {
    "/predict": (PredictRequest, messages.PredictResponse),
    "/explain": (ExplainRequest, messages.ExplainResponse),
}


def create_app(model: Model, settings: ServerSettings, token: str | None = None) -> FastAPI:
    """Return the FastAPI app that serves a model, warmed up so that the first request is fast.

    If `token` is given, clients must send it as a bearer token. `settings.host` is the address that
    the app will listen on. If that is loopback, the app checks each request's Host header.
    """
    # All URLs in the pages are relative, so a proxy may serve them under any path prefix.
    app = FastAPIOffline(None, None, title="textclf_torch", version="1", servers=[{"url": "."}])
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower().rstrip("/") for origin in settings.allowed_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
        )
    if guards.is_loopback(settings.host) or settings.allowed_hosts:
        app.add_middleware(guards.HostCheck, allowed=settings.allowed_hosts or [])
    description = answers.describe(model, settings)
    other_columns = list(model.other_columns)
    if model.encoder_block:
        # Without the cache, requests leave nothing on disk and never wait for the cache's lock.
        model.encoder_block.encoder.cached = False
    # Answer one request first, so that no client waits for the kernels or the encoder to load.
    warm_up = Inputs(["Warm up, café"], columns={name: [None] for name in other_columns})
    answers.explanations(model, warm_up, ExplainRequest([], breakdown=True))
    # A single worker bounds the memory in use, and an encoder allows only one caller at a time.
    worker = ThreadPoolExecutor(1)
    batcher = answers.Batcher(model, worker, settings.max_texts) if model.encoder_block else None
    page, policy = _page()

    async def read(request: Request) -> bytes:
        guards.require_token(request, token)
        return await guards.read_body(request, settings.max_bytes)

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        """Label texts. Each gets its predicted label or labels, and the model's confidence."""
        body = await read(request)
        parsed = guards.parse_body(body, PredictRequest)
        inputs = guards.checked_inputs(parsed, other_columns, settings)
        if batcher:
            return await _response_of(batcher.submit(inputs, parsed))
        if len(body) > _SHORT_BYTES or len(inputs) * len(model.labels) > _SHORT_SCORES:
            return await _response_of(worker.submit(answers.predictions, model, inputs, parsed))
        with _refusing_bad_input():
            return _json(answers.predictions(model, inputs, parsed))

    @app.post("/explain")
    async def explain(request: Request) -> Response:
        """Label texts, and split each label's score into its terms' contributions."""
        parsed = guards.parse_body(await read(request), ExplainRequest)
        inputs = guards.checked_inputs(parsed, other_columns, settings)
        guards.require_explainable(parsed, settings)
        response = await _response_of(worker.submit(answers.explanations, model, inputs, parsed))
        # This header tells the demo page if the server was restarted with another model.
        response.headers["Model-Id"] = description["id"]
        return response

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Report that the server is running. This route needs no token."""
        return {"status": "ok"}

    @app.get("/model", name="describe")
    async def describe_model(request: Request) -> Response:
        """Give the model's labels, thresholds and input columns, and the limits on a request."""
        guards.require_token(request, token)
        return _json(json.dumps(description))

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
            swagger_css_url="static-offline-docs/swagger-ui.css",
            swagger_favicon_url="static-offline-docs/favicon.png",
        )

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        # json.dumps escapes to ASCII. A message may quote a lone surrogate, which UTF-8 rejects.
        return _json(json.dumps({"detail": error.detail}), error.status_code, error.headers)

    _complete_openapi(app.openapi(), other_columns, secured=token is not None)
    return app


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    """Turn an InputError from the model, such as an unknown label, into status 422."""
    try:
        yield
    except InputError as error:
        raise HTTPException(422, str(error)) from None


async def _response_of(answer: Future[str]) -> Response:
    """Wait for the worker thread's JSON without blocking the event loop, and wrap it for HTTP."""
    with _refusing_bad_input():
        return _json(await asyncio.wrap_future(answer))


def _json(content: str, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(content, status, headers, media_type="application/json")


def _page() -> tuple[str, str]:
    """Return the HTML of the page for trying the model, and its Content-Security-Policy header.

    The policy lets the page run only its own script, and connect only to this server.
    """
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return page, (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )


def _complete_openapi(openapi: dict[str, Any], other_columns: list[str], secured: bool) -> None:
    """Add the request and response bodies, and the token if `secured`, to the OpenAPI schema.

    The routes parse their bodies with msgspec, so FastAPI cannot describe those bodies itself.
    """
    kinds = [messages.Refusal, *(kind for pair in _BODIES.values() for kind in pair)]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_SCHEMA_REF)
    openapi["components"] = {"schemas": schemas}
    example: dict[str, Any] = {"texts": ["Where is my parcel?"]}
    if other_columns:
        example["columns"] = {name: [None] for name in other_columns}

    def content(kind: type, **more: Any) -> dict[str, Any]:
        schema = {"$ref": _SCHEMA_REF.format(name=kind.__name__)}
        return {"content": {"application/json": {"schema": schema, **more}}}

    for path, (request, response) in _BODIES.items():
        operation = openapi["paths"][path]["post"]
        operation["requestBody"] = {"required": True, **content(request, example=example)}
        operation["responses"] = {
            "200": {"description": "An answer for each text, in order", **content(response)},
            "4XX": {"description": "What was wrong", **content(messages.Refusal)},
        }
    if secured:
        openapi["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        openapi["security"] = [{"token": []}]
        openapi["paths"]["/health"]["get"]["security"] = []
