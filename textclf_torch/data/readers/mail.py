"""Read .eml and .mbox files. A message's text is its subject and its decoded body."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.data.sources import unreadable
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

SUFFIXES = {".eml", ".mbox"}
_HEADER = re.compile(rb"[!-9;-~]+:")


def read_mail(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Yield the columns text and file. A mailbox also gives its name as the label."""
    for texts in batched(messages(path), request.chunk_rows):
        label = {"label": [path.stem] * len(texts)} if path.suffix.lower() != ".eml" else {}
        yield request.from_unnamed(path, {"text": texts, **label, "file": [path.name] * len(texts)})


def messages(file: Path) -> Generator[str, None, None]:
    import mailbox

    try:
        if file.suffix.lower() == ".eml":
            yield _text_of(file.read_bytes())
            return
        if not isinstance(file, Path):
            raise InputError(f"{file} is a mailbox, which is read only from disk. Download it.")
        with closing(mailbox.mbox(file, create=False)) as box:
            if not len(box) and file.stat().st_size:
                raise InputError(f'{file} is not a mailbox: no line starts with "From ".')
            raw = b""
            for key in box.iterkeys():
                first, _, rest = box.get_bytes(key, from_=True).partition(b"\n")
                if not _HEADER.match(rest):  # This "From " line is part of a body.
                    raw += b"\n" + first + b"\n" + rest
                    continue
                yield from [_text_of(raw)] if raw else []
                raw = rest
            yield from [_text_of(raw)] if raw else []
    except (OSError, mailbox.Error) as error:
        raise unreadable(file, error, "mail") from None


def _text_of(raw: bytes) -> str:
    # This uses the legacy compat32 policy, since the newer one fails on some headers of spam.
    import email.errors
    import email.header

    message = email.message_from_bytes(raw)
    bodies: dict[str, list[str]] = {"plain": [], "html": []}
    for part in message.walk():
        # A multipart section that has no subparts is text too.
        is_text = part.get_content_maintype() in ("text", "multipart") and not part.is_multipart()
        if is_text and part.get_content_disposition() != "attachment":
            text = _decoded(part.get_payload(decode=True), part.get_content_charset())
            kind = "html" if part.get_content_subtype() == "html" else "plain"
            bodies[kind].append(_VisibleText(text).text() if kind == "html" else text.strip())
    try:
        pieces = email.header.decode_header(message.get("subject", ""))
    except email.errors.HeaderParseError:
        pieces = [(str(message["subject"]), None)]
    subject = " ".join("".join(_decoded(*piece) for piece in pieces).split())
    return "\n".join(filter(None, [subject, *bodies["plain" if any(bodies["plain"]) else "html"]]))


def _decoded(content: Any, charset: str | None) -> str:
    if isinstance(content, str):
        return content
    try:
        return content.decode(charset or "utf-8", "replace")
    except (LookupError, ValueError):  # Spam names character sets that do not exist.
        return content.decode("utf-8", "replace")


class _VisibleText(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.feed(html.replace("<![", "<!"))  # The parser fails on most marked sections.
        self.close()

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:  # It is set inside a script or a style.
            self.parts.append(data)

    def text(self) -> str:
        return " ".join(" ".join(self.parts).split())
