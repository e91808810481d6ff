import json
import os
import shlex
from pathlib import Path

import pytest

from textclf_torch import TextClassifier
from textclf_torch.features.ngrams import featurizer
from textclf_torch.runs.rows import dataset

SIZES = "features.max_features=5,2000"


@pytest.fixture(scope="module")
def swept(run, sample, files, write_csv, tmp_path_factory):
    """A sweep whose test labels are a poor model's answers, so that the test set favours it."""
    texts, labels = zip(*sample[:220], strict=True)
    poor = TextClassifier().set_params(features__max_features=5).fit(texts, labels)
    unseen = [text for text, _ in sample[220:]]
    folder = tmp_path_factory.mktemp("sweep")
    test = write_csv(folder / "test.csv", zip(unseen, poor.predict(unseen), strict=True))
    sources = f"data.train={files}/train.csv", f"data.test={test}"
    settings = SIZES, "sweep.metric=accuracy", "report.tensorboard=false"
    return run("train", "-m", *sources, *settings, folder=folder)


@pytest.mark.slow
def test_jobs_are_ranked_by_validation_never_by_test_score(swept):
    first, second = swept.table("summary.csv")
    assert (first["rank"], first["features.max_features"]) == ("1", "2000")
    assert first["ranked_by"] == "validation_accuracy"
    assert float(first["score"]) > float(second["score"])
    assert float(first["test_accuracy"]) < float(second["test_accuracy"])
    job = json.loads(swept.read("1/metrics.json"))
    assert job["validation"]["accuracy"] == float(first["score"])
    assert job["data"]["validation_rows"] == 44
    assert swept.err.count("data.validation_size=0.2") == 1
    assert not list(swept.folder.rglob(".*"))


def test_the_best_overrides_can_be_pasted(run, swept):
    printed = swept.out.partition("Its overrides: ")[2].splitlines()[0]
    overrides = shlex.split(printed.replace(os.sep, "/"))
    assert run("train", *overrides, folder="best").metrics["data"]["features"] > 1000


def test_a_sweep_stands_for_its_jobs_in_compare_but_not_in_predict(run, swept):
    assert f"{swept.folder / '0'} is better" in run("compare", f"runs={swept.folder}").out
    assert "sweep" in run("predict", f"model={swept.folder}", status=1).err


def test_cross_validation_ranks_when_it_is_set(train):
    rows = train("-m", SIZES, "cv.folds=2", "sweep.metric=macro_f1").table("summary.csv")
    assert [(row["job"], row["score"]) for row in rows] == [
        (job, row["cv_macro_f1"]) for job, row in zip("10", rows, strict=True)
    ]
    assert "validation_accuracy" not in rows[0]


@pytest.mark.slow
def test_every_failed_job_is_reported_and_the_rest_are_kept(train):
    result = train("-m", "features.min_df=999,1,-1", status=1)
    rows = result.table("summary.csv")
    assert [row["job"] + row["status"] for row in rows] == ["1ok", "0failed", "2failed"]
    for part in "Job 0 failed", "min_df", "Job 2 failed", "2 of 3":
        assert part in result.err
    assert "Best: job 1" in result.out
    assert {path.name for path in result.folder.iterdir() if path.is_dir()} == {"1", "best"}


@pytest.mark.slow
def test_jobs_read_and_count_once_and_equal_single_runs(train, monkeypatch):
    reads, counts, read_corpus, count = [], [], dataset.read_corpus, featurizer.count

    def reading(path, *arguments, **options):
        reads.append(path)
        return read_corpus(path, *arguments, **options)

    monkeypatch.setattr(dataset, "read_corpus", reading)
    monkeypatch.setattr(featurizer, "count", lambda m, t: counts.append(len(t)) or count(m, t))
    result = train("-m", "penalty.C=1,5", "features.min_df=1,2", "sweep.refit=false")
    assert len(reads) == 1 and sorted(counts) == [176, 220, 704]
    alone = train("penalty.C=5", "features.min_df=2", "data.validation_size=0.2")
    # A sweep scores its cached counts, which rounds differently in the last digit.
    for row, other in zip(
        result.table("3/predictions.csv"), alone.table("predictions.csv"), strict=True
    ):
        assert float(row.pop("confidence")) == pytest.approx(
            float(other.pop("confidence")), abs=2e-6
        )
        assert row == other


def test_sweeping_the_rows_themselves_ranks_each_file_apart(train, sample, write_csv):
    write_csv("à (1).csv", sample[:150])
    write_csv("b.csv", sample[150:])
    result = train("-m", "data.train=à (1).csv,b.csv")
    assert "ranked separately" in result.out
    assert {row["data.train"] for row in result.table("summary.csv")} == {"à (1).csv", "b.csv"}


@pytest.mark.slow
def test_the_joblib_launcher_gives_the_same_ranking(train, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    parallel, serial = (
        [(row["job"], row["score"]) for row in train("-m", SIZES, *more).table("summary.csv")]
        for more in (launcher, ())
    )
    assert parallel == serial and len(serial) == 2


@pytest.mark.slow
def test_jobs_that_are_scored_on_different_rows_are_ranked_apart(train, sample, write_csv):
    rows = [(*row, "uk" if n % 2 else "fr") for n, row in enumerate(sample)]
    write_csv("sites.csv", rows, ("text", "label", "site"))
    swept = train("-m", "data.train=sites.csv", "+data.where.site=uk,fr", "penalty.C=1,10")
    assert [row["rank"] for row in swept.table("summary.csv")] == ["1", "2", "1", "2"]
