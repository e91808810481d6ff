"""Read a file at an http:// or https:// URL, through fsspec, with retries.

Readers open a file several times, and may seek in it. So a server that supports ranges is read in
blocks, and from any other server the file is downloaded once, to a temporary folder.
"""

import asyncio
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

from textclf_torch._core.imports import require
from textclf_torch.errors import InputError

# The seconds to wait before each further attempt at a request, and the statuses that earn one.
_PAUSES = (0.5, 1, 2, 4)
_PASSING_TROUBLE = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60
# Each block is a network request, so it is large.
_BLOCK_BYTES = 1 << 22


class WebFile(NamedTuple):
    """What a server says of a file. `version` changes whenever the file's content may have."""

    url: str
    size: int | None
    has_ranges: bool
    etag: str | None
    version: str

    def open(self) -> Any:
        """Return a binary file object that can seek."""
        if self.has_ranges:
            return file_system().open(self.url, size=self.size, block_size=_BLOCK_BYTES)
        return self.downloaded().open("rb")

    def downloaded(self) -> Path:
        return Path(_download(self.url, self.version).name, "file")


def look_up(url: str) -> WebFile | None:
    """Ask for a file's first byte, to learn its size and if ranges work. None means not found."""
    system = file_system()

    async def ask() -> WebFile | None:
        session = await system.set_session()
        async with session.get(system.encode_url(url), headers={"Range": "bytes=0-0"}) as response:
            if response.status in (404, 410):
                return None
            if response.status >= 400 and response.status != 416:  # An empty file has no byte 0.
                raise InputError(
                    f"Cannot read {url}: the server answered {response.status} {response.reason}. "
                    "Check the URL and your access to it, or try again later."
                )
            headers = response.headers
            total = headers.get("Content-Range", "").rpartition("/")[2]
            has_ranges = response.status == 206 and total.isdecimal()
            size = int(total) if has_ranges else None
            if response.status == 200 and "Content-Encoding" not in headers:
                size = response.content_length
            version = headers.get("ETag") or headers.get("Last-Modified") or uuid4().hex
            return WebFile(url, size, has_ranges, headers.get("ETag"), f"{version} {size}")

    try:
        return require("fsspec.asyn", "remote").sync(system.loop, ask)  # type: ignore[no-any-return]
    except (OSError, ValueError, require("aiohttp", "remote").ClientError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Cannot reach {url}: {_reason(error)}.") from None


def file_system() -> Any:
    """Return fsspec's file system for the web. fsspec makes only one in each process."""
    aiohttp = require("aiohttp", "remote")
    timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    # A range of a compressed response would not be a range of the file.
    headers = {"Accept-Encoding": "identity"}
    options = {"timeout": timeout, "headers": headers, "middlewares": (_with_retries,)}
    return require("fsspec", "remote").filesystem("http", client_kwargs=options)


async def _with_retries(request: Any, send: Any) -> Any:
    """Repeat a request after passing trouble. This is a middleware of aiohttp."""
    for pause in _PAUSES:
        try:
            response = await send(request)
            if response.status not in _PASSING_TROUBLE:
                return response
            response.release()
        except (ConnectionResetError, require("aiohttp", "remote").ServerDisconnectedError):
            pass
        await asyncio.sleep(pause)
    return await send(request)


@lru_cache(maxsize=8)
def _download(url: str, version: str) -> TemporaryDirectory[str]:
    """Download a file. Its folder is deleted once it drops out of the cache, or at exit."""
    folder = TemporaryDirectory(prefix="textclf-", ignore_cleanup_errors=True)
    try:
        file_system().get_file(url, str(Path(folder.name, "file")))
    except (TimeoutError, require("aiohttp", "remote").ClientError) as error:
        folder.cleanup()
        raise InputError(f"Cannot download {url}: {_reason(error)}. Try again.") from None
    return folder


def _reason(error: Exception) -> str:
    return str(error).rstrip(".") or "the server did not answer in time"
