import bz2
import gzip
import lzma
from pathlib import Path

import pyarrow as pa
import pytest

from textclf_torch import runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import InputError

CODECS = {
    "gz": (gzip.compress, gzip.decompress),
    "bz2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zst": (
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: pa.input_stream(pa.py_buffer(data), "zstd").read(),
    ),
}
CODECS["zstd"] = CODECS["zst"]
FORMATS = {
    "csv": ("text,label\n", "late {0},a\nfee {0},b\n"),
    "jsonl": ("", '{{"text": "late {0}", "label": "a"}}\n{{"text": "fee {0}", "label": "b"}}\n'),
    "txt": ("", "__label__a late {0}\n__label__b fee {0}\n"),
}
pytestmark = pytest.mark.parametrize("suffix", CODECS)


def frames(suffix, kind):
    """Return two frames, which part in the middle of a row."""
    header, rows = FORMATS[kind]
    data = (header + "".join(map(rows.format, range(300)))).encode()
    return [CODECS[suffix][0](part) for part in (data[:4001], data[4001:])]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_every_frame_is_read(suffix, kind, trained):
    Path(name := f"a.{kind}.{suffix.upper()}").write_bytes(b"".join(frames(suffix, kind)))
    corpus = read_corpus(name, ReadOptions(), training=True)
    assert corpus.texts == [f"{word} {n}" for n in range(300) for word in ("late", "fee")]
    assert runs.predict(trained.folder, name, "out.csv").rows == 600


def test_an_empty_frame_or_padding_hides_no_later_frame(suffix):
    first, second = frames(suffix, "jsonl")
    gap = CODECS[suffix][0](b"") + bytes(8 * (suffix == "xz"))
    Path(name := f"a.jsonl.{suffix}").write_bytes(first + gap + second)
    assert len(read_corpus(name, ReadOptions(), training=True)) == 600


def test_a_later_frame_that_is_damaged_from_its_start_is_refused(suffix):
    whole = CODECS[suffix][0](b'{"text": "late", "label": "a"}\n{"text": "fee", "label": "b"}\n')
    Path(name := f"a.jsonl.{suffix}").write_bytes(whole + b"\x55" + whole[1:])
    with pytest.raises(InputError, match=name):
        read_corpus(name, ReadOptions(), training=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_cut_or_misnamed_file_is_refused(suffix, kind, trained):
    first, second = frames(suffix, kind)
    for content in first[:-1], first + second[:3], first + second[:-1], b"text,label\nlate,a\n":
        Path(name := f"a.{kind}.{suffix}").write_bytes(content)
        with pytest.raises(InputError, match=name):
            runs.predict(trained.folder, name, "out.csv")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl"])
def test_a_compressed_output_holds_the_plain_one(suffix, kind, trained, files):
    written = []
    for name in f"out.{kind}", f"out.{kind}.{suffix}", f"out.{kind}.{suffix}":
        runs.predict(trained.folder, files / "test.csv", name, keep_columns=True)
        written.append(Path(name).read_bytes())
    assert CODECS[suffix][1](written[1]) == written[0] and written[1] == written[2]


def test_a_damaged_output_is_noticed(suffix, trained, files):
    runs.predict(trained.folder, files / "test.csv", name := f"out.csv.{suffix}", keep_columns=True)
    whole = Path(name).read_bytes()
    for place in range(len(whole) // 2, len(whole) - 20, 97):
        Path(name).write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError):
            read_corpus(name, ReadOptions(), training=True)


def test_a_format_with_its_own_compression_takes_no_other(suffix, trained, files):
    with pytest.raises(InputError, match=f"parquet.{suffix}"):
        runs.predict(trained.folder, files / "test.csv", f"out.parquet.{suffix}")
