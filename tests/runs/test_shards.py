"""`predict` with a folder as its output, and as a filter."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.commands import parse_csv
from tests.fixtures.processes import LOOPBACK, PATIENCE
from textclf_torch import load, runs
from textclf_torch.errors import DataWarning, InputError

PARCEL, FEE = "Where is my parcel?", "I was charged twice"
OURS = ["predicted", "confidence", "no_known_feature"]


def write(name, texts=(PARCEL, FEE)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def outputs(folder="out"):
    return sorted(name for name in contents(folder) if name[0] != ".")


@pytest.fixture
def predict(run, trained):
    write("in/x/a.jsonl")
    write("in/y/a.jsonl", [FEE])

    def predict(*overrides, status=0):
        request = f"model={trained.folder}", "input=in/*/*.jsonl", "output=out/"
        return run("predict", *request, *overrides, status=status).err.replace(os.sep, "/")

    return predict


def test_each_shard_gets_the_output_that_it_would_get_alone(trained):
    write("in/x/a.json.gz")
    write("in/y/a.json.gz", [FEE])
    pq.write_table(pa.table({"text": [PARCEL]}), "in/b.parquet")
    for name in "c.txt", "d.tsv", "_SUCCESS", ".hidden":
        Path("in", name).write_text(f"text\n{FEE}\n")
    counts = runs.predict(trained.folder, "in", "out/")
    names = {"b.parquet": "b.parquet", "c.txt.csv": "c.txt", "d.tsv": "d.tsv"}
    names |= {f"{part}/a.json.gz": f"{part}/a.json.gz" for part in "xy"}
    assert outputs() == list(names) and (counts.rows, counts.shards) == (7, 5)
    for output, source in names.items():
        alone = output.replace(".json.", ".jsonl.")
        runs.predict(trained.folder, f"in/{source}", f"alone/{alone}")
        assert contents("alone")[alone] == contents("out")[output]


@pytest.mark.slow
def test_a_second_run_does_only_what_changed(predict, tagged):
    assert "3 rows from 2 shards" in predict()
    messages = predict("trainer.device=cpu")
    assert "Skipped 2" in messages and "Wrote" not in messages
    write("in/z/new.jsonl")
    write("in/y/a.jsonl", [FEE, FEE])
    assert "4 rows from 2 shards" in predict()
    Path("out/x/a.jsonl").unlink()
    assert "2 rows from 1 shard" in predict()
    assert "from 3 shards" in predict("top_k=2")
    assert "from 3 shards" in predict("top_k=2", f"model={tagged.folder}")
    assert json.loads(Path("out/x/a.jsonl").read_text("utf-8").splitlines()[1])["predicted"] == [
        "billing"
    ]
    Path("in").rename("moved")
    assert "Skipped 3" in predict("top_k=2", f"model={tagged.folder}", "input=moved")
    write("moved/x/a.jsonl", [PARCEL])
    assert "1 row from 1 shard" in predict("top_k=2", f"model={tagged.folder}", "input=moved")


def test_a_shard_that_fails_leaves_no_output_of_an_earlier_run(trained):
    Path("a.jsonl").write_text('{"text": "Where is my parcel?"}\n')
    runs.predict(trained.folder, "a.jsonl", "stale/")
    earlier = Path("stale/a.jsonl").read_bytes()
    Path("a.jsonl").write_text('{"text": "Where is my parcel?"}\n{"text": "cut')
    Path("b.jsonl.zst").touch()
    with pytest.warns(DataWarning), pytest.raises(InputError, match="2 of 2 shards failed"):
        runs.predict(trained.folder, ["a.jsonl", "b.jsonl.zst"], "stale/")
    assert [path.name for path in Path("stale").iterdir()] == [".predict"]
    assert Path("stale/.predict/a.jsonl.d/earlier").read_bytes() == earlier


def test_a_globs_names_do_not_depend_on_what_it_matches(predict):
    Path("in/y/a.jsonl").unlink()
    predict()
    assert outputs() == ["x/a.jsonl"]
    write("other/a.jsonl")
    predict("input=[in/x/a.jsonl,other/a.jsonl,other/*]", "output=both/")
    assert outputs("both") == ["in/x/a.jsonl", "other/a.jsonl"]


def test_earlier_outputs_that_match_the_input_are_not_shards(predict):
    predict("input=**/*.jsonl")
    assert "Skipped 2" in predict("input=**/*.jsonl") and len(outputs()) == 2


def test_a_users_files_are_never_replaced(predict):
    write("out/x/a.jsonl", ["mine"])
    assert re.search(r"out/x/a\.jsonl.*no checksum.*overwrite=true", predict(status=1))
    edited = Path("out/y/a.jsonl").read_text("utf-8").replace("billing", "account")
    Path("out/y/a.jsonl").write_text(edited)
    assert "2 of 2 shards failed" in predict("top_k=1", status=1)
    assert (
        "mine" in Path("out/x/a.jsonl").read_text("utf-8")
        and Path("out/y/a.jsonl").read_text("utf-8") == edited
    )
    assert "from 2 shards" in predict("top_k=1", "overwrite=true")


def test_another_inputs_output_is_not_replaced(predict):
    predict("input=in/x/*")
    before = contents("out")
    assert str(Path("in/x/a.jsonl").resolve()) in predict("input=in/y/*", status=1)
    assert contents("out") == before


def test_mistaken_folders_are_refused(predict, trained):
    Path("in/x/a.json").write_text(json.dumps([{"text": FEE}]))
    write("in/x/a.json.jsonl")
    Path("empty").mkdir()
    before = contents("in")
    for overrides, message in [
        (["output=in/", "overwrite=true"], "overwrite the input"),
        (["output=in/x/a.jsonl/"], "is a file"),
        (["input=in/x/*"], "in/x/a.json.jsonl"),
        (["input=-"], "pipe"),
        (["input=empty"], "no file"),
        (["input=in/y/*", f"output={trained.folder}/model"], "part of a model"),
        (["keep=nonsense"], "billing"),
    ]:
        assert message in predict(*overrides, status=1)
    assert contents("in") == before and not Path("out").exists()


def test_a_bad_shard_is_named_and_the_others_finish(predict, trained):
    write("in/a/bad.jsonl", [FEE] * 3)
    with open("in/a/bad.jsonl", "a") as file:
        file.write('{"text": "cut')
    messages = predict(status=1)
    assert (
        re.search(r"bad\.jsonl.*line 4", messages)
        and "1 of 3 shards failed: in/a/bad.jsonl" in messages
    )
    assert outputs() == ["x/a.jsonl", "y/a.jsonl"]
    with pytest.warns(match="line 4"), pytest.raises(InputError, match="1 of 3 shards failed"):
        runs.predict(trained.folder, "in/*/*.jsonl", Path("out"))


KILLED = """
import os, shutil, signal, sys
from itertools import count
from textclf_torch import runs

