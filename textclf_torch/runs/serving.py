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
    """Serve a model over HTTP until SIGTERM or Ctrl-C, and then finish the requests in progress.

    This needs the `serve` extra. If the environment variable TEXTCLF_TOKEN is set, requests must
    send its value as a bearer token. InputError is raised for a model that would give every text
    the same answer, or abstain on all.

    Parameters
    ----------
    model : path
        The folder that `train` wrote, or the model/ folder inside it.
    on_ready : callable, optional
        Called with the server's URL just before serving starts. By default the URL is printed.
    **settings
        The serve command's settings, as in `port=8080, threshold=0.3`. `port=0` takes a free port.

    Examples
    --------
    >>> import signal
    >>> serve("outputs/tickets", port=0, on_ready=lambda url: signal.raise_signal(signal.SIGTERM))
    """
    config = RunConfig.of("serve", settings | {"model": model})
    # Report a wrong path before spending time on the imports below.
    find_model(config.saved.folder)
    process = require("textclf_torch.serving.server.process", "serve")
    token = process.token_from_environment()
    announce = on_ready or partial(print, "Serving on", flush=True)
    from textclf_torch.serving.usefulness import require_answers

    loaded = load_text_model(config.saved)
    require_answers(loaded)
    process.run(loaded, config.server, token, announce)
