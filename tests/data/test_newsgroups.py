import io
import tarfile
from urllib.error import URLError

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import _twenty_newsgroups as reference
from sklearn.datasets import load_files

from textclf_torch.data.newsgroups import load_newsgroups, strip_post
from textclf_torch.errors import InputError

PIECES = ["\n", "\n\n", "--", " ", "a", ">", "|", "In article", "Quoted from", "said:", "\r"]


def sklearn_strip(post):
    body = reference.strip_newsgroup_footer(reference.strip_newsgroup_header(post))
    return reference.strip_newsgroup_quoting(body)


@pytest.fixture
def small_archive(tmp_path):
    path = tmp_path / "news.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        for name in ["test/b/1", "train/b/9", "train/a/2", "train/a/10"]:
            content = f"From: x\n\ncafé {name}\n> quoted\n--\nsignature".encode("latin-1")
            member = tarfile.TarInfo(f"20news-bydate-{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_stripping_matches_sklearn(post):
    assert strip_post(post) == sklearn_strip(post)


@pytest.mark.slow
def test_real_archive_keeps_every_post_and_strips_as_sklearn(shared_data):
    archive = shared_data / "newsgroups" / "20news-bydate.tar.gz"
    raw, stripped = load_newsgroups(archive, strip=False), load_newsgroups(archive)
    assert [len(part) for part in stripped] == [11_314, 7_532]
    for before, after in zip(raw, stripped, strict=True):
        assert len(set(after.labels)) == 20
        assert after.texts == [sklearn_strip(post) for post in before.texts]


def test_download_and_archive_give_the_same_rows(small_archive, tmp_path, monkeypatch):
    with tarfile.open(small_archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.setattr(
        "sklearn.datasets.fetch_20newsgroups",
        lambda subset, **_: load_files(tmp_path / f"20news-bydate-{subset}", encoding="latin1"),
    )
    train, test = load_newsgroups(small_archive)
    assert train.texts == ["café train/a/10", "café train/a/2", "café train/b/9"]
    assert load_newsgroups() == (train, test)


def test_offline_error_names_the_archive_setting(monkeypatch):
    def offline(**_):
        raise URLError("no route")

    monkeypatch.setattr("sklearn.datasets.fetch_20newsgroups", offline)
    with pytest.raises(InputError, match=r"`archive="):
        load_newsgroups()


@pytest.mark.parametrize("share", [0, 0.5, 0.8])
def test_cut_archive_is_refused(share, small_archive):
    content = small_archive.read_bytes()
    small_archive.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"`archive"):
        load_newsgroups(small_archive)
