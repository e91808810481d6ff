"""Build the FastAPI app that serves a model."""

import asyncio
import base64
import hashlib
import json
import re
from collections.abc import Iterator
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
from textclf_torch.serving.server import answers, messages
from textclf_torch.serving.server.batching import Batcher
from textclf_torch.serving.server.description import describe
from textclf_torch.serving.server.guards import HostCheck, is_loopback, read_body, require_token
from textclf_torch.serving.server.messages import ExplainRequest, PredictRequest
from textclf_torch.settings.saved_model import ServerSettings

# Up to these sizes, handing a request to a thread would take about as long as answering it.
_SHORT_BYTES, _SHORT_SCORES = 4096, 4096
_SCHEMA_REF = "#/components/schemas/{name}"
_BODIES = {
    "/predict": (PredictRequest, messages.PredictResponse),
    "/explain": (ExplainRequest, messages.ExplainResponse),
}


def create_app(model: Model, settings: ServerSettings, token: str | None = None) -> FastAPI:
    """Return the app, with the model's kernels loaded. `settings.host` is where it will listen."""
    # All URLs in the pages are relative, so a proxy may serve them under any path prefix.
    app = FastAPIOffline(None, None, title="textclf_torch", version="1", servers=[{"url": "."}])
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.lower().rstrip("/") for origin in settings.allowed_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
        )
    if is_loopback(settings.host) or settings.allowed_hosts:
        app.add_middleware(HostCheck, allowed=settings.allowed_hosts or [])
    description = describe(model, settings)
    other_columns = list(model.other_columns)
    if block := model.encoder_block:
        # Without the cache, requests leave nothing on disk and never wait for the cache's lock.
        block.encoder.cached = False
    warm_up = Inputs(["Warm up, café"], columns={name: [None] for name in other_columns})
    answers.explanations(model, warm_up, ExplainRequest([], breakdown=True))
    # A single worker bounds the memory in use, and an encoder allows only one caller at a time.
    worker = ThreadPoolExecutor(1)
    batcher = Batcher(model, worker, settings.max_texts) if block else None
    page, policy = _page()

    async def read(request: Request) -> bytes:
        require_token(request, token)
        return await read_body(request, settings.max_bytes)

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        """Label texts. Each answer has the columns of the predict command."""
        body = await read(request)
        parsed = messages.parse(body, PredictRequest)
        inputs = messages.checked_inputs(parsed, other_columns, settings)
        if batcher:
            return await _response_of(batcher.submit(inputs, parsed))
        if len(body) > _SHORT_BYTES or len(inputs) * len(model.labels) > _SHORT_SCORES:
            return await _response_of(worker.submit(answers.predictions, model, inputs, parsed))
        with _refusing_bad_input():
            return _json(answers.predictions(model, inputs, parsed))

    @app.post("/explain")
    async def explain(request: Request) -> Response:
        """Label texts, and split each label's score into its terms' contributions."""
        parsed = messages.parse(await read(request), ExplainRequest)
        inputs = messages.checked_inputs(parsed, other_columns, settings)
        total, subject = sum(map(len, parsed.texts)), "The texts to explain have {} characters"
        messages.require_within(total, settings.max_characters, subject, "max_characters")
        response = await _response_of(worker.submit(answers.explanations, model, inputs, parsed))
        # This tells the page that the server was restarted with another model.
        response.headers["Model-Id"] = description["id"]
        return response

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answer as long as the server is up. Needs no token."""
        return {"status": "ok"}

    @app.get("/model", name="describe")
    async def describe_model(request: Request) -> Response:
        """Give the model's labels, thresholds and other columns, and the server's limits."""
        require_token(request, token)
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
    try:
        yield
    except InputError as error:
        raise HTTPException(422, str(error)) from None


async def _response_of(answer: Future[str]) -> Response:
    with _refusing_bad_input():
        return _json(await asyncio.wrap_future(answer))


def _json(content: str, *status_and_headers: Any) -> Response:
    return Response(content, *status_and_headers, media_type="application/json")  # type: ignore[misc]


def _page() -> tuple[str, str]:
    """Return the page and its Content-Security-Policy: only its own script, only this server."""
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return page, (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )


def _complete_openapi(openapi: dict[str, Any], other_columns: list[str], secured: bool) -> None:
    """Add the request and response bodies to the schema. FastAPI does not parse or know them."""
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
