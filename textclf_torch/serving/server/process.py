"""Listen on a port, and run the app on uvicorn until a signal stops it."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import uvicorn

from textclf_torch._core.formatting import warn
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.serving.server.app import create_app
from textclf_torch.serving.server.connections import TimedConnection
from textclf_torch.serving.server.guards import is_loopback
from textclf_torch.settings.saved_model import ServerSettings

TOKEN_VARIABLE = "TEXTCLF_TOKEN"


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    # An empty token is usually a secret that a script failed to fill in.
    if token is not None and not (token and all("!" <= one <= "~" for one in token)):
        raise InputError(
            f"{TOKEN_VARIABLE} is empty, or has a space or a character outside ASCII. "
            "Set it to a long random string, or unset it to serve without a token."
        )
    return token


def run(
    model: Model, settings: ServerSettings, token: str | None, on_ready: Callable[[str], object]
) -> None:
    with listen(settings) as listener:
        address, port = listener.getsockname()[:2]
        if is_loopback(address):
            # `host` may be a name that resolves to loopback, so accept it in the Host header.
            allowed = [settings.host, *(settings.allowed_hosts or [])]
            settings = replace(settings, host=address, allowed_hosts=allowed)
        elif token is None:
            warn(
                f"With {format_setting('host', settings.host)} and no token, anyone who can reach "
                f"this machine can use the model. Set {TOKEN_VARIABLE} in the environment."
            )
        config = uvicorn.Config(
            create_app(model, settings, token),
            http=TimedConnection,
            log_level="warning",
            access_log=False,
            ws="none",
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped, which would end the caller too.
        in_main = threading.current_thread() is threading.main_thread()
        old_handler = signal.signal(signal.SIGTERM, server.handle_exit) if in_main else None
        try:
            on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
            server.run([listener])
        finally:
            if old_handler is not None:
                signal.signal(signal.SIGTERM, old_handler)


def listen(settings: ServerSettings) -> socket.socket:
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
