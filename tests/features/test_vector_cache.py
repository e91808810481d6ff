import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from textclf_torch.errors import DataWarning
from textclf_torch.features.encoder.encoding import VectorCache

KILLED_WHILE_WRITING = """
import os
from textclf_torch.features.encoder.encoding import VectorCache

class Entries(dict):
    def items(self):
        yield from ((b"half %d" % n, bytes(3000)) for n in range(3000))
        os._exit(9)

VectorCache().write(Entries())
"""


@pytest.fixture(autouse=True)
def _new_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path / "cache"))


def entries(start, stop):
    return {b"%d" % n: b"%3000d" % n for n in range(start, stop)}


def test_the_file_keeps_to_its_limit_and_the_oldest_entries_are_evicted(monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "1")
    cache = VectorCache()
    for start in range(0, 1000, 100):
        cache.write(entries(start, start + 100))
        assert cache.file.stat().st_size <= 1e6
    assert cache.read([*entries(0, 500), *entries(800, 1000)]) == entries(800, 1000)


def test_a_limit_of_zero_writes_nothing(monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "0")
    (cache := VectorCache()).write(entries(0, 1))
    assert not cache.read([b"0"]) and not cache.file.parent.exists()


@pytest.mark.slow
def test_a_kill_loses_only_the_entries_being_written():
    VectorCache().write(entries(0, 10))
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == 9
    assert VectorCache().read([b"half 0", *entries(0, 10)]) == entries(0, 10)


@pytest.mark.filterwarnings("error")
def test_concurrent_writers_lose_nothing():
    def write(first):
        for start in range(first, 400, 40):
            VectorCache().write(entries(start, start + 20))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 40, 10)))
    assert VectorCache().read(list(entries(0, 400))) == entries(0, 400)


def test_a_damaged_cache_is_ignored_with_a_warning():
    (cache := VectorCache()).file.parent.mkdir()
    cache.file.write_bytes(b"not a database" * 100)
    with pytest.warns(DataWarning, match="vectors.sqlite.*TEXTCLF_CACHE"):
        assert cache.read([b"0"]) == {}