def predict(folder, **more):
    runs.predict(sys.argv[1], "in/*/*.jsonl", folder, **more)

predict("earlier/", top_k=1)
predict("unbroken/", keep="billing")
for last in count():
    shutil.copytree("earlier", f"killed/{last}")
    if not os.fork():
        steps, changes = count(), ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        sys.addaudithook(
            lambda event, _: event in changes and next(steps) == last and os.kill(os.getpid(), 9)
        )
        predict(f"killed/{last}/", keep="billing")
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.mark.slow
@pytest.mark.windows_lacks("fork and POSIX signals")
def test_killed_at_any_step_and_run_again_gives_the_same_files(predict, trained):
    subprocess.run([sys.executable, "-c", KILLED, trained.folder], check=True, timeout=PATIENCE)
    earlier, unbroken = contents("earlier"), contents("unbroken")
    killed = list(Path("killed").iterdir())
    assert len(killed) > 10
    for folder in killed:
        assert all(
            contents(folder)[name] in (earlier[name], unbroken[name]) for name in outputs(folder)
        )
        runs.predict(trained.folder, "in/*/*.jsonl", folder, keep="billing")
        assert contents(folder) == unbroken


@pytest.mark.parametrize("more", [(), ("top_k=1",)])
def test_a_renamed_shard_keeps_one_output(predict, more):
    predict()
    Path("in/x/a.jsonl").rename("in/x/b.jsonl")
    assert "out/x/a.jsonl" in predict(*more)
    assert outputs() == ["x/b.jsonl", "y/a.jsonl"]


def test_the_edited_output_of_a_renamed_shard_and_that_of_a_deleted_one_stay(predict):
    predict()
    Path("out/x/a.jsonl").write_text("corrected")
    Path("in/x/a.jsonl").rename("in/x/b.jsonl")
    Path("in/y/a.jsonl").unlink()
    assert "out/x/a.jsonl, out/y/a.jsonl" in predict()
    assert outputs() == ["x/a.jsonl", "x/b.jsonl", "y/a.jsonl"]


def test_another_models_outputs_are_named(predict, tagged):
    predict("input=in")
    warning = predict("input=in/[x]/*", f"model={tagged.folder}")
    assert "another model" in warning and "out/y/a.jsonl" in warning


def test_a_second_run_into_a_busy_folder_is_refused(predict, trained, tagged, interrupt):
    def second_run():
        with pytest.raises(InputError, match=r"Another run.* out\b"):
            runs.predict(tagged.folder, "in", "out/")

    interrupt(second_run)
    assert runs.predict(trained.folder, "in", "out/").shards == 2
    runs.predict(trained.folder, "in", "alone/")
    assert contents("out") == contents("alone")


