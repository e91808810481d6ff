import numpy as np
import pytest

from textclf_torch.evaluation import Accumulator, evaluate


@pytest.mark.parametrize("n_labels", [2, 4, 9])
def test_precision_at_k_is_the_share_of_the_likeliest_labels_that_are_true(n_labels):
    random = np.random.default_rng(0)
    probabilities = random.random((400, n_labels)).round(1)
    gold, names = random.random((400, n_labels)) < probabilities, list("abcdefghi")[:n_labels]
    whole = evaluate(gold, probabilities > 0.5, names, probabilities, resamples=2000).to_dict()
    batches = Accumulator(names, resamples=0)
    for part in np.array_split(np.arange(400), 3):
        batches.update(gold[part], probabilities[part] > 0.5, probabilities[part])
    for k in 1, 3, 5:
        key, ranked = f"precision_at_{k}", np.argsort(-probabilities, kind="stable")[:, :k]
        shares = np.take_along_axis(gold, ranked, 1).mean(1)
        assert whole[key] == pytest.approx(shares.mean()) == batches.result().scores[key]
        normal = shares.mean() + 1.96 * shares.std() / 20 * np.array([-1, 1])
        assert whole["intervals"][key] == pytest.approx(normal, abs=0.006)


def test_it_needs_several_labels_a_row_and_probabilities():
    assert "precision_at_1" not in evaluate([0, 1], [0, 1], ["a", "b"], np.eye(2)).scores
    assert "precision_at_1" not in evaluate(np.eye(2), np.eye(2), ["a", "b"]).scores
