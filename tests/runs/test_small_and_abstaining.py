import pytest


@pytest.fixture(scope="module")
def sources(files):
    return f"data.train={files}/train.csv", f"data.test={files}/test.csv"


def size_of(result):
    return sum(file.stat().st_size for file in (result.folder / "model").iterdir())


def test_a_run_scores_the_small_model_and_says_what_the_limit_cost(run, train, trained, sources):
    result = train(*sources, "model.max_megabytes=0.006")
    size, test = result.metrics["size"], result.metrics["test"]
    assert 5400 < size_of(result) == round(size["megabytes"] * 1e6) <= 6000
    before = trained.metrics["test"]["accuracy"]
    assert size["unlimited"]["test"]["accuracy"] == before != test["accuracy"]
    assert f"accuracy {before:.3f} to {test['accuracy']:.3f}" in result.out
    assert "Cost of pruning" in result.read("report.html")
    again = run("evaluate", f"model={result.folder}", sources[1], folder="again")
    assert again.metrics["test"]["log_loss"] == test["log_loss"]
    inside = f"model={result.folder}", "input=-", f"output={result.folder}/model/out.csv"
    assert "out.csv" in run("predict", *inside, status=1).err


def test_a_small_tagger_reports_precision_at_k(train, tagged, files):
    result = train(
        f"data.train={files}/tags.csv", "data.label_separator=|", "model.max_megabytes=0.006"
    )
    assert size_of(result) <= 6000
    for key, value in result.metrics["size"]["unlimited"]["test"].items():
        assert value == tagged.metrics["test"][key]
    for k in 1, 3, 5:
        assert 0 < result.metrics["test"][f"precision_at_{k}"] < 1
        assert f"precision at {k}" in result.out and f"precision at {k}" in result.read(
            "report.html"
        )


def test_the_columns_names_count_towards_the_size(train, sample, write_csv):
    file = write_csv("rows.csv", sample, ("é" * 200, "label"))
    options = f"data.train={file}", f"data.text={'é' * 200}", "data.test_size=0"
    result = train(*options, "model.max_megabytes=0.006")
    assert size_of(result) <= 6000 and "no test or validation rows" in result.out


def test_a_stream_holds_out_rows_to_tune_on(train, sources):
    options = "data.streaming=true", "model.max_megabytes=0.008", "decision.target_accuracy=0.9"
    result = train(*sources, *options, "features.n_buckets=65536")
    assert size_of(result) <= 8000 and result.metrics["data"]["validation_rows"]
    assert result.metrics["test"]["answered"]["rows"] < 80 and "Cost of pruning" in result.out


def test_predict_obeys_the_level_that_the_run_reports(run, train, sources, files, sample):
    result = train(
        *sources, "model=svm", "decision.calibrate=true", "decision.target_accuracy=0.85"
    )
    answered, request = result.metrics["test"]["answered"], (f"model={result.folder}",)
    assert answered["min_confidence"] == result.metrics["min_confidence"]
    predicted = run("predict", *request, f"input={files}/test.csv")
    pairs = zip(predicted.rows, sample[220:], strict=True)
    right = [row["predicted"] == label for row, (_, label) in pairs if row["predicted"]]
    assert (len(right), sum(right) / len(right)) == (answered["rows"], answered["accuracy"])
    assert f"{80 - len(right)} of 80" in predicted.err
    assert f"{len(right)} test rows" in result.out
    every = run("predict", *request, f"input={files}/test.csv", "min_confidence=0")
    assert all(row["predicted"] for row in every.rows)
