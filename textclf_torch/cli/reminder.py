"""When a file cannot be read for a saved model, recall how its training file was read."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from textclf_torch.cli.composition import read_config
from textclf_torch.cli.folder import CONFIG, MODEL
from textclf_torch.cli.sections import section
from textclf_torch.data import ReadOptions
from textclf_torch.errors import InputError


@contextmanager
def reminding_of_training(
    model: str, options: ReadOptions, idle: Iterable[str] = ()
) -> Iterator[None]:
    """Add to an error the run's reading options that were left unset this time.

    They are only advice: a new file need not look like the training file.
    """
    try:
        yield
    except InputError as error:
        folder = Path(model).expanduser()
        file = (folder if (folder / MODEL).is_dir() else folder.parent) / CONFIG
        # A model may have been moved away from its run's config.
        with suppress(InputError, OSError):
            trained = section(read_config(file), "data")
            if forgotten := [
                f"data.{name}={_as_typed(trained[name])}"
                for name, default in vars(ReadOptions()).items()
                if getattr(options, name) == default != trained.get(name, default)
                and name not in idle
            ]:
                error.add_note(f"The model was trained with: {shlex.join(forgotten)}")
        raise


def _as_typed(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
