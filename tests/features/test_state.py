import contextlib
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy

from textclf_torch import TextVectorizer
from textclf_torch.errors import InputError


def test_json_with_safetensors_and_pickle_both_give_the_same_features(labelled, options):
    fitted = TextVectorizer(**options).fit(*labelled)
    description, arrays = fitted.state()
    description = json.loads(json.dumps(description, sort_keys=True))
    loaded = TextVectorizer.from_state(
        description, safetensors.numpy.load(safetensors.numpy.save(arrays))
    )
    assert loaded.get_params() == fitted.get_params()
    for copy in (loaded, pickle.loads(pickle.dumps(fitted))):
        assert (copy.transform(labelled[0]) != fitted.transform(labelled[0])).nnz == 0
        assert list(copy.term_names()) == list(fitted.term_names())


def test_format_one_as_documented_loads():
    description = {"format": 1, "settings": {"norm": None}, "stop_words": ["the"]}
    arrays = {
        "words.utf8": np.frombuffer(b"badnot", np.uint8),
        "words.offsets": np.array([0, 3, 6], np.int64),
        "words.grams": np.array([[0, -1], [1, 0]], np.int32),
        "idf": np.array([2, 5], np.float32),
    }
    vectorizer = TextVectorizer.from_state(description, arrays)
    assert list(vectorizer.get_feature_names_out()) == ["bad", "not bad"]
    assert vectorizer.transform(["Not the bad", "not"]).toarray().tolist() == [[2, 5], [0, 0]]


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(InputError, match="Upgrade"):
        TextVectorizer.from_state({"format": 99}, {})


@pytest.mark.parametrize("description", [None, {}, {"format": 1, "settings": {"min_df": "x"}}])
def test_a_damaged_description_is_refused(description):
    with pytest.raises(InputError, match="damaged"):
        TextVectorizer.from_state(description, {})


def test_missing_short_and_retyped_arrays_are_refused(labelled, options):
    description, arrays = TextVectorizer(**options).fit(*labelled).state()
    for name, array in arrays.items():
        others = {other: arrays[other] for other in arrays if other != name}
        damaged = [{}, {name: array.astype(np.float16)}]
        if len(array):
            damaged.append({name: array[:-1]})
        for replacement in damaged:
            with pytest.raises(InputError, match="damaged"):
                TextVectorizer.from_state(description, others | replacement)


def test_changed_values_are_refused_or_give_a_valid_matrix(labelled, options):
    description, arrays = TextVectorizer(**options).fit(*labelled).state()
    random = np.random.default_rng(0)
    for name in [name for name in arrays if arrays[name].size]:
        for value in (-2, -1, 0, 1, 200, 2**31 - 1):
            array = arrays[name].copy()
            array.flat[random.integers(array.size)] = np.array(value).astype(array.dtype)
            with contextlib.suppress(InputError):
                vectorizer = TextVectorizer.from_state(description, arrays | {name: array})
                matrix = vectorizer.term_matrix(labelled[0][:20])
                matrix.check_format(full_check=True)
                assert len(vectorizer.term_names([matrix.shape[1] - 1])) == 1
                assert np.isfinite(matrix.data).all()
