"""URLs, against an S3 server that the test starts on loopback."""

import gzip
import io
import os
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pytest

from textclf_torch import runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.data.remote import RemotePath, as_path
from textclf_torch.errors import DataWarning, InputError


@pytest.fixture(scope="module")
def client():
    """The environment names only this server, so that no client looks for another host."""
    server_module, boto3 = pytest.importorskip("moto.server"), pytest.importorskip("boto3")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "REGION": "us-east-1",
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        server = server_module.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        yield boto3.client("s3", endpoint_url=endpoint)
        server.stop()


class Bucket:
    def __init__(self, client):
        self.client, self.name = client, uuid4().hex
        client.create_bucket(Bucket=self.name)

    def __str__(self):
        return f"s3://{self.name}"

    def __setitem__(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def __getitem__(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self, prefix):
        objects = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return [item["Key"] for item in objects if not item["Key"].endswith("/")]


@pytest.fixture
def bucket(client):
    return Bucket(client)


@pytest.fixture(params=["s3", "memory"])
def folder_url(request):
    """A URL, and a mapping to the bytes of the files below it."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return str(bucket), bucket
    url = f"memory://{uuid4().hex}"
    return url, pytest.importorskip("fsspec").get_mapper(url)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "parquet", "feather", "xlsx"])
def test_a_url_is_read_as_its_file_is(bucket, files, trained, suffix):
    frame, name = pd.read_csv(files / "test.csv"), f"a b.{suffix}"
    write = {"jsonl.gz": "json", "xlsx": "excel"}.get(suffix, suffix)
    getattr(frame, f"to_{write}")(
        name, **{"orient": "records", "lines": True} if "." in suffix else {}
    )
    bucket[name] = Path(name).read_bytes()
    corpus = read_corpus(f"{bucket}/{name}", ReadOptions(), training=True)
    assert corpus.texts == frame["text"].tolist()
    output = "out.parquet" if suffix == "feather" else f"out.{suffix}"
    runs.predict(trained.folder, name, output, keep_columns=True)
    for _ in range(2):
        runs.predict(trained.folder, f"{bucket}/{name}", f"{bucket}/{output}", keep_columns=True)
    if suffix == "xlsx":
        remote, local = (
            pd.read_excel(file, engine="openpyxl") for file in (io.BytesIO(bucket[output]), output)
        )
        assert remote.equals(local)
    else:
        assert bucket[output] == Path(output).read_bytes()


@pytest.mark.parametrize("mode", [(), ("data.streaming=true", "features.n_buckets=4096")])
def test_training_reads_a_glob_of_urls(bucket, files, train, mode):
    bucket["rows/a.csv"] = bucket["rows/deep/b.csv"] = (files / "train.csv").read_bytes()
    bucket["rows/.hidden.csv"], bucket["test.csv"] = b"\xff", (files / "test.csv").read_bytes()
    result = train(f"data.train={bucket}/rows/*.csv", f"data.test={bucket}/test.csv", *mode)
    assert (result.metrics["data"]["train_rows"], result.metrics["data"]["test_rows"]) == (220, 80)


@pytest.mark.slow
def test_shards_go_from_a_bucket_to_a_bucket(bucket, files, trained, run):
    rows = (files / "test.csv").read_bytes()
    bucket["in/x/a.csv.gz"] = bucket["in/y/a.csv.gz"] = gzip.compress(rows)
    bucket["in/y/cut.csv.gz"], bucket["in/_SUCCESS"] = gzip.compress(rows)[:-20], b""
    request = f"model={trained.folder}", f"input={bucket}/in/", f"output={bucket}/out/"
    assert f"1 of 3 shards failed: {bucket}/in/y/cut" in run("predict", *request, status=1).err
    outputs = [name for name in bucket.names("out/") if ".predict" not in name]
    assert outputs == ["out/x/a.csv.gz", "out/y/a.csv.gz"]
    expected = run("predict", request[0], f"input={files}/test.csv").out.encode()
    assert gzip.decompress(bucket["out/y/a.csv.gz"]) == expected
    bucket["in/y/cut.csv.gz"] = bucket["in/y/a.csv.gz"] = gzip.compress(rows + b"late,delivery\n")
    messages = run("predict", *request).err
    assert "162 rows from 2 shards" in messages and "Skipped 1 shard" in messages
    bucket["out/x/a.csv.gz"] = b"mine"
    assert "edited" in run("predict", *request, status=1).err
    assert bucket["out/x/a.csv.gz"] == b"mine"


def test_mistakes_are_named_and_replace_nothing(bucket, trained):
    bucket["a.csv"] = bucket["mine/b.csv"] = mine = b"text\nlate\n"
    bucket["late.csv"] = b"text\n" + b"fine\n" * 20_000 + b"caf\xe9\n"
    for source, output, message in [
        ("none.csv", "out.csv", r"none\.csv"),
        ("a.csv", "a.csv", "overwrite the input"),
        ("a.csv", "mine/b.csv", "would be lost"),
        ("late.csv", "out.csv", "utf-8"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.predict(trained.folder, f"{bucket}/{source}", f"{bucket}/{output}")
    with pytest.raises(InputError, match="Cannot write"):
        runs.predict(trained.folder, f"{bucket}/a.csv", f"{bucket}-none/out.csv")
    assert bucket["a.csv"] == bucket["mine/b.csv"] == mine and not bucket.names("out")


@pytest.mark.slow
def test_a_shard_with_new_content_of_the_same_size_is_labelled_again(folder_url, trained):
    url, store = folder_url
    store["in/a.csv"] = b"text\nWhere is my parcel?\n"
    request = trained.folder, f"{url}/in/", f"{url}/out/"
    assert (runs.predict(*request).shards, runs.predict(*request).skipped) == (1, 1)
    store["in/a.csv"] = b"text\nI was charged twice\n"
    assert runs.predict(*request).shards == 1 and b"billing" in store["out/a.csv"]


@pytest.mark.slow
def test_a_renamed_shard_keeps_one_output(folder_url, trained):
    url, store = folder_url
    store["in/a.csv"] = b"text\nWhere is my parcel?\n"
    runs.predict(trained.folder, f"{url}/in/", f"{url}/out/")
    as_path(f"{url}/in/a.csv").replace(as_path(f"{url}/in/b.csv"))
    with pytest.warns(DataWarning, match=r"out/a\.csv.*moved"):
        runs.predict(trained.folder, f"{url}/in/", f"{url}/out/")
    assert [file.name for file in as_path(f"{url}/out").files_below()] == ["b.csv"]


def test_a_corrected_label_at_a_url_is_kept(folder_url, trained):
    url, store = folder_url
    store["a.csv"] = b"text\nI was charged twice\n"
    runs.predict(trained.folder, f"{url}/a.csv", f"{url}/out.csv")
    store["out.csv"] = corrected = store["out.csv"].replace(b"billing", b"account")
    with pytest.raises(InputError, match="edited"):
        runs.predict(trained.folder, f"{url}/a.csv", f"{url}/out.csv")
    assert store["out.csv"] == corrected


def test_a_folder_at_a_url_is_read_as_its_shards(folder_url, rows_of):
    url, store = folder_url
    store["rows/label=a/0.csv"], store["rows/label=b/0.csv"] = b"text\nlate\n", b"text\nfee\n"
    store["rows/_SUCCESS"] = b""
    assert rows_of(f"{url}/rows") == [("late", "a"), ("fee", "b")]


@pytest.mark.parametrize("output", ["out/", "out/a.csv"])
def test_an_upload_that_breaks_off_leaves_the_earlier_output(trained, monkeypatch, output):
    memory, url = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{uuid4().hex}"
    Path("a.csv").write_text("text\nI was charged twice\n")
    runs.predict(trained.folder, "a.csv", f"{url}/{output}")
    earlier, upload = memory.cat(f"{url}/out/a.csv"), RemotePath._upload

    def break_off(self, file):
        if not file.read_bytes().startswith(b"predicted"):
            return upload(self, file)
        memory.pipe(str(self), file.read_bytes()[:9])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RemotePath, "_upload", break_off)
        runs.predict(trained.folder, "a.csv", f"{url}/{output}", top_k=1)
    assert memory.cat(f"{url}/out/a.csv") == earlier
    assert runs.predict(trained.folder, "a.csv", f"{url}/{output}", top_k=1).rows == 1


@pytest.mark.slow
def test_a_run_stops_once_another_model_writes_to_its_url(folder_url, trained, tagged, interrupt):
    url, store = folder_url
    store["in/a.csv"] = store["in/b.csv"] = b"text\nI was charged twice\n"
    request = f"{url}/in/", f"{url}/out/"
    interrupt(lambda: runs.predict(tagged.folder, *request))
    with pytest.raises(InputError, match="another model"):
        runs.predict(trained.folder, *request)
    assert b'[""billing""]' in store["out/a.csv"] and store["out/a.csv"] == store["out/b.csv"]
    assert runs.predict(tagged.folder, *request).skipped == 2


def test_other_schemes_go_through_fsspec(trained, files):
    memory, folder = pytest.importorskip("fsspec").filesystem("memory"), uuid4().hex
    memory.pipe(f"/{folder}/in/a.csv", (files / "test.csv").read_bytes())
    request = trained.folder, f"memory://{folder}/in/*.csv", f"memory://{folder}/out/"
    assert (runs.predict(*request).rows, runs.predict(*request).skipped) == (80, 1)
    runs.predict(trained.folder, (files / "test.csv").as_uri(), "out.csv")
    assert memory.cat(f"/{folder}/out/a.csv") == Path("out.csv").read_bytes()
    with pytest.raises(InputError, match="Cannot open nosuch://"):
        runs.predict(trained.folder, "nosuch://a/b.csv")
