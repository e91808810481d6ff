"""The serve command: answer HTTP requests with a saved model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from textclf_torch._core.imports import require
from textclf_torch.model.files import find_model
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.run_config import RunConfig


def serve(
    model: Any = None, *, on_ready: Callable[[str], object] | None = None, **settings: Any
) -> None:
    """Serve a model until SIGTERM or Ctrl-C, and then finish the requests in progress.

    Needs the `serve` extra. If TEXTCLF_TOKEN is set, requests must carry that token. A model that
    would give every text the same answer, or none, raises InputError.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    on_ready : callable, optional
        Called with the server's URL just before serving starts. By default the URL is printed.
    **settings
        The command's settings, as in `port=8080, threshold=0.3`. `port=0` takes any free port.

    Examples
    --------
    >>> import signal
    >>> serve("outputs/tickets", port=0, on_ready=lambda url: signal.raise_signal(signal.SIGTERM))
    """
    config = RunConfig.of("serve", settings | {"model": model})
    find_model(config.saved.folder)
    process = require("textclf_torch.serving.server.process", "serve")
    token = process.token_from_environment()
    announce = on_ready or partial(print, "Serving on", flush=True)
    from textclf_torch.serving.usefulness import require_answers

    require_answers(loaded := load_text_model(config.saved))
    process.run(loaded, config.server, token, announce)
