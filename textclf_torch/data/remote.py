"""Read and write files at a URL in the same way as local files.

`as_path` turns a URL into a `RemotePath`, and `drafting` writes to either kind of path atomically.
Arrow's own file systems open s3:// and gs:// URLs, and fsspec opens the others. `web.py` has what
http:// and https:// need.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from textclf_torch._core.files import expand_home, replacing
from textclf_torch._core.formatting import shorten
from textclf_torch._core.imports import require
from textclf_torch.errors import InputError

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

    from textclf_torch.data.web import WebFile

_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_OBJECT_STORES = "s3", "gs", "gcs"
# Each read from a URL is a network request, so the buffer is large.
_BUFFER_BYTES = 1 << 22
# How long to retry a request to Google's storage. Arrow's default is 15 minutes, and it takes
# missing credentials for trouble that may pass.
_GOOGLE_SECONDS = 15


def is_url(name: Any) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def as_path(name: str | os.PathLike[str]) -> Path:
    """Return a `Path` for a local file, or for a URL a `RemotePath`, which acts like a `Path`."""
    if not is_url(name):
        return expand_home(name)
    if str(name).startswith("file://"):
        from urllib.request import url2pathname

        return expand_home(url2pathname(re.sub("^file://(localhost(?=/))?", "", str(name))))
    if str(name).startswith(("http://", "https://")):
        return cast(Path, WebPath(str(name)))
    return cast(Path, RemotePath.of(str(name)))


def fixed_part(pattern: str) -> str:
    """Return a glob's folders before its first wildcard: "in/x/" for "in/x/part-*/*.csv"."""
    start = _WILDCARD.split(pattern)[0]
    return start[: max(start.rfind("/"), start.rfind(os.sep)) + 1]


def is_stream(target: Path) -> bool:
    """Tell whether a path is a device, a pipe or an open descriptor such as /dev/stdout."""
    if isinstance(target, RemotePath):
        return False
    is_descriptor = target.is_symlink() and target.parts[1:2] in (("dev",), ("proc",))
    return is_descriptor or (target.exists() and not target.is_file())


@contextmanager
def drafting(target: Path, scratch_in: Path | None = None) -> Iterator[Path]:
    """Yield a temporary local path to write. On success, that file is moved to `target`.

    `target` may be a URL, to which the file is uploaded. A pipe or a device cannot be replaced, so
    it is yielded itself. `scratch_in` is the folder for a local target's temporary file.
    """
    try:
        if isinstance(target, RemotePath):
            with target.uploading() as draft:
                yield draft
        elif is_stream(target):
            yield target
        else:
            with replacing(target, scratch_in) as draft:
                yield draft
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        advice = "Choose another path."
        if isinstance(error, PermissionError) and os.name == "nt":
            advice = "Close it in any program that has it open, such as Excel, or choose another."
        raise InputError(f"Cannot write {target}: {reason}. {advice}") from None


