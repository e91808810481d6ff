"""The checks that a request must pass before the model sees it, in the order that they run.

They cover its Host header, its token, the size of its body, its JSON, and the number and length of
its texts. A failed check gives an HTTP error whose "detail" says what was wrong.
"""

import asyncio
import hmac
import json
import re
from collections.abc import Iterable
from ipaddress import ip_address
from typing import TypeVar

import msgspec
import regex
from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from textclf_torch._core.formatting import listing
from textclf_torch.features.base import Inputs
from textclf_torch.serving.server.messages import ExplainRequest, TextsRequest
from textclf_torch.settings.saved_model import ServerSettings

# The time allowed for a request's body to arrive. Without a limit, a client that stalls would keep
# the server from shutting down.
BODY_SECONDS = 30.0
# The most combining marks (such as accents) allowed in a row. Unicode normalisation sorts a run of
# marks in quadratic time while it holds the GIL, so a longer run could freeze the server.
MAX_MARKS = 500
_MARK = r"[\p{M}\uff9e\uff9f\xad]"
_TOO_MANY_MARKS = regex.compile(f"(?<!{_MARK}){_MARK}{{{MAX_MARKS + 1}}}")
# A Host header is an IPv6 address in brackets or any other name, and then an optional port.
_HOST = re.compile(r"(?:\[([^]]*)\]|([^:]*))(?::\d*)?")
_EXAMPLE = '{"texts": ["Where is my parcel?"]}'

Parsed = TypeVar("Parsed", bound=TextsRequest)


def is_loopback(address: str) -> bool:
    """Return whether a host name or IP address refers only to this machine, as localhost does."""
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _host_name(header: str) -> str:
    """Return a Host header without its port and brackets, or "" if the header is malformed."""
    if not (match := _HOST.fullmatch(header)):
        return ""
    ipv6_address, name = match.groups()
    return name if ipv6_address is None else ipv6_address


class HostCheck:
    """ASGI middleware that refuses a request unless its Host header is loopback or in `allowed`.

    This prevents DNS rebinding, in which a web page points its own domain name at this machine so
    that the user's browser can read from a local server.
    """

    def __init__(self, app: ASGIApp, allowed: Iterable[str]) -> None:
        self.app = app
        self.allowed = {name.lower() for name in allowed}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = dict(scope.get("headers", ())).get(b"host", b"").decode("latin-1").lower()
        name = _host_name(header)
        # A load balancer's probe may send any Host, and /health reveals nothing.
        exempt = scope["type"] != "http" or scope["path"] == "/health"
        if exempt or name in self.allowed or is_loopback(name):
            return await self.app(scope, receive, send)
        detail = (
            "This server does not accept the name in the request's Host header. To accept it, "
            "restart the server with that name in allowed_hosts."
        )
        await JSONResponse({"detail": detail}, 400)(scope, receive, send)


def require_token(request: Request, token: str | None) -> None:
    """Refuse a request that lacks the server's bearer token. If `token` is None, allow all."""
    if token is None:
        return
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(sent.encode(), token.encode()):
        detail = (
            "The request's token is missing or wrong. Send the header Authorization: Bearer TOKEN, "
            "with the value of TEXTCLF_TOKEN that the server was started with."
        )
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, limit: int) -> bytes:
    """Return a request's body. Refuse it as soon as it is known to exceed `limit` bytes."""

    def require_within_limit(size: int) -> None:
        if size > limit:
            raise _too_large(f"The body has {size:,} bytes or more", limit, "max_body_megabytes")

    require_within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                require_within_limit(len(body))
    except (TimeoutError, ClientDisconnect):
        detail = f"The request's whole body did not arrive within {BODY_SECONDS:g} seconds."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    return bytes(body)


def parse_body(body: bytes, request_type: type[Parsed]) -> Parsed:
    """Parse a JSON body as `request_type`. Bad JSON gets status 400, and a bad field gets 422."""
    try:
        # Unlike msgspec, json accepts a lone surrogate, which a truncated text may end in.
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        detail = f"The request's body is not JSON ({error}). A request looks like {_EXAMPLE}."
        raise HTTPException(400, detail) from None
    try:
        return msgspec.convert(values, request_type)
    except (msgspec.ValidationError, ValueError) as error:
        raise HTTPException(422, f"{error!s:.300}. A request looks like {_EXAMPLE}.") from None


def checked_inputs(
    request: TextsRequest, other_columns: list[str], settings: ServerSettings
) -> Inputs:
    """Check a parsed request against the server's limits, and return its rows for the model.

    `other_columns` are the numeric and categorical columns that the model needs. The request must
    have a cell in each of them for every text.
    """
    texts = request.texts
    if len(texts) > settings.max_texts:
        raise _too_large(f"The request has {len(texts):,} texts", settings.max_texts, "max_texts")
    columns = {name: request.columns.get(name, []) for name in other_columns}
    for row, text in enumerate(texts):
        _check_string(text, f"texts[{row}]", settings)
    for name, cells in columns.items():
        for row, cell in enumerate(cells[: len(texts)]):
            _check_string(cell, f"{name}[{row}]", settings)
    if isinstance(request, ExplainRequest):
        _check_string(request.label, "label", settings)
        _check_string(request.against, "against", settings)
    if incomplete := [name for name, cells in columns.items() if len(cells) != len(texts)]:
        detail = (
            'In the request\'s "columns", each of these needs a list with one cell for each text: '
            f"{listing(incomplete)}. Give null for an empty cell."
        )
        raise HTTPException(422, detail)
    return Inputs(texts, columns=columns)


def require_explainable(request: ExplainRequest, settings: ServerSettings) -> None:
    """Apply `max_characters` to all of a request's texts together, since explaining is slow."""
    total = sum(map(len, request.texts))
    if total > settings.max_characters:
        problem = f"The texts to explain have {total:,} characters in all"
        raise _too_large(problem, settings.max_characters, "max_characters")


def _check_string(value: object, field: str, settings: ServerSettings) -> None:
    """Refuse a string that is too long or has too many combining marks. Other values pass."""
    if not isinstance(value, str):
        return
    if len(value) > settings.max_characters:
        problem = f"{field} has {len(value):,} characters"
        raise _too_large(problem, settings.max_characters, "max_characters")
    if len(value) > MAX_MARKS and not value.isascii() and _TOO_MANY_MARKS.search(value):
        detail = (
            f"{field} has more than {MAX_MARKS} combining marks, such as accents, in a row. They "
            "would take too long to normalise, so remove them."
        )
        raise HTTPException(413, detail)


def _too_large(problem: str, limit: int, setting: str) -> HTTPException:
    """Return the error (status 413) for a request that exceeds the limit set by `setting`."""
    return HTTPException(
        413,
        f"{problem}; the limit is {limit:,}. Send less, or restart the server with a higher "
        f"{setting}.",
    )
