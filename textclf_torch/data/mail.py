"""Mail, as .eml and .mbox files. A message's text is its subject and its decoded body."""

from collections.abc import Generator, Iterator
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

from textclf_torch.data.columns import Chunk, Request, batched
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import unreadable
from textclf_torch.errors import InputError

SUFFIXES = {".eml", ".mbox"}


def read_mail(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    """Yield the columns text and file and, of a mailbox, its name as the label."""
    for texts in batched(messages(path), request.chunk_rows):
        named = {"label": [path.stem] * len(texts)} if path.suffix.lower() != ".eml" else {}
        yield request.from_unnamed(path, {"text": texts, **named, "file": [path.name] * len(texts)})


def messages(file: Path) -> Generator[str, None, None]:
    import mailbox

    try:
        if file.suffix.lower() == ".eml":
            yield _text_of(file.read_bytes())
            return
        with closing(mailbox.mbox(file, create=False)) as box:
            if not len(box) and file.stat().st_size:
                raise InputError(f'{file} is no mailbox: each message starts with a "From " line.')
            yield from (_text_of(box.get_bytes(key)) for key in box.iterkeys())
    except (OSError, mailbox.Error) as error:
        raise unreadable(file, error, "mail") from None


def _text_of(raw: bytes) -> str:
    import email.policy

    message = email.message_from_bytes(raw, policy=email.policy.default)
    text = ""
    if body := message.get_body(("plain", "html")):
        content = body.get_payload(decode=True)
        assert isinstance(content, bytes)
        try:
            text = content.decode(body.get_content_charset("utf-8"), "replace")
        except (LookupError, ValueError):  # Spam names character sets that do not exist.
            text = content.decode("utf-8", "replace")
        if body.get_content_subtype() == "html":
            text = _Visible(text).text()
    return f"{message.get('subject', '')}\n{text.strip()}".strip()


class _Visible(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.feed(html)
        self.close()

    def handle_data(self, data: str) -> None:
        if not self.cdata_elem:  # It is set inside a script or a style.
            self.parts.append(data)

    def text(self) -> str:
        return " ".join(" ".join(self.parts).split())
