import doctest
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from textclf_torch import BatchScorer, runs
from textclf_torch.errors import InputError
from textclf_torch.model import storage
from textclf_torch.runs.prediction import scorer as scorer_module


@pytest.fixture
def table(sample):
    texts = [text for text, _ in sample[220:]] + [None, "cafe\u0301\r\n"]
    table = pa.table({"id": range(len(texts)), "text": texts, "confidence": [1] * len(texts)})
    pq.write_table(table, "in.parquet")
    return table


@pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")
@pytest.mark.parametrize(
    "settings",
    [{}, {"keep": "billing"}, {"min_confidence": 0.7, "top_k": 2, "probabilities": True}],
)
@pytest.mark.parametrize("model", ["trained", "tagged"])
def test_it_gives_the_commands_table(request, model, table, settings):
    folder = request.getfixturevalue(model).folder
    runs.predict(folder, "in.parquet", "out.parquet", keep_columns=True, **settings)
    expected, scorer = pq.read_table("out.parquet"), BatchScorer(folder, **settings)
    assert scorer(table).equals(expected) and scorer.output_schema(table.schema) == expected.schema
    # Spark passes an iterator of batches, some of which may be empty.
    batches = [*table.to_batches(9), table.to_batches()[0][:0]]
    assert pa.Table.from_batches(scorer(iter(batches))).equals(expected)


def test_the_pickle_is_small_and_a_process_loads_the_model_once(trained, table, monkeypatch):
    loads, load = [], storage.load
    monkeypatch.setattr(storage, "load", lambda folder: loads.append(folder) or load(folder))
    scorer_module._load.cache_clear()
    scorer = BatchScorer(trained.folder)
    expected, pickled = scorer(table), pickle.dumps(scorer)
    assert all(pickle.loads(pickled)(table).equals(expected) for _ in range(3))
    assert len(pickled) < 5000 and len(loads) == 1


def test_it_reads_the_columns_of_training(train, sample, write_csv):
    rows = [(text, label, len(text)) for text, label in sample]
    write_csv("rows.csv", rows, ("body", "label", "size"))
    folder = train("data.train=rows.csv", "data.text=body", "data.numeric=[size]").folder
    runs.predict(folder, "rows.csv", "out.parquet")
    table, expected = pa.table(pd.read_csv("rows.csv")), pq.read_table("out.parquet")
    assert BatchScorer(folder)(table).select(expected.column_names).equals(expected)
    renamed = table.rename_columns(["other", "label", "size"])
    assert BatchScorer(folder, text="other")(renamed)["confidence"].equals(expected["confidence"])
    with pytest.raises(InputError, match='"text"'):
        BatchScorer(folder)(renamed)


def test_mistakes_name_their_fix(trained, tagged, table):
    with pytest.raises(InputError, match="nowhere"):
        BatchScorer("nowhere")
    for batch in table.to_pandas(), table.to_pydict():
        with pytest.raises(InputError, match="batch_format"):
            BatchScorer(trained.folder)(batch)
    scorer = BatchScorer(shutil.copytree(trained.folder / "model", "model"))
    shutil.copytree(tagged.folder / "model", "model", dirs_exist_ok=True)
    with pytest.raises(InputError, match="every worker"):
        scorer(table)


def test_the_docstrings_examples_run(trained):
    shutil.copytree(trained.folder / "model", "outputs/tickets")
    assert tuple(doctest.testmod(scorer_module)) == (0, 5)


ON_RAY = """
import json, pathlib, sys
import ray
from textclf_torch import BatchScorer

ray.init(
    "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100_000_000,
    _node_ip_address="127.0.0.1", _temp_dir=sys.argv[2],
)
scorer = BatchScorer(sys.argv[1], keep="billing")
rows = ray.data.read_parquet(str(pathlib.Path("in.parquet").resolve()))
labelled = rows.map_batches(scorer, batch_format="pyarrow", batch_size=16).take_all()
pathlib.Path("rows.json").write_text(json.dumps(labelled))
ray.shutdown()
"""


@pytest.mark.slow
def test_it_runs_on_ray_data(trained, table, tmp_path):
    pytest.importorskip("ray")
    # Without this file Ray asks the clouds' metadata addresses, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # Ray's sockets need a shorter path than pytest's.
    with TemporaryDirectory(ignore_cleanup_errors=True) as short:
        command = [sys.executable, "-c", ON_RAY, trained.folder, short]
        done = subprocess.run(command, env=environment, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()
    rows = sorted(json.loads(Path("rows.json").read_text("utf-8")), key=lambda row: row["id"])
    assert rows and rows == BatchScorer(trained.folder, keep="billing")(table).to_pylist()
