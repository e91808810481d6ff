"""Read .eml and .mbox files. A message's text is its subject and its decoded body."""

import html
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.data.open_files import unreadable
from textclf_torch.data.readers.request import Chunk, ColumnRequest, batched
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

if TYPE_CHECKING:
    from email.policy import Compat32

SUFFIXES = {".eml", ".mbox"}
_HEADER = re.compile(rb"[!-9;-~]+:")
# Python's mail parser takes quadratic time in a header's length, so longer headers are cut.
_MAX_HEADER_CHARACTERS = 4000
# Matches an HTML comment, script, style or tag. Markup that is never closed runs to the end of the
# text, as in a browser, so no character is scanned twice. We use no HTML parser, because
# html.parser, lxml and lexbor all take quadratic time on some unclosed or unmatched tags.
_MARKUP = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style)(?=[\s>]).*?(?:</\1[^>]*+>?|\Z)"
    r"""|<[a-z/!?](?:[^>=]++|=\s*+(?:"[^"]*+"|'[^']*+')?+)*+>?""",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)
# A character reference with 100 or more digits is invalid, and may make `html.unescape` raise.
_LONG_REFERENCE = re.compile(r"&#[0-9]{100,};?")


def read_mail(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Yield the columns "text" and "file". In a mailbox such as spam.mbox, the label is "spam"."""
    for texts in batched(messages(path), request.chunk_rows):
        columns = {"text": texts}
        if path.suffix.lower() != ".eml":
            columns["label"] = [path.stem] * len(texts)
        columns["file"] = [path.name] * len(texts)
        yield request.from_unnamed(path, columns)


def messages(file: Path) -> Generator[str, None, None]:
    """Yield the text of each message in an .eml or .mbox file."""
    import mailbox

    try:
        if file.suffix.lower() == ".eml":
            yield _text_of(file.read_bytes())
            return
        if not isinstance(file, Path):
            raise InputError(f"{file} is a mailbox, which cannot be read from a URL. Download it.")
        with closing(mailbox.mbox(file, create=False)) as box:
            if not len(box) and file.stat().st_size:
                raise InputError(f'{file} is not a mailbox: no line starts with "From ".')
            pieces: list[bytes] = []
            for key in box.iterkeys():
                first, _, rest = box.get_bytes(key, from_=True).partition(b"\n")
                if not _HEADER.match(rest):  # This "From " line is part of a body.
                    pieces += first, rest
                    continue
                if pieces:
                    yield _text_of(b"\n".join(pieces))
                pieces = [rest]
            if pieces:
                yield _text_of(b"\n".join(pieces))
    except (OSError, mailbox.Error) as error:
        raise unreadable(file, error, "mail") from None
    except RecursionError:
        raise InputError(f"{file} has a message whose parts are nested too deeply.") from None


@cache
def _policy() -> "Compat32":
    """Return a policy for Python's mail parser that cuts very long headers short."""
    # We extend the legacy policy, because the newer one raises on some malformed headers in spam.
    from email.policy import Compat32

    class ShortHeaders(Compat32):
        def header_source_parse(self, sourcelines: list[str]) -> tuple[str, str]:
            name, value = super().header_source_parse(sourcelines)
            return name, value[:_MAX_HEADER_CHARACTERS]

    return ShortHeaders()


def _text_of(raw: bytes) -> str:
    import email.errors
    import email.header

    message = email.message_from_bytes(raw, policy=_policy())
    try:
        pieces = email.header.decode_header(message.get("subject", ""))
    except email.errors.HeaderParseError:
        pieces = [(str(message["subject"]), None)]
    subject = " ".join("".join(_decoded(*piece) for piece in pieces).split())
    body = _body_texts(message, with_files=False) or _body_texts(message, with_files=True)
    return "\n".join(filter(None, [subject, *body]))


def _body_texts(part: Any, *, with_files: bool) -> list[str]:
    """Return the body texts in a MIME part and its subparts. Attachments are left out.

    A text file that is shown inline, such as a log, is included only if `with_files` is true.
    """
    if part.is_multipart():
        children = [_body_texts(child, with_files=with_files) for child in part.get_payload()]
        if part.get_content_subtype() == "alternative":
            children = _without_repeats(children)
        return [text for texts in children for text in texts]
    # A multipart section that has no subparts is text too.
    is_text = part.get_content_maintype() in ("text", "multipart")
    is_attached = part.get_content_disposition() == "attachment"
    if not is_text or is_attached or (_has_file_name(part) and not with_files):
        return []
    text = _decoded(part.get_payload(decode=True), part.get_content_charset())
    text = _visible_text(text) if part.get_content_subtype() == "html" else text.strip()
    return [text] if text else []


def _has_file_name(part: Any) -> bool:
    return bool(part.get_param("filename", header="content-disposition") or part.get_param("name"))


def _without_repeats(alternatives: list[list[str]]) -> list[list[str]]:
    """Choose which versions of a multipart/alternative body to read.

    The first version, usually plain text, is always kept. A later one is kept only if most of its
    words are new, as they are when the plain version merely says "view this message as HTML".
    """
    kept, seen = [], set[str]()
    for texts in alternatives:
        words = set(re.findall(r"\w+", " ".join(texts).lower()))
        if not seen or 2 * len(words - seen) > len(words):
            kept.append(texts)
            seen |= words
    return kept


def _visible_text(markup: str) -> str:
    text = _LONG_REFERENCE.sub(" ", _MARKUP.sub(" ", markup))
    return " ".join(html.unescape(text).split())


def _decoded(content: Any, charset: str | None) -> str:
    """Decode a mail's bytes, and interpret the name of the charset as browsers do.

    For example, mail that declares gb2312 often uses its superset GBK.
    """
    import webencodings

    if isinstance(content, str):
        return content
    # Mail that claims to be ASCII and is not, or that claims nothing, is usually UTF-8.
    name = "utf-8" if charset in (None, "", "us-ascii", "unknown-8bit") else str(charset)
    encoding = webencodings.lookup(name) if name.isascii() else None
    # Browsers have dropped some charsets that Python knows, such as UTF-7 and ISO-2022-KR.
    if encoding and encoding.name not in ("replacement", "utf-16le"):
        text: str = encoding.codec_info.decode(content, "replace")[0]
    else:
        try:
            text = content.decode(name, "replace")
        except (LookupError, ValueError):  # Spam names charsets that do not exist.
            text = content.decode("utf-8", "replace")
    if "\ufffd" in text and "\ufffd".encode() not in content:
        warn(
            f'Some mail has bytes that are not valid in its charset, "{shorten(name)}". They are '
            "read as the replacement character U+FFFD."
        )
    return text
