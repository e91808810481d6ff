import json

import numpy as np
import pytest
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import backend_context, metadata


def events_of(folder):
    assert len(list((folder / "tensorboard").iterdir())) == 1
    return EventAccumulator(str(folder / "tensorboard")).Reload()


def hparams_of(events):
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: value.string_value for key, value in hparams.items()}


@pytest.fixture(scope="module")
def sweep(run, tmp_path_factory):
    settings = "optimizer=auto,adam", "penalty=l1", "trainer.epochs=5"
    return run("train", "-m", *settings, folder=tmp_path_factory.mktemp("sweep")).folder


@pytest.mark.slow
@pytest.mark.parametrize("job", "01")
def test_tensorboards_reader_finds_the_curves(sweep, job):
    events = events_of(sweep / job)
    metrics, tags = json.loads((sweep / job / "metrics.json").read_text("utf-8")), events.Tags()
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


def opening_columns(folder):
    """Return the settings and the scalars in the order that the HParams tab is given them."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    backend, ctx = (
        backend_context.Context(TBContext(data_provider=provider)),
        context.RequestContext(),
    )
    experiment = backend.experiment_from_metadata(
        ctx, "", True, backend.hparams_metadata(ctx, ""), []
    )
    settings = {info.name: info.differs for info in experiment.hparam_infos}
    return settings, [info.name.tag for info in experiment.metric_infos]


def test_hparams_open_on_what_a_sweep_varies(sweep):
    settings, scalars = opening_columns(sweep)
    # The winner's refit, in best/, has no validation rows.
    assert dict(list(settings.items())[:2]) == {"data.validation_size": True, "optimizer": True}
    assert sum(settings.values()) == 2
    assert all(tag.startswith("score/") for tag in scalars[:5])


@pytest.fixture(scope="module")
def separate(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("separate")
    for name, setting in {"auto": "model=auto", "folds": "cv.folds=3"}.items():
        run("train", setting, "report.tensorboard=true", folder=folder / name)
    return folder


@pytest.mark.slow
def test_hparams_open_on_what_separate_runs_differ_in(separate):
    settings, scalars = opening_columns(separate)
    assert list(settings)[:3] == ["cv.folds", "features.weighting", "model"]
    assert sum(settings.values()) == 3 and all(tag.startswith("score/") for tag in scalars[:5])


def test_each_fold_of_cross_validation_is_a_step(separate):
    folds = json.loads((separate / "folds/metrics.json").read_text("utf-8"))["cv"]["folds"]
    points = events_of(separate / "folds").Scalars("score_by_fold/macro_f1")
    assert [point.step for point in points] == [1, 2, 3]
    assert [point.value for point in points] == pytest.approx([fold["macro_f1"] for fold in folds])


def test_the_blend_and_each_member_have_folds_that_average_to_their_scores(separate):
    search = json.loads((separate / "auto/metrics.json").read_text("utf-8"))["search"]
    logs = separate / "auto/tensorboard"
    members = [tried for tried in search["tried"] if tried["stage"] == "blend"]
    folders = sorted(filter(lambda path: path.is_dir(), logs.iterdir()))
    assert [path.name[3:] for path in folders] == [
        f"{member['model']} on {member['features']}" for member in members
    ]
    for folder, overall in zip([logs, *folders], [search["cv"], *members], strict=True):
        events = EventAccumulator(str(folder)).Reload()
        for key in "accuracy", "log_loss":
            values = [point.value for point in events.Scalars(f"search_by_fold/{key}")]
            mean = np.average(values, weights=search["folds"]["rows"])
            assert len(set(values)) > 1 and mean == pytest.approx(overall[key], rel=1e-5)
    events = EventAccumulator(str(logs)).Reload()
    table = events.Tensors("search/text_summary")[0].tensor_proto.string_val[0].decode()
    assert all(
        f"| {member['model']} |" in table and f"{member['share']:.4f}" in table
        for member in members
    )
