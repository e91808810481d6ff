"""Load 20 Newsgroups in its "bydate" split: 11,314 training posts and 7,532 test posts."""

import http.client
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from textclf_torch._core.files import expand_home
from textclf_torch.data.corpus import Corpus
from textclf_torch.data.open_files import unreadable
from textclf_torch.data.sources import PathLike
from textclf_torch.errors import InputError

_FOLDERS = {"20news-bydate-train": "train", "20news-bydate-test": "test"}
_QUOTE_STARTS = (">", "|", "In article", "Quoted from")
_QUOTE_CUES = ("writes in", "writes:", "wrote:", "says:", "said:")


class _Post(NamedTuple):
    subset: str
    group: str
    name: str
    text: str


def load_newsgroups(archive: PathLike | None = None, strip: bool = True) -> tuple[Corpus, Corpus]:
    """Return 20 Newsgroups as (train, test), ordered by group and file name.

    `archive` is a local 20news-bydate.tar.gz to use instead of scikit-learn's download. `strip`
    removes headers, footers and quotes as scikit-learn does, and keeps the posts left empty.
    """
    posts = sorted(_download() if archive is None else _unpack(expand_home(archive)))

    def corpus(subset: str) -> Corpus:
        chosen = [post for post in posts if post.subset == subset]
        if not chosen:
            raise InputError(
                f"{archive} has no posts under 20news-bydate-{subset}/. "
                "Set `archive=` to a copy of 20news-bydate.tar.gz."
            )
        texts = [strip_post(post.text) if strip else post.text for post in chosen]
        return Corpus(texts, [post.group for post in chosen])

    return corpus("train"), corpus("test")


def strip_post(post: str) -> str:
    """Remove a post's header, quoted lines and footer, as scikit-learn's `remove` option does.

    The footer is whatever follows the last line that is blank or made of dashes.
    """
    body = post.partition("\n\n")[2]
    lines = body.strip().split("\n")
    rules = (i for i in range(len(lines) - 1, 0, -1) if not lines[i].strip().strip("-"))
    footer = next(rules, None)
    lines = body.split("\n") if footer is None else lines[:footer]
    lines = [line for line in lines if not line.startswith(_QUOTE_STARTS)]
    for cue in _QUOTE_CUES:
        if cue in body:
            lines = [line for line in lines if cue not in line]
    return "\n".join(lines)


def _unpack(archive: Path) -> Iterator[_Post]:
    setting = f"`archive={str(archive)!r}`"
    fix = "Give the path of 20news-bydate.tar.gz."
    if not archive.is_file():
        raise InputError(f"{setting} is not a file. {fix}")
    try:
        # Members are read in the order they are stored, so the archive is inflated once.
        with tarfile.open(archive) as tar:
            for member in tar:
                folder, group, name = ["", "", *member.name.split("/")][-3:]
                if member.isfile() and folder in _FOLDERS and not name.startswith("."):
                    tar.fileobj.seek(member.offset_data)
                    text = tar.fileobj.read(member.size).decode("latin-1")
                    yield _Post(_FOLDERS[folder], group, name, text)
    except tarfile.TarError:
        raise InputError(f"{setting} is not a complete tar archive. {fix}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(archive, error, "`archive`") from None


def _download() -> Iterator[_Post]:
    from sklearn.datasets import fetch_20newsgroups

    for subset in _FOLDERS.values():
        try:
            bunch = fetch_20newsgroups(subset=subset, shuffle=False, n_retries=1)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(
                f"Could not download 20 Newsgroups ({error}). To work offline, get "
                "20news-bydate.tar.gz and set `archive=` to its path."
            ) from None
        for file, target, text in zip(bunch.filenames, bunch.target, bunch.data, strict=True):
            yield _Post(subset, bunch.target_names[target], PurePath(file).name, text)
