import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata


def events_of(folder):
    assert len(list((folder / "tensorboard").iterdir())) == 1
    return EventAccumulator(str(folder / "tensorboard")).Reload()


def hparams_of(events):
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: value.string_value for key, value in found.items()}


@pytest.fixture(scope="module")
def sweep(run, tmp_path_factory):
    settings = "optimizer=auto,adam", "penalty=l1", "trainer.epochs=5"
    return run("train", "-m", *settings, folder=tmp_path_factory.mktemp("sweep")).folder


@pytest.mark.parametrize("job", "01")
def test_tensorboards_reader_finds_the_curves(sweep, job):
    events = events_of(sweep / job)
    metrics, tags = json.loads((sweep / job / "metrics.json").read_text()), events.Tags()
    curves = {f"train/{name}" for name in ("loss", "learning_rate", "gradient_norm", "sparsity")}
    curves |= {f"validation/{name}" for name in ("loss", "accuracy", "macro_f1")}
    assert curves < set(tags["scalars"])
    assert (tags["histograms"], tags["images"]) == (["weights"], ["test/confusion_matrix"])
    assert len(events.Scalars("train/loss")) == metrics["fit"]["steps"]
    zeros = 1 - metrics["fit"]["nonzero_weights"] / (6 * metrics["data"]["features"])
    assert events.Scalars("train/sparsity")[-1].value == pytest.approx(zeros)
    (score,) = events.Scalars("score/test_accuracy")
    assert score.value == pytest.approx(metrics["test"]["accuracy"])


def test_all_runs_line_up_in_hparams(sweep, trained):
    auto, adam, single = (
        hparams_of(events_of(f)) for f in (sweep / "0", sweep / "1", trained.folder)
    )
    assert auto.keys() == adam.keys() == single.keys()
    assert auto.items() ^ adam.items() == {("optimizer", "auto"), ("optimizer", "adam")}
