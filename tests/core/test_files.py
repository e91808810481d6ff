import sys
from pathlib import Path

import pytest

from textclf_torch._core import files


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "old").write_text("old")
    return tmp_path / "model"


def replace(folder):
    with files.replacing(folder) as draft:
        draft.mkdir()
        (draft / "new").write_text("new")


def contents(folder):
    return sorted(path.name for path in folder.parent.rglob("*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs renameat2")
def test_a_folder_is_replaced_without_ever_being_moved_aside(model, monkeypatch):
    monkeypatch.delattr(Path, "rename")
    replace(model)
    assert contents(model) == ["model", "new"]


def test_a_folder_is_replaced_where_paths_cannot_be_swapped(model, monkeypatch):
    monkeypatch.setattr(files, "_exchange", lambda *_: False)
    replace(model)
    assert contents(model) == ["model", "new"]


def test_a_folder_that_was_moved_aside_comes_back_after_a_failure(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(files, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        replace(model)
    assert contents(model) == ["model", "old"]


def test_the_current_folder_can_be_replaced_and_stays_current(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with files.replacing(Path()) as draft:
        draft.mkdir()
        (draft / "new.txt").touch()
    assert Path("new.txt").exists()
