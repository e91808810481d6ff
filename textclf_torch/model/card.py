"""Write a model's card, README.md, with a checksum that shows whether someone has edited it."""

import re
import zlib
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of
from textclf_torch._core.overwriting import require_replaceable
from textclf_torch.model.card_sections import CardSections
from textclf_torch.model.model import Model

_SIGNATURE = re.compile(rb"(.*)<!-- crc32 ([0-9a-f]{8}) *-->\n", re.DOTALL)
_SIGNATURE_BYTES = len("<!-- crc32 00000000 -->\n")
_TABLE_ROWS = 100, 30, 10, 3
_CUT = "This card was cut short to fit the model's size limit."


def card(
    model: Model, metrics: Mapping[str, Any] | None = None, files: Mapping[str, str] | None = None
) -> bytes:
    """Return the card. A run gives its metrics.json, and the names of its files by their role."""
    room = reserved_bytes(model)
    drafts = (text.encode() for text in _drafts(CardSections(model, metrics or {}, files or {})))
    body = next(one for one in drafts if room is None or len(one) + _SIGNATURE_BYTES <= room)
    padding = " " * (room - len(body) - _SIGNATURE_BYTES if room else 0)
    return body + f"<!-- crc32 {zlib.crc32(body):08x} {padding}-->\n".encode()


def reserved_bytes(model: Model) -> int | None:
    """Return the card's exact size under `max_megabytes`, or None if there is no limit.

    A model is pruned before it has scores, so its card is later cut or padded to this size.
    """
    if (megabytes := model.settings.max_megabytes) is None:
        return None
    return 200 if megabytes < 0.02 else round(min(max(megabytes * 1e6 / 20, 2000), 10_000))


def require_unedited_card(file: Path) -> None:
    """Refuse to replace anything but a card as it was written, apart from its line ends."""
    content = file.read_bytes().replace(b"\r\n", b"\n") if file.is_file() else b""
    signed = _SIGNATURE.fullmatch(content)
    body, recorded = (signed[1], [int(signed[2], 16)]) if signed else (content, [])
    advice = "Move it, or choose another folder."
    require_replaceable(file, recorded, advice, lambda _: zlib.crc32(body))


def _drafts(sections: CardSections) -> Iterator[str]:
    """Yield the whole card, and then shorter and shorter ones."""
    kind = "Classifier" if sections.model.matrix_block else "Text classifier"
    labels = count_of(len(sections.model.labels), "label")
    head = f"# {kind}\n\nA linear model with {labels}, saved by textclf_torch {_version()}.\n\n"
    for n_rows in _TABLE_ROWS:
        parts = {
            title: f"## {title}\n\n{text}\n\n"
            for title, text in sections.all(n_rows).items()
            if text
        }
        yield head + "".join(parts.values())
    for title in "Use", "Settings", "Labels", "Data", "Decision", "Slices", "Limits", "Scores":
        parts.pop(title, None)
        yield f"{head}{''.join(parts.values())}{_CUT}\n\n"


def _version() -> str:
    try:
        return metadata.version("textclf_torch")
    except metadata.PackageNotFoundError:
        return "(not installed)"
