"""The rows of the GPU's table. `scale` is the share of the full sizes to use.

With the CPU for its device, our side runs the code that a GPU runs, by `optimizer="cg"`.
"""

import os
import socket
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from zipf_corpus import documents

from speed.bench import Bench, Row, Rows, amount, line
from speed.gpu_texts import encoder_folder, texts_of
from speed.timing import finishing, once, warm_median
from speed.torch_loop import EPOCHS, RATES, quickest_loop
from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, runs
from textclf_torch._core.device import Ranks
from textclf_torch.features.base import Inputs
from textclf_torch.features.device import counting
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.ngrams import featurizer
from textclf_torch.runs.training.process_group import process_group
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.ngrams import check_ngrams
from textclf_torch.training.auto.features import features_for
from textclf_torch.training.device_choice import FitSize

_OUR_CPU = "our CPU path"
# Documents of 100 to 500 words that make 300 MB.
_LONG_DOCUMENTS, _SHORT_DOCUMENTS = 225_000, 1_000_000
# What fits one window of 512 tokens beside the special ones and a prefix.
_TOKENS = 508


def one_rank(bench: Bench, _scale: float) -> Rows:
    """Run each collective that ranks use, and a whole `train`, in a process group of one."""
    os.environ.update(TORCHELASTIC_RUN_ID="check", RANK="0", WORLD_SIZE="1", **_free_address())
    os.environ["LOCAL_RANK"] = str(torch.device(bench.device).index or 0)
    kind = torch.device(bench.device).type
    with process_group(kind, 60):
        backend, gathered = torch.distributed.get_backend(), [None]
        torch.distributed.all_gather_object(gathered, {"label": 1})
        assert gathered == [{"label": 1}]
        # One rank skips its sums, so this one is told that there are two.
        for place in "cpu", bench.device:
            assert Ranks(0, 2).sum(torch.ones(2, 3, device=place).T).tolist() == [[1, 1]] * 3
    os.environ.update(_free_address())
    with TemporaryDirectory() as folder:
        run: Any = runs.train(folder=folder, device=kind, n_buckets=4096)
    fit = run.metrics["fit"]
    assert fit["device"] == bench.device and fit["converged"]
    yield f"One rank under {backend}: its sums are right, and `train` converged on {fit['device']}."


def _free_address() -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}


def start(bench: Bench, _scale: float) -> Rows:
    """The first fit of a process loads the device's kernels. `device=auto` must earn that back."""
    texts, labels = documents(1000)
    TextClassifier(device="cpu").fit(texts, labels)
    first, second = (once(partial(_ours(bench).fit, texts, labels)).seconds for _ in range(2))
    yield line(f"starting {bench.device}", amount(max(first - second, 0)), "", "", "")


def tfidf(bench: Bench, scale: float) -> Rows:
    texts, settings = documents(int(scale * _LONG_DOCUMENTS), words=(100, 500))[0], check_ngrams()

    def features(counter: Any, some: list[str]) -> Any:
        return featurizer.fit_counts(counter(settings, some), None, settings)[1]

    counters = partial(counting.count, device=torch.device(bench.device)), featurizer.count
    for counter in counters:
        features(counter, texts[:100])
    ours, peer = (
        once(finishing(partial(features, counter, texts), bench.device)) for counter in counters
    )
    probe = np.random.default_rng(0).random(peer.result.shape[1], np.float32)
    found = (ours.result @ torch.from_numpy(probe[:, None]).to(bench.device)).cpu()
    np.testing.assert_allclose(found[:, 0], peer.result @ probe, rtol=1e-4)
    megabytes = sum(map(len, texts)) / 1e6
    work = f"TF-IDF of words and bigrams, {amount(megabytes, 'MB')}"
    yield Row(work, ours.seconds, _OUR_CPU, peer.seconds, amount(megabytes / ours.seconds, "MB/s"))


def text_to_model(bench: Bench, scale: float) -> Rows:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts, labels = documents(int(scale * _SHORT_DOCUMENTS))
    models, tenth = (_ours(bench), TextClassifier(device="cpu")), len(texts) // 10
    for model in models:
        model.fit(texts[:tenth], labels[:tenth])
    for size in tenth, len(texts):
        ours, cpu = (once(partial(model.fit, texts[:size], labels[:size])) for model in models)
        values = [model.result_.objective for model in models]
        notes = f"objective {values[0]:.5f} against {values[1]:.5f}; "
        notes += _work(texts[:size], models[0], check_ngrams())
        yield Row(f"text to model, {size:,} documents", ours.seconds, _OUR_CPU, cpu.seconds, notes)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, dtype=np.float32)
    pipeline = make_pipeline(vectorizer, LogisticRegression(C=30, solver="sag", tol=1e-3))
    peer = once(partial(pipeline.fit, texts[:tenth], labels[:tenth])).seconds
    notes = "by the document: the peer has a tenth of them, since all would take minutes"
    yield Row("the same, for each tenth", ours.seconds / 10, "scikit-learn", peer, notes)


