"""Write the model card, README.md, with a checksum that shows whether someone has edited it."""

import re
import zlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from textclf_torch._core.files import require_replaceable
from textclf_torch._core.formatting import count_of
from textclf_torch.model.model import Model

if TYPE_CHECKING:
    from textclf_torch.model.run_result import RunResult

# A card's last line is a comment with the checksum of all that is above it.
_SIGNATURE = re.compile(rb"(.*)<!-- crc32 ([0-9a-f]{8}) *-->\n", re.DOTALL)
_SIGNATURE_BYTES = len("<!-- crc32 00000000 -->\n")
# To fit a size limit, tables and lists are cut to each of these lengths in turn. If the card is
# still too long, its sections are removed in `_DROP_ORDER`.
_MAX_ITEMS = 100, 30, 10, 3
_DROP_ORDER = "use", "settings", "labels", "data", "decision", "slices", "limits", "scores"


def card(model: Model) -> bytes:
    """Return a card with no test scores, for a model saved without a train command's results."""
    from textclf_torch.model.run_result import RunResult

    return run_card(RunResult(model))


def run_card(result: "RunResult") -> bytes:
    """Return the card with a run's results. `max_megabytes` fixes its size at `reserved_bytes`."""
    room = reserved_bytes(result.model)
    drafts = (text.encode() for text in _drafts(result))
    if room is None:
        body, padding = next(drafts), ""
    else:
        body = next(draft for draft in drafts if len(draft) + _SIGNATURE_BYTES <= room)
        padding = " " * (room - len(body) - _SIGNATURE_BYTES)
    return body + f"<!-- crc32 {zlib.crc32(body):08x} {padding}-->\n".encode()


def reserved_bytes(model: Model) -> int | None:
    """Return the exact size that the card will have under `max_megabytes`, or None with no limit.

    Pruning must know the size of the whole folder before the model has scores to put on its card.
    So the card gets 5% of `max_megabytes`, but at least 2 kB and at most 10 kB. If `max_megabytes`
    is under 20 kB, the card gets only 200 bytes.
    """
    megabytes = model.settings.max_megabytes
    if megabytes is None:
        return None
    if megabytes < 0.02:
        return 200
    return round(min(max(megabytes * 1e6 / 20, 2000), 10_000))


def require_unedited_card(file: Path) -> None:
    """Raise an error if saving a model would overwrite a README.md that someone wrote or edited.

    A change of line endings, such as git makes on Windows, does not count as an edit.
    """
    content = file.read_bytes().replace(b"\r\n", b"\n") if file.is_file() else b""
    signed = _SIGNATURE.fullmatch(content)
    body, recorded = (signed[1], [int(signed[2], 16)]) if signed else (content, [])
    advice = "Move it, or choose another folder."
    require_replaceable(file, recorded, advice, lambda _: zlib.crc32(body))


def _drafts(result: "RunResult") -> Iterator[str]:
    """Yield the whole card, and then shorter and shorter versions of it."""
    # `predict` imports this module but writes no card, and wording.py imports SciPy.
    from textclf_torch.evaluation.sections import Medium, as_markdown
    from textclf_torch.model.wording import describe

    kind = "Classifier" if result.model.matrix_block else "Text classifier"
    labels = count_of(len(result.model.labels), "label")
    head = f"# {kind}\n\nA linear model with {labels}, saved by textclf_torch {_version()}.\n\n"
    for max_items in _MAX_ITEMS:
        sections = describe(result, Medium.CARD, max_items=max_items)
        texts = {key: as_markdown(section) for key, section in sections.items()}
        yield head + "".join(texts.values())
    for key in _DROP_ORDER:
        del texts[key]
        yield f"{head}{''.join(texts.values())}This card was cut to fit the model's size limit.\n\n"


def _version() -> str:
    try:
        return metadata.version("textclf_torch")
    except metadata.PackageNotFoundError:
        return "(not installed)"
