"""Run the HTTP server with uvicorn: open the port, drop stalled clients, and stop on a signal."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from textclf_torch._core.formatting import warn
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.serving.server.app import create_app
from textclf_torch.serving.server.guards import is_loopback
from textclf_torch.settings.saved_model import ServerSettings

TOKEN_VARIABLE = "TEXTCLF_TOKEN"
# Each connection is checked this often, so a stalled one is closed within twice this time.
IDLE_SECONDS = 15.0


def token_from_environment() -> str | None:
    """Return the bearer token that clients must send, from $TEXTCLF_TOKEN, or None if unset."""
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    # An empty token is refused, since it usually means that a script failed to fill in a secret.
    if not token or not all("!" <= character <= "~" for character in token):
        raise InputError(
            f"The environment variable {TOKEN_VARIABLE} is empty, or has a space or a character "
            "outside ASCII. Set it to a long random string, which clients must then send as their "
            "bearer token. To serve without a token, unset it."
        )
    return token


def run(
    model: Model, settings: ServerSettings, token: str | None, on_ready: Callable[[str], object]
) -> None:
    """Serve the model until SIGTERM or Ctrl-C.

    `on_ready` is called with the server's URL once the port is open and the model has warmed up.
    """
    with listen(settings) as listener:
        address, port = listener.getsockname()[:2]
        if is_loopback(address):
            # `host` may be a name that resolves to loopback, so accept it in the Host header.
            allowed = [settings.host, *(settings.allowed_hosts or [])]
            settings = replace(settings, host=address, allowed_hosts=allowed)
        elif token is None:
            warn(
                f"With {format_setting('host', settings.host)} and no token, anyone who can reach "
                f"this machine can use the model. To require a token, set {TOKEN_VARIABLE} in the "
                "environment to a long random string."
            )
        config = uvicorn.Config(
            create_app(model, settings, token),
            http=TimedConnection,
            log_level="warning",
            access_log=False,
            ws="none",
        )
        server = uvicorn.Server(config)
        # After stopping on SIGTERM, uvicorn raises that signal again, which would kill the calling
        # program. With this handler installed, the second signal does no harm.
        in_main = threading.current_thread() is threading.main_thread()
        old_handler = signal.signal(signal.SIGTERM, server.handle_exit) if in_main else None
        try:
            on_ready(f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")
            server.run([listener])
        finally:
            if old_handler is not None:
                signal.signal(signal.SIGTERM, old_handler)


def listen(settings: ServerSettings) -> socket.socket:
    """Open a listening socket on the configured host and port, or raise InputError saying why."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except (OSError, TypeError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: {cause}. "
            "Choose another `port` or `host`."
        ) from None
    # Connections inherit TCP_NODELAY. Without it, a response's body waits 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class TimedConnection(H11Protocol):
    """An HTTP connection that closes if its client stops sending a request or reading a response.

    uvicorn's own timeout covers only the wait between two requests. Without this class, a stalled
    client could hold its connection for ever, and keep the server from shutting down.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._poll(previous=None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _poll(self, previous: object) -> None:
        """Abort the connection if the client has made no progress since the previous check."""
        unsent = self.transport.get_write_buffer_size()
        waits_on_client = unsent or self.cycle is None or self.cycle.response_complete
        state = (self.cycle, unsent) if waits_on_client else None
        self._timer: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._poll, state)
        if state and state == previous:
            self.transport.abort()
