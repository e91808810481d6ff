"""Read and write files at a URL in the same way as local files.

`as_path` turns a URL into a `RemotePath`, and `drafting` writes to either kind of path atomically.
Arrow's own file systems open s3:// and gs:// URLs, and fsspec opens the others.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

from textclf_torch._core.files import expand_home, replacing
from textclf_torch._core.imports import require
from textclf_torch.errors import InputError

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_OBJECT_STORES = "s3", "gs", "gcs"
# Each read from a URL is a network request, so the buffer is large.
_BUFFER_BYTES = 1 << 22


def is_url(name: Any) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def as_path(name: str | os.PathLike[str]) -> Path:
    """Return a `Path` for a local file, or for a URL a `RemotePath`, which acts like a `Path`."""
    if not is_url(name) or str(name).startswith("file://"):
        return expand_home(os.fspath(name).removeprefix("file://"))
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
        raise InputError(f"Cannot write {target}: {reason}. Choose another path.") from None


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
            elif scheme in _OBJECT_STORES:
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
            raise InputError(f"Cannot reach {self}: {str(error).rstrip('.')}.") from None
