"""Files at a URL. Arrow's own file systems open s3:// and gs://, and fsspec opens the others."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.imports import require
from textclf_torch.errors import InputError

_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")
_OBJECT_STORES = "s3", "gs", "gcs"
# Each read from a URL is a request, so it should be large.
_BUFFER_BYTES = 1 << 22


def is_url(name: Any) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def as_path(name: str | os.PathLike[str]) -> Path:
    """Return a local path, or for a URL an object that readers and writers can use as one."""
    if not is_url(name) or str(name).startswith("file://"):
        return expand_home(os.fspath(name).removeprefix("file://"))
    return cast(Path, RemotePath.of(str(name)))


def fixed_part(pattern: str) -> str:
    """Return the folder of a pattern that comes before its first wildcard."""
    start = _WILDCARD.split(pattern)[0]
    return start[: max(start.rfind("/"), start.rfind(os.sep)) + 1]


class RemotePath:
    """The part of `Path` that this package needs. `key` is the path in an Arrow file system."""

    def __init__(self, system: Any, scheme: str, key: str, listed: Any = None) -> None:
        self._system, self._scheme, self._key, self._listed = system, scheme, key, listed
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

    def resolve(self) -> "RemotePath":
        return self

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def stat(self) -> SimpleNamespace:
        info = self._info()
        # A listing may have fractions of a second that a single file's headers lack.
        return SimpleNamespace(st_size=info.size, st_mtime_ns=(info.mtime_ns or 0) // 10**9 * 10**9)

    def open(self, mode: str = "rb", buffering: int = _BUFFER_BYTES) -> Any:
        assert mode == "rb", "A file is written through `uploading`."
        file = self._system.open_input_file(self._key)
        return io.BufferedReader(file, buffering) if buffering else file

    def read_bytes(self) -> bytes:
        with self.open(buffering=0) as file:
            return bytes(file.read())

    def replace(self, target: "RemotePath") -> None:
        self._system.move(self._key, target._key)

    def unlink(self) -> None:
        self._system.delete_file(self._key)

    def matches(self) -> list["RemotePath"]:
        """Return the files that this path matches as a glob, in name order, but no hidden ones."""
        import pyarrow.fs

        if not _WILDCARD.search(self._key):
            return []
        folder = fixed_part(self._key)
        pattern = self._key.removeprefix(folder)
        matching = re.compile(require("fsspec.utils", "remote").glob_translate(pattern)).match
        deep = "/" in pattern or "**" in pattern
        selector = pyarrow.fs.FileSelector(folder.rstrip("/"), allow_not_found=True, recursive=deep)
        infos = {one.path.removeprefix(folder): one for one in self._system.get_file_info(selector)}
        return [
            RemotePath(self._system, self._scheme, info.path, info)
            for name, info in sorted(infos.items())
            if info.is_file and matching(name) and "/." not in f"/{name}"
        ]

    def upload(self, file: Path) -> None:
        """Copy a local file here. An object store shows it only once it is complete."""
        import pyarrow.fs

        if self._scheme not in _OBJECT_STORES:
            self._system.create_dir(self._key.rpartition("/")[0])
        pyarrow.fs.copy_files(
            str(file),
            self._key,
            source_filesystem=pyarrow.fs.LocalFileSystem(),
            destination_filesystem=self._system,
            use_threads=False,
        )

    @contextmanager
    def uploading(self) -> Iterator[Path]:
        """Yield a temporary path, whose file is uploaded on success."""
        with TemporaryDirectory(prefix="textclf-") as folder:
            yield (draft := Path(folder, "draft"))
            self.upload(draft)

    def _info(self) -> Any:
        try:
            return self._listed or self._system.get_file_info(self._key)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach {self}: {str(error).rstrip('.')}.") from None