class RemotePath:
    """A file or folder at a URL, with those methods of `pathlib.Path` that this package uses.

    `key` is its path within the Arrow file system `system`, such as "bucket/in/a.csv". `listed` is
    its `FileInfo` if a folder listing already gave that, so the server need not be asked again.
    """

    def __init__(
        self, system: "FileSystem", scheme: str, key: str, listed: "FileInfo | None" = None
    ) -> None:
        self._system = system
        self._scheme = scheme
        self._key = key
        self._listed = listed
        pure = PurePosixPath(key)
        self.name, self.stem, self.suffix = pure.name, pure.stem, pure.suffix

    @classmethod
    def of(cls, url: str) -> "RemotePath":
        import pyarrow.fs

        scheme, host, rest = _URL.findall(url)[0]
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        try:
            if scheme == "s3" and endpoint:
                system, key = pyarrow.fs.S3FileSystem(endpoint_override=endpoint), host + rest
            elif scheme in ("gs", "gcs"):
                emulator = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))
                options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=_GOOGLE_SECONDS)}
                if emulator.netloc:
                    options |= {"endpoint_override": emulator.netloc, "scheme": emulator.scheme}
                options["anonymous"] = host.startswith("anonymous@") or bool(emulator.netloc)
                system = pyarrow.fs.GcsFileSystem(**options)
                key = host.removeprefix("anonymous@") + rest
            elif scheme == "s3":
                system, bucket = pyarrow.fs.FileSystem.from_uri(f"{scheme}://{host}")
                key = bucket + rest
            else:
                other, key = require("fsspec", "remote").url_to_fs(url)
                system = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(other))
        except (ImportError, OSError, ValueError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot open {url}: {str(error).rstrip('.')}.") from None
        return cls(system, scheme, key.rstrip("/"))

    def __str__(self) -> str:
        return self._key if is_url(self._key) else f"{self._scheme}://{self._key}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self._system, self._scheme, f"{self._key}/{name}")

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self._system, self._scheme, self._key.rpartition("/")[0])

    def resolve(self) -> "RemotePath":
        return self

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._info().size)

    def etag(self) -> str | None:
        """Return the file's ETag, which changes with its content, or None if it has none."""
        with self.open(buffering=0) as file:
            headers = {name.lower(): value for name, value in file.metadata().items()}
        return headers["etag"].decode() if headers.get("etag") else None

    def open(self, mode: str = "rb", buffering: int = _BUFFER_BYTES) -> Any:
        assert mode == "rb", "A file is written through `uploading`."
        file = self._system.open_input_file(self._key)
        return io.BufferedReader(file, buffering) if buffering else file

    def read_bytes(self) -> bytes:
        with self.open(buffering=0) as file:
            return bytes(file.read())

    def replace(self, target: "RemotePath") -> None:
        self._system.move(self._key, target._key)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.is_file():
            self._system.delete_file(self._key)

    def fixed_folder(self) -> "RemotePath":
        """Return the folder that comes before this path's first wildcard."""
        return RemotePath(self._system, self._scheme, fixed_part(self._key).rstrip("/"))

    def matches(self) -> list["RemotePath"]:
        """Return the files that this path matches as a glob, in name order, but no hidden ones."""
        if not _WILDCARD.search(self._key):
            return []
        folder = fixed_part(self._key)
        pattern = self._key.removeprefix(folder)
        matching = re.compile(require("fsspec.utils", "remote").glob_translate(pattern)).match
        files = self.fixed_folder().files_below(recursive="/" in pattern or "**" in pattern)
        return [file for file in files if matching(file._key.removeprefix(folder))]

    def files_below(self, recursive: bool = True) -> list["RemotePath"]:
        """Return this folder's files in name order, but no hidden ones."""
        import pyarrow.fs

        selector = pyarrow.fs.FileSelector(self._key, allow_not_found=True, recursive=recursive)
        return [
            RemotePath(self._system, self._scheme, info.path, info)
            for info in sorted(self._system.get_file_info(selector), key=lambda info: info.path)
            if info.is_file and "/." not in info.path.removeprefix(self._key)
        ]

    @contextmanager
    def uploading(self) -> Iterator[Path]:
        """Yield a temporary local path to write. On success, upload that file here atomically."""
        with TemporaryDirectory(prefix="textclf-") as folder:
            draft = Path(folder, "draft")
            yield draft
            # An object store shows a file only once it is complete. Other systems need a rename.
            if self._scheme in _OBJECT_STORES:
                self._upload(draft)
                return
            self._system.create_dir(self.parent._key)
            hidden = self.parent / f".{self.name}.{uuid4().hex}.partial"
            try:
                hidden._upload(draft)
                hidden.replace(self)
            finally:
                with suppress(OSError, InputError):
                    hidden.unlink(missing_ok=True)

    def _upload(self, file: Path) -> None:
        import pyarrow.fs

        pyarrow.fs.copy_files(
            str(file),
            self._key,
            source_filesystem=pyarrow.fs.LocalFileSystem(),
            destination_filesystem=self._system,
            use_threads=False,
        )

    def _info(self) -> "FileInfo":
        try:
            return self._listed or self._system.get_file_info(self._key)
        except (OSError, ValueError) as error:
            reason = shorten(" ".join(str(error).split()).rstrip("."), 300)
            raise InputError(
                f"Cannot reach {self}: {reason}. Check the URL, the network and your credentials."
            ) from None


class WebPath(RemotePath):
    """A file on a web server, which can only be read. A query is not part of its name."""

    def __init__(self, url: str) -> None:
        self._url = self._key = url
        pure = PurePosixPath(unquote(urlsplit(url).path))
        self.name, self.stem, self.suffix = pure.name, pure.stem, pure.suffix

    def __truediv__(self, name: str) -> "WebPath":
        return WebPath(f"{self._url.partition('?')[0].rstrip('/')}/{name}")

    @property
    def parent(self) -> "WebPath":
        return WebPath(self._url.partition("?")[0].rpartition("/")[0])

    @cached_property
    def _file(self) -> "WebFile | None":
        from textclf_torch.data.web import look_up

        return look_up(self._url)

    def _found(self) -> "WebFile":
        if self._file is None:
            raise InputError(f"There is no file at {self}. Check the URL.")
        return self._file

    def is_file(self) -> bool:
        return self._file is not None

    exists = is_file

    def is_dir(self) -> bool:
        return False

    def stat(self) -> SimpleNamespace:
        size = self._found().size
        return SimpleNamespace(
            st_size=self._found().downloaded().stat().st_size if size is None else size
        )

    def etag(self) -> str | None:
        return self._found().etag

    def open(self, mode: str = "rb", buffering: int = _BUFFER_BYTES) -> Any:
        import pyarrow

        file = pyarrow.PythonFile(self._found().open(), "r")
        return io.BufferedReader(file, buffering) if buffering else file

    def fixed_folder(self) -> "WebPath":
        return WebPath(fixed_part(self._url).rstrip("/"))

    def matches(self) -> list[RemotePath]:
        """Return the files that a * matches among the links on the page of their folder."""
        from textclf_torch.data.web import file_system

        if "*" not in urlsplit(self._url).path:
            return []
        return list(map(WebPath, sorted(file_system().glob(self._url))))

    def uploading(self) -> Any:
        raise InputError(f"Cannot write to a web server, as {self} asks. Give a file or a bucket.")
