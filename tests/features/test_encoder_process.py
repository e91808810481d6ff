"""An encoder needs no home folder, and leaves the process's settings as they were."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from tests.devices.test_encoder import folder, texts, vectors  # noqa: F401
from textclf_torch._core.files import expand_home
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.encoder import source

pytestmark = pytest.mark.slow

# ruff: noqa: F811


@pytest.fixture
def no_home(monkeypatch):
    """As in a container that runs under a user id with no name."""
    monkeypatch.setattr(os.path, "expanduser", os.fspath)
    for name in "TEXTCLF_CACHE", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)


def test_with_no_home_vectors_are_computed_and_not_cached(folder, texts, monkeypatch, no_home):
    expected = vectors(folder, texts, "cpu")
    monkeypatch.delenv("TEXTCLF_CACHE_MEGABYTES")
    with pytest.warns(DataWarning, match="no home folder.*TEXTCLF_CACHE"):
        assert (vectors(folder, texts, "cpu") == expected).all()


@pytest.mark.parametrize("usual", ["~/.cache/hub", "a_file/hub"])
def test_downloads_go_to_a_temporary_folder_if_the_usual_cannot_be_made(
    tmp_path, monkeypatch, no_home, usual
):
    monkeypatch.chdir(tmp_path)
    Path("a_file").touch()
    with pytest.warns(DataWarning, match="HF_HOME"):
        assert source._download_folder.__wrapped__(usual).is_dir()
    assert os.listdir() == ["a_file"]


def test_a_path_in_a_missing_home_is_refused_and_other_tildes_are_names(no_home):
    with pytest.raises(InputError, match=r"(?=.*~/encoder)(?=.*home)"):
        source.locate("~/encoder", None)
    assert expand_home("~draft.csv") == Path("~draft.csv")


@pytest.mark.parametrize("hub_bars", [True, False])
def test_loading_leaves_progress_bars_and_random_numbers_alone(folder, texts, hub_bars):
    # Without its pooler, the model is given a random one when it loads.
    transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).save_pretrained(folder)
    transformers.logging.enable_progress_bar()
    if not hub_bars:
        huggingface_hub.utils.disable_progress_bars()
    state = torch.get_rng_state()
    vectors(folder, texts, "cpu")
    assert transformers.logging.is_progress_bar_enabled()
    assert huggingface_hub.utils.are_progress_bars_disabled() != hub_bars
    assert torch.equal(torch.get_rng_state(), state)
    huggingface_hub.utils.enable_progress_bars()


def test_a_hub_model_is_found_before_anything_else_has_imported_the_hubs_constants():
    script = "from textclf_torch.features.encoder import source; source.locate('small', None)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
