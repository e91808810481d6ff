import json

import pytest

from textclf_torch import load

TEXT = "Refund, please! I paid ${12} for a parcel that's still not here (order 007)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "features.select=mutual_info features.select_k=300 features.reduce=pca",
        "features=hashed features.n_buckets=512 features.char_ngrams=[2,3] model=nbsvm",
        "model=naive_bayes model.variant=bernoulli",
        "model=auto",
    ],
)
def test_contributions_and_bias_add_up_to_the_models_score(run, train, overrides):
    folder = train(*overrides.split()).folder
    printed = json.loads(run("explain", f"model={folder}", f"text={TEXT}", "json=true").out)
    model, (explanation,) = load(folder), printed["explanations"]
    assert printed["predicted"] == explanation["label"] == model.predict([TEXT])[0]
    total = explanation["bias"] + sum(share for _, share in explanation["terms"])
    assert total == pytest.approx(model.decision_function([TEXT]).max(), abs=1e-3)
    assert len(explanation["terms"]) > 3


def test_the_printed_rows_add_up_to_the_gap_between_two_labels(run, trained):
    labels = "label=returns", "against=billing"
    out = run("explain", f"model={trained.folder}", f"text={TEXT}", *labels, "top_k=3").out
    *parts, total = (float(line.split()[0]) for line in out.splitlines() if line.startswith(" "))
    model = load(trained.folder)
    scores = dict(zip(model.classes_, model.decision_function([TEXT])[0], strict=True))
    assert len(parts) == 5 and sum(parts) == pytest.approx(total, abs=1e-3)
    assert total == pytest.approx(scores["returns"] - scores["billing"], abs=1e-3)


def test_spans_point_at_the_text_as_typed(run, trained):
    printed = json.loads(run("explain", f"model={trained.folder}", f"text={TEXT}", "json=true").out)
    spans = printed["explanations"][0]["spans"]
    assert {"Refund", "parcel", "!"} < {TEXT[start:end] for start, end, _ in spans}


def test_both_classes_of_a_binary_model_have_their_own_terms(run, train, sample, write_csv):
    rows = [row for row in sample if row[1] in ("delivery", "returns")]
    folder = train(f"data.train={write_csv('two.csv', rows)}").folder
    top = json.loads(run("explain", f"model={folder}", "json=true").out)
    assert "parcel" in top["delivery"] and "return" in top["returns"]
    assert all(len(terms) == 10 and min(terms.values()) > 0 for terms in top.values())


def test_each_predicted_label_of_a_multilabel_text_is_explained(run, tagged):
    text = "text=Where is my parcel? Is the tracking right?"
    printed = json.loads(run("explain", f"model={tagged.folder}", text, "json=true").out)
    assert [entry["label"] for entry in printed["explanations"]] == printed["predicted"]
    assert {"delivery", "question"} <= set(printed["predicted"])


def test_an_unknown_label_is_refused_with_the_known_ones(run, trained):
    assert "billing" in run("explain", f"model={trained.folder}", "label=bills", status=1).err


def test_a_tag_is_shown_with_the_threshold_that_it_had_to_reach(run, tagged):
    out = run("explain", f"model={tagged.folder}", "text=charged twice", "label=billing").out
    assert f"threshold {tagged.metrics['thresholds']['billing']:.3f})" in out
