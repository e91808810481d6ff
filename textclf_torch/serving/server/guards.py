"""Checks that come before a request's body is parsed: its Host, its token and its size."""

import asyncio
import hmac
import re
from collections.abc import Iterable
from ipaddress import ip_address

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from textclf_torch.serving.server.messages import require_within

# A client that stalls would otherwise keep the server from stopping.
BODY_SECONDS = 30.0
_HOST = re.compile(r"(?:\[([^]]*)\]|([^:]*))(?::\d*)?")


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


class HostCheck:
    """Refuse an unknown Host header, so that no web page can reach the server by DNS rebinding."""

    def __init__(self, app: ASGIApp, allowed: Iterable[str]) -> None:
        self.app, self.allowed = app, {name.lower() for name in allowed}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = dict(scope.get("headers", ())).get(b"host", b"").decode("latin-1").lower()
        match = _HOST.fullmatch(header)
        name = (match[1] or match[2] or "") if match else ""
        # A load balancer's probe may send any Host, and /health reveals nothing.
        exempt = scope["type"] != "http" or scope["path"] == "/health"
        if exempt or name in self.allowed or is_loopback(name):
            return await self.app(scope, receive, send)
        detail = "The Host header names another server. Add the name to allowed_hosts."
        await JSONResponse({"detail": detail}, 400)(scope, receive, send)


def require_token(request: Request, token: str | None) -> None:
    if token is None:
        return
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(sent.encode(), token.encode()):
        detail = "This server needs its token. Send the header Authorization: Bearer TOKEN."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, limit: int) -> bytes:
    """Return the body, and stop reading one that is too large as soon as that is known."""
    subject, setting = "The body has {} bytes or more", "max_body_megabytes"
    require_within(int(request.headers.get("content-length", 0)), limit, subject, setting)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                require_within(len(body), limit, subject, setting)
    except (TimeoutError, ClientDisconnect):
        detail = f"The whole body did not arrive within {BODY_SECONDS:g} seconds."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    return bytes(body)