def test_another_models_file_never_passes_as_done(predict, tagged):
    predict()
    predict(f"model={tagged.folder}", "output=other/")
    Path("other/x/a.jsonl").replace("out/x/a.jsonl")
    assert "1 of 2 shards failed: in/x/a.jsonl" in predict(status=1)


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": "4"}, {"RANK": "1"}, {"RANK": "4", "WORLD_SIZE": "4"}]
)
def test_leftover_rank_variables_are_refused(predict, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    error = predict(status=1)
    assert "WORLD_SIZE" in error and "RANK" in error and not Path("out").exists()


@pytest.mark.parametrize("name", ["RC_2020-01.zst", "train-00000.json.gz", "part-00000"])
def test_json_lines_under_any_name_keep_it_through_a_filter(trained, name):
    write("rows.jsonl")
    codec = {"zst": "zstd", "gz": "gzip"}.get(name.rpartition(".")[2])
    with pa.output_stream(name, codec) as stream:
        stream.write(Path("rows.jsonl").read_bytes())
    runs.predict(trained.folder, name, "out/", keep="billing")
    assert outputs() == [name]
    assert json.loads(pa.input_stream(f"out/{name}", codec).read())["text"] == FEE


@pytest.mark.parametrize("source", ["in", "in/**"])
@pytest.mark.windows_lacks("symbolic links without special rights")
def test_every_subfolder_is_labelled_and_no_side_file(predict, source):
    write("in/_2023/a.jsonl")
    write("in/_temporary/0/a.jsonl")
    write("elsewhere/a.jsonl")
    Path("in/linked").symlink_to("../elsewhere")
    for name in "README.md", "SHA256SUMS", "dataset_info.json", "_SUCCESS":
        Path("in", name).write_text("about the data")
    warning = predict(f"input={source}")
    assert outputs() == [f"{part}/a.jsonl" for part in ("_2023", "linked", "x", "y")]
    assert all(
        name in warning for name in ("README.md", "SHA256SUMS", "dataset_info", "_temporary")
    )


@pytest.mark.parametrize("name", ["empty.csv", "empty.parquet"])
def test_an_empty_shard_gets_an_output_with_no_rows(predict, name):
    Path("in/x", name).touch()
    messages = predict("input=in", "keep_columns=true")
    assert f"in/x/{name} is empty" in messages and "3 rows from 3 shards" in messages
    output = Path("out/x", name)
    assert len(pq.read_table(output) if ".parquet" in name else output.read_bytes()) == 0


def test_a_filter_keeps_no_row_that_lacks_its_text(trained):
    rows = [{"text": FEE}, {"content": PARCEL}, {"text": None}, {"text": ""}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    labels = list(load(trained.folder).classes_)
    with pytest.warns(DataWarning) as caught:
        assert runs.predict(trained.folder, "in.jsonl", "out.jsonl", keep=labels).written == 1
    assert re.search('3 of 4.*"text"', str(caught[0].message))


def test_each_file_has_its_own_text_column(train, sample, write_csv):
    model = train(
        f"data.train={write_csv('rows.csv', sample, ('body', 'label'))}", "data.text=body"
    )
    write("in/a.jsonl")
    Path("in/b.jsonl").write_text(json.dumps({"text": PARCEL, "body": FEE}))
    assert runs.predict(model.folder, "in/*.jsonl", "out.jsonl", keep="billing").written == 2


def test_partitions_are_columns_of_one_table_and_folders_of_many(trained):
    write("in/year=2024/a.jsonl", [FEE])
    runs.predict(trained.folder, "in", "out.jsonl", keep_columns=True)
    runs.predict(trained.folder, "in", "out/", keep_columns=True)
    assert json.loads(Path("out.jsonl").read_text("utf-8"))["year"] == "2024"
    assert list(json.loads(Path("out/year=2024/a.jsonl").read_text("utf-8"))) == ["text", *OURS]


def test_ranks_share_the_shards(predict, monkeypatch):
    write("in/z/a.jsonl")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, expected in ("1", "y"), ("0", "xyz"):
        monkeypatch.setenv("RANK", rank)
        assert "Skipped" not in predict()
        assert outputs() == [f"{part}/a.jsonl" for part in expected]


@pytest.mark.slow
@pytest.mark.windows_lacks("a PyTorch build with libuv")
def test_under_torchrun_a_bad_shard_stops_no_other_rank(trained):
    Path("in").mkdir()
    Path("in/a.jsonl").write_text("{")
    write("in/b.jsonl", [PARCEL] * 200_000)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={port}", "-m", "textclf_torch.predict"]
    command += [f"model={trained.folder}", "input=in", "output=out/"]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 1 and b"1 of 2 shards failed: in/a.jsonl" in done.stderr
    assert contents("out")["b.jsonl"].count(b"\n") == 200_000 and outputs() == ["b.jsonl"]


@pytest.mark.parametrize("target", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("source", ["csv", "jsonl", "parquet"])
def test_a_filter_keeps_the_whole_rows_of_its_label(trained, files, monkeypatch, source, target):
    monkeypatch.setattr("textclf_torch.model.model._BATCH_ROWS", 7)
    frame = pd.read_csv(files / "test.csv").assign(id=range(80))
    frame.to_csv("in.csv", index=False)
    frame.to_json("in.jsonl", orient="records", lines=True)
    frame.to_parquet("in.parquet")
    settings = {"keep": ["billing", "delivery"], "min_confidence": 0.6}
    for _ in range(2):
        counts = runs.predict(trained.folder, f"in.{source}", f"out.{target}", **settings)
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet}
    written = read.get(target, lambda name: pd.read_json(name, lines=True))(f"out.{target}")
    labels = load(trained.folder).predict(frame["text"], min_confidence=0.6)
    expected = frame.assign(predicted=labels).query("predicted in ['billing', 'delivery']")
    assert (
        list(written) == [*frame, *OURS] and 0 < counts.written == len(expected) < counts.rows == 80
    )
    assert (
        written[list(expected)].astype(str).values.tolist() == expected.astype(str).values.tolist()
    )


def test_a_filter_of_tags_of_ids_and_of_a_pipe(run, trained, tagged, monkeypatch):
    write("in.jsonl")
    tags = run("predict", f"model={tagged.folder}", "input=in.jsonl", "keep=question").rows
    assert [row["text"] for row in tags] == [PARCEL]
    Path("in.csv").write_text(f"id,text\n1,{PARCEL}\n2,{FEE}\n")
    request = f"model={trained.folder}", "keep=billing"
    result = run("predict", *request, "input=in.csv", "id_column=id", "output=out.csv")
    (row,) = parse_csv(Path("out.csv").read_text("utf-8"))
    assert list(row) == ["id", *OURS] and row["id"] == "2" and "Wrote 1 of 2 rows" in result.err
    Path("lines.txt").write_text(f"{PARCEL}\n{FEE}\n")
    with open("lines.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert [row["text"] for row in run("predict", *request, "input=-").rows] == [FEE]


@pytest.mark.parametrize("end", ["\n", " \r\n\n"])
def test_filtered_json_lines_are_copied_as_they_were(trained, end):
    lines = [
        f'{{"text":"{FEE} caf\\u00e9", "n":1.10,"m":{{"confidence":1}}}}',
        f'{{"text":"{PARCEL}"}}',
    ]
    Path("in.jsonl").write_text(
        end.join([*lines, f'{{"confidence":7,"text":"{FEE}"}}']), newline=""
    )
    runs.predict(trained.folder, "in.jsonl", "out.jsonl", keep="billing")
    copied, renamed = Path("out.jsonl").read_text("utf-8").splitlines()
    assert copied.startswith(lines[0][:-1] + ', "predicted": "billing"')
    assert list(json.loads(copied)) == ["text", "n", "m", *OURS]
    assert list(json.loads(renamed).items())[:2] == [("input_confidence", 7), ("text", FEE)]


def test_filters_can_follow_each_other_through_empty_shards(predict):
    predict("keep=delivery")
    assert Path("out/y/a.jsonl").read_bytes() == b""
    assert "1 of 1 row from 2 shards" in predict("keep=delivery", "input=out", "output=again/")
    assert json.loads(Path("again/x/a.jsonl").read_text("utf-8"))["input_predicted"] == "delivery"
    assert "1 row from 2 shards" in predict("input=out", "output=plain/")


def test_a_filter_keeps_labels_that_were_typed_into_its_output(trained):
    Path("in.csv").write_text(f"text,label\n{PARCEL},delivery\n{FEE},\n")
    runs.predict(trained.folder, "in.csv", "out.csv", keep="billing")
    Path("out.csv").write_text(
        Path("out.csv").read_text("utf-8").replace("twice,,", "twice,billing,")
    )
    with pytest.raises(InputError, match="would be lost"):
        runs.predict(trained.folder, "in.csv", "out.csv", keep="billing")


def test_a_refused_output_leaves_nothing_in_the_models_folder(run, trained, files):
    before = sorted((trained.folder / "model").iterdir())
    arguments = f"model={trained.folder}", f"input={files}/test.csv"
    run("predict", *arguments, f"output={trained.folder}/model/", status=1)
    assert sorted((trained.folder / "model").iterdir()) == before
