"""A model whose answer cannot depend on the text is neither exported nor served."""

import numpy as np
import pytest

from textclf_torch import TextClassifier, runs
from textclf_torch.errors import DataWarning, InputError

USELESS = {
    "accuracy": ("single", {"target_accuracy": 0.9999}, "abstains.*target_accuracy"),
    "recall": ("binary", {"target_recall": 0.9999}, "abstains.*target_recall.*threshold"),
    "precision": ("binary", {"target_precision": 0.9999}, 'never.*"yes".*target_precision'),
    "no_tag": ("multilabel", {"target_precision": 0.9999}, "never.*target_precision"),
    "zero_weights": ("binary", {"penalty": "l1", "C": 1e-4}, "`C`"),
    "zero_threshold": ("single", {"threshold": 0, "positive": "billing"}, 'always.*"billing"'),
    "threshold_of_one": ("multilabel", {"threshold": 1}, "never.*`threshold`"),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*`target_(accuracy|precision|recall)=")


def refuse(folder, output, cause):
    with pytest.raises(InputError, match=cause):
        runs.export(folder, output)
    assert not output.exists()
    with pytest.raises(InputError, match=cause):
        runs.serve(folder, port=0, on_ready=lambda _: pytest.fail("The server started."))


@pytest.mark.parametrize("name", USELESS)
def test_a_model_with_one_answer_or_none_is_refused(fit, save, new_texts, tmp_path, name):
    task, settings, cause = USELESS[name]
    model = fit(task, **settings)
    assert len(set(map(str, model.predict(model.inputs(new_texts, {})).served))) == 1
    refuse(save(model), tmp_path / "export", cause)


def test_weights_that_are_equal_for_all_classes_are_refused(save, tmp_path):
    model = TextClassifier(model="naive_bayes").fit(["same text"] * 3, ["a", "b", "c"]).model_
    assert model.weights.any()
    refuse(save(model), tmp_path / "export", "`C`")


def test_weights_that_are_not_numbers_are_refused(fit, save, tmp_path):
    model = fit()
    model.weights[0] = np.nan
    refuse(save(model), tmp_path / "export", "NaN")


@pytest.mark.parametrize("target", ["target_precision", "target_recall"])
def test_a_threshold_makes_such_a_model_exportable(fit, save, tmp_path, target):
    folder = save(fit("binary", **{target: 0.9999}))
    assert runs.export(folder, tmp_path / "export", threshold=0.5).largest_difference < 1e-4


def test_a_model_that_never_gives_one_of_several_classes_is_exported_with_a_warning(
    fit, save, tmp_path
):
    folder = save(fit(target_precision=0.9999, positive="billing"))
    with pytest.warns(DataWarning, match='never.*"billing".*target_precision'):
        assert runs.export(folder, tmp_path / "export").largest_difference < 1e-4
