"""`BatchScorer` on a real local Spark. These skip unless pyspark and Java are installed."""

import sys

import pytest

from textclf_torch import BatchScorer, load
from textclf_torch.errors import InputError


def test_a_schema_of_another_kind_is_refused(trained):
    with pytest.raises(InputError, match="schema"):
        BatchScorer(trained.folder).output_schema(["text"])


@pytest.mark.slow
def test_the_documented_example_labels_a_spark_frame(trained, tagged, sample, monkeypatch):
    sql = pytest.importorskip("pyspark.sql")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    spark = sql.SparkSession.builder.master("local[2]").config("spark.ui.enabled", False)
    texts = [text for text, _ in sample]
    with spark.getOrCreate() as session:
        frame = session.createDataFrame(
            [(n, text, 0.5) for n, text in enumerate(texts)],
            "id int, text string, confidence double",
        )
        frame = frame.withColumn("seen", sql.functions.current_timestamp())
        for run, keep in (trained, None), (trained, "billing"), (tagged, None):
            scorer = BatchScorer(run.folder, keep=keep)
            rows = frame.mapInArrow(scorer, scorer.output_schema(frame.schema)).sort("id").collect()
            expected = list(load(run.folder).predict(texts))
            assert [row.predicted for row in rows] == [p for p in expected if keep in (None, p)]
            assert {row.input_confidence for row in rows} == {0.5}