def auto(bench: Bench, scale: float) -> Rows:
    models = _ours(bench, model="auto"), TextClassifier(model="auto", device="cpu")
    for model in models:
        model.fit(*documents(60))
    for key in "newsgroups", "cooking":
        name, texts, labels = texts_of(bench, key, scale)
        ours, cpu = (once(partial(model.fit, texts, labels)).seconds for model in models)
        scores = " against ".join(f"{model.search_['cv']['macro_f1']:.3f}" for model in models)
        notes = f"macro F1 out of fold {scores}; {_work(texts, models[0], features_for(texts))}"
        yield Row(f"`model=auto`, {name}", ours, _OUR_CPU, cpu, notes)


def minibatch(bench: Bench, scale: float) -> Rows:
    name, texts, labels = texts_of(bench, "newsgroups", scale)
    matrix = TextVectorizer(word_ngrams=(1, 1), min_df=2).fit_transform(texts)
    targets = np.unique(labels, return_inverse=True)[1]

    def objective(weights: np.ndarray, bias: np.ndarray) -> str:
        scores = torch.from_numpy(matrix @ weights.T + bias)
        loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(targets))
        return f"{loss + (weights**2).sum() / (2 * len(targets)):.4f}"

    for optimizer, (rate, _) in RATES.items():
        model = LinearClassifier(optimizer=optimizer, lr=rate, C=1, device=bench.device)
        ours = warm_median(partial(model.set_params(epochs=EPOCHS).fit, matrix, targets))
        form, loop = quickest_loop(matrix, targets, 1, optimizer, bench.device)
        peer = once(loop)
        found, theirs = objective(model.coef_, model.intercept_), objective(*peer.result)
        notes = f"objective {found} against {theirs}"
        peer_name = f"a loop on `nn.Linear` ({form} batches)"
        yield Row(f"{model.result_.solver}, {name}", ours.seconds, peer_name, peer.seconds, notes)


def encoding(bench: Bench, scale: float) -> Rows:
    from sentence_transformers import SentenceTransformer

    name, texts, _ = texts_of(bench, "imdb", scale)
    # On a CPU, even the fewest rows would take most of a rehearsal's time.
    texts = texts[: max(4, int(len(texts) * min(1, 100 * scale)))]
    with TemporaryDirectory() as scratch:
        folder, note = encoder_folder(texts, Path(scratch))
        settings = TextSettings(encoder=folder, encoder_max_tokens=_TOKENS, device=bench.device)
        encoder, caches = Encoder.of(settings), count()

        def ours(some: list[str]) -> np.ndarray:
            os.environ["TEXTCLF_CACHE"] = f"{scratch}/cache_{next(caches)}"
            return encoder.vectors(some)[:, 0]

        half = bench.device != "cpu"
        network = SentenceTransformer(folder, device=bench.device)
        encode = (network.half() if half else network).encode
        theirs = partial(
            encode, prompt=encoder.pin.prefix, batch_size=128, normalize_embeddings=True
        )
        for side in ours, theirs:
            side(texts[: len(texts) // 50 + 1])
        own, peer = (once(partial(side, texts)) for side in (ours, theirs))
    peer_name = f"sentence-transformers in float{16 if half else 32}"
    notes = f"{note}; median cosine {np.median((own.result * peer.result).sum(1)):.4f}"
    yield Row(f"encoding {len(texts):,} texts: {name}", own.seconds, peer_name, peer.seconds, notes)


def _ours(bench: Bench, **settings: Any) -> TextClassifier:
    return TextClassifier(device=bench.device, optimizer="cg", **settings)


def _work(texts: list[str], model: TextClassifier, features: Any) -> str:
    """Return the size that `device=auto` compares with its limits."""
    work = FitSize.of(Inputs(texts), model.model_.labels.n_outputs, features.counting())
    return f"work {work.size() / 1e6:.3g} million"
