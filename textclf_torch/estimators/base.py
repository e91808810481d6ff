"""`BaseClassifier`: the methods that `TextClassifier` and `LinearClassifier` share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import DataConversionWarning, NotFittedError

from textclf_torch._core.formatting import warn
from textclf_torch._core.labels import LabelSet, label_rows
from textclf_torch.data.label_names import as_descriptions
from textclf_torch.errors import InputError
from textclf_torch.estimators.given_labels import GivenLabels
from textclf_torch.features.base import Inputs
from textclf_torch.model import storage
from textclf_torch.model.decision import Decision, Predictions
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.rows import LabelledRows, labels_with, validation_rows

if TYPE_CHECKING:
    from textclf_torch.evaluation import Evaluation
    from textclf_torch.solvers.checkpoints import Checkpoints
    from textclf_torch.solvers.linear import SparseLinear
    from textclf_torch.solvers.tracking import Tracker


def _model_property(path: str, doc: str) -> Any:
    """Return a read-only property for a dotted attribute of `model_`, such as "labels.classes"."""

    def read(self: "BaseClassifier") -> Any:
        return attrgetter(path)(self._fitted())

    def refuse(self: "BaseClassifier", value: Any) -> None:
        raise AttributeError(
            "This fitted attribute is read-only. To change a fitted model, assign to coef_, "
            "intercept_ or decision_."
        )

    return property(read, refuse, doc=doc)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _as_parameters(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Check the shape and values of a new `coef_` or `intercept_`, and return a float32 copy."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    values = np.array(value.toarray() if hasattr(value, "toarray") else value, np.float32, ndmin=1)
    if values.shape != shape:
        raise InputError(f"{name} must have the shape {shape}, but got {values.shape}.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} must hold only finite numbers, but it has NaN or infinity.")
    return values


class _Validation(NamedTuple):
    """The `validation` argument of `fit`, with any iterators read into lists."""

    X: Any
    y: Any
    sample_weight: Any


def _as_validation(validation: Any) -> _Validation | None:
    """Check the `validation` argument of `fit`, and give it a form that can be read twice."""
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise InputError("`validation` must be a pair (X, y), or a triple (X, y, sample_weight).")
    X, y = validation[:2]
    return _Validation(
        X=list(X) if isinstance(X, Iterator) else X,
        y=label_rows(y),
        sample_weight=validation[2] if len(validation) == 3 else None,
    )


class BaseClassifier(FitSettings, ClassifierMixin, BaseEstimator, ABC):
    """A scikit-learn classifier that wraps a fitted `Model`, which it keeps in `model_`.

    A subclass implements `_inputs`, which turns its kind of X into the `Inputs` that a model takes.
    """

    model_: Model
    classes_ = _model_property("labels.classes", "The labels, in the order of `predict_proba`.")
    result_ = _model_property(
        "result", "How the fit ended: its solver, final objective, steps and learning curves."
    )
    search_ = _model_property(
        "details.search", 'The candidates that `model="auto"` tried, and the blend that it chose.'
    )
    size_ = _model_property(
        "details.size", "With `max_megabytes`, the model's size before and after it was pruned."
    )

    def fit(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        validation: tuple[Any, ...] | None = None,
        *,
        groups: Any = None,
        times: Any = None,
        label_names: Any = None,
        unlabelled: Any = None,
        tracker: "Tracker | None" = None,
        checkpoints: "Checkpoints | None" = None,
    ) -> Self:
        """Fit the model. If fitting fails, an earlier fitted model is kept unchanged.

        Parameters
        ----------
        X : list of str, DataFrame or dict of columns
            The training texts, or a table that has a text column. `LinearClassifier` takes a matrix
            of shape (n_rows, n_features) instead.
        y : list or array
            One label for each row. For a multilabel task, give a list of labels for each row, or a
            0/1 matrix of shape (n_rows, n_labels). With `weak_labels`, a row that is not trusted
            has None. With `votes`, give a table of counts with a column for each class.
        sample_weight : array of shape (n_rows,), optional
            Row weights, used in fitting and in all tuning. A row of weight 0 is left out.
        validation : (X, y) or (X, y, sample_weight), optional
            A validation set, for early stopping and for tuning thresholds. Without one, thresholds
            are tuned by cross-validation.
        groups : array of shape (n_rows,), optional
            Each row's group, such as its author. Cross-validation keeps a group in one fold.
        times : array of shape (n_rows,), optional
            Each row's time. Cross-validation then trains on earlier rows and tests on later ones.
        label_names : list of labels, or dict from label to description, optional
            A model with an encoder uses each name or description as an example of its label. X and
            y may then be left out, for zero-shot classification.
        unlabelled : texts, optional
            Texts with no label, for a model with an encoder to learn from.
        tracker : Tracker, optional
            Receives the learning curves during training, as `TensorBoardTracker` does.
        checkpoints : Checkpoints, optional
            Where to save checkpoints during training, and which checkpoint to resume from.

        Examples
        --------
        >>> TextClassifier().fit(texts, labels).classes_.tolist()
        ['billing', 'delivery']
        """
        from textclf_torch.solvers.trainer import Callbacks
        from textclf_torch.training.featurizing import choose_encoder_precision
        from textclf_torch.training.fit import fit

        descriptions = None if label_names is None else as_descriptions(label_names)
        if descriptions and X is None and y is None:
            X, y = [], []
        if y is None and getattr(self, "weak_labels", None):
            y = [None] * len(self._inputs(X, None))
        # scikit-learn's estimator checks look for the wording of the next two messages.
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        if getattr(y, "shape", ())[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        inputs = self._inputs(X, None)
        validation = _as_validation(validation)
        validation_y = None if validation is None else validation.y
        given = self._given_labels(X, y)
        named = [*(descriptions or ()), *given.classes]
        labels = labels_with(given.y, named, self.out_of_scope, validation_y)
        if order := getattr(self, "label_order", None):
            labels = labels.in_order(order)
        rows = LabelledRows.of(inputs, given.y, sample_weight, labels, groups=groups, times=times)
        rows = given.added_to(rows)
        unlabelled_inputs = None if unlabelled is None else self._inputs(unlabelled, inputs)
        rows = rows.with_texts(descriptions, unlabelled_inputs)
        held_out = self._validation(validation, labels, inputs)
        model = fit(self._settings(), rows, held_out, Callbacks(tracker, checkpoints))
        choose_encoder_precision(model, rows)
        if not len(rows) and not held_out:
            warn(
                "There are no labelled rows, so this model's accuracy has not been measured. It "
                "may be poor, and even worse than always predicting the commonest label. Label "
                "some texts to test it."
            )
        return self._set_model(model)

    def _given_labels(self, X: Any, y: Any) -> GivenLabels:
        return GivenLabels(label_rows(y))

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the raw linear scores (logits), of shape (n_rows, n_labels).

        A binary model returns shape (n_rows,), with the score of the second class in `classes_`.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.

        Examples
        --------
        >>> model.decision_function(texts).shape
        (4,)
        """
        scores = self._fitted().scores(self._inputs(X, self.model_))
        return scores[:, 0] if self.decision_.link == "binary" else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (n_rows, n_labels), with columns in `classes_` order.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.

        Examples
        --------
        >>> model.predict_proba(texts).shape
        (4, 2)
        """
        return self._fitted().probabilities(self._inputs(X, self.model_))

    def predict(self, X: Any, *, min_confidence: float | None = None) -> Any:
        """Return each row's predicted label or labels, in the same type and form as `y` in `fit`.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.
        min_confidence : float, optional
            Abstain below this confidence: the row gets None, or -1 in a 0/1 matrix. The default
            is the cutoff tuned for `target_accuracy`, if that was set. 0 turns abstention off.

        Examples
        --------
        >>> model.predict(["my parcel", "hello"], min_confidence=0.7).tolist()
        ['delivery', None]
        """
        return self.predict_table(X, min_confidence=min_confidence).decoded()

    def predict_top_k(self, X: Any, k: int = 3) -> list[list[tuple[Any, float]]]:
        """Return each row's likeliest labels, as (label, probability) pairs.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.
        k : int
            How many labels to give for each row.

        Examples
        --------
        >>> model.predict_top_k(["my parcel"], k=1)
        [[('delivery', 0.8...)]]
        """
        positions, best = self.predict_table(X, top_k=k).ranked(k)
        rows = zip(self.classes_[positions].tolist(), best.tolist(), strict=True)
        return [list(zip(*row, strict=True)) for row in rows]

    def predict_table(
        self,
        X: Any,
        *,
        top_k: int | None = None,
        probabilities: bool = False,
        min_confidence: float | None = None,
    ) -> Predictions:
        """Return the predict command's table, with each row's predicted label and confidence.

        Call `to_dict` or `to_frame` on the result to get its columns.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.
        top_k : int, optional
            Add columns for this many likeliest labels.
        probabilities : bool
            Add a column for every label's probability.
        min_confidence : float, optional
            Abstain below this confidence, which leaves the row's `predicted` cell empty.

        Examples
        --------
        >>> list(model.predict_table(texts).to_dict())
        ['predicted', 'confidence', 'no_known_feature']
        """
        inputs = self._inputs(X, self._fitted())
        return self.model_.predict(
            inputs, top_k=top_k, with_probabilities=probabilities, min_confidence=min_confidence
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on labelled rows.

        A multilabel row is right only if all of its labels are. A row on which the model abstains
        counts as wrong.

        Parameters
        ----------
        X : list of str, table or matrix
            The rows to predict, in the same form as for `fit`.
        y : list or array
            The rows' true labels, in the same form as for `fit`.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts. By default all rows count equally.

        Examples
        --------
        >>> model.score(texts, labels)
        1.0
        """
        model = self._fitted()
        gold = label_rows(y)
        rows = LabelledRows.of(self._inputs(X, model), gold, sample_weight, model.labels)
        right = model.predict(rows.inputs).given == rows.targets
        if model.labels.multilabel:
            right = right.all(1)
        else:
            # A class unseen in training has a negative index, which must not match an abstention.
            right &= rows.targets >= 0
        if model.labels.form == "lists" and isinstance(gold, list):
            # A label that training never saw has no column, and counts as missed.
            right &= rows.targets.sum(1) == [len(set(row)) for row in gold]
        return float(np.average(right, weights=rows.weights))

    def evaluate(self, X: Any, y: Any, **options: Any) -> "Evaluation":
        """Return metrics such as accuracy and F1, each with a confidence interval.

        These are the same metrics that the evaluate command gives.

        Parameters
        ----------
        X : list of str, table or matrix
            Test rows, which the model was not trained on, in the same form as for `fit`.
        y : list or array
            The rows' true labels, in the same form as for `fit`.
        **options
            Passed to `evaluation.evaluate`. Examples are `groups`, `resamples` and `confidence`.

        Examples
        --------
        >>> model.evaluate(texts, labels).to_dict()["accuracy"]
        1.0
        """
        from textclf_torch.evaluation import encode, evaluate
        from textclf_torch.evaluation.units import Units

        model = self._fitted()
        gold = label_rows(y)
        rows = LabelledRows.of(self._inputs(X, model), gold, None, model.labels)
        predictions = model.predict(rows.inputs)
        encoded = encode(gold, model.labels.decode(predictions.decided), self.classes_.tolist())
        options.setdefault("positive", model.positive)
        options.setdefault("min_confidence", model.decision.min_confidence)
        options.setdefault("out_of_scope", model.settings.out_of_scope)
        units = Units.of(len(rows), options.get("groups"), rows.copy_keys(self._settings()))
        options["groups"] = None if units.are_rows else units
        return evaluate(*encoded, predictions.probabilities, **options)

    def save(self, folder: str | Path) -> None:
        """Write the model to a folder, atomically. `textclf_torch.load` reads it.

        Parameters
        ----------
        folder : str or Path
            A new or empty folder, or one with an earlier model to replace.

        Examples
        --------
        >>> model.save("my_model")
        """
        storage.save(self._fitted(), Path(folder))

    @property
    def coef_(self) -> np.ndarray:
        """The weights, of shape (n_labels, n_features). A binary model has only one row.

        Assign a new array to change the model. The array can also be edited in place, unless the
        model predicts on a GPU, which has its own copy of the weights.
        """
        model = self._fitted()
        return model.weights.T if model.layer is None else _read_only(model.weights.T)

    @coef_.setter
    def coef_(self, value: Any) -> None:
        weights = _as_parameters("coef_", value, self.coef_.shape)
        self._set_parameters(np.ascontiguousarray(weights.T), self.model_.bias)

    @property
    def intercept_(self) -> np.ndarray:
        """The biases, of shape (n_labels,). A binary model has only one.

        As with `coef_`, assign a new array to change the model.
        """
        model = self._fitted()
        return model.bias if model.layer is None else _read_only(model.bias)

    @intercept_.setter
    def intercept_(self, value: Any) -> None:
        bias = _as_parameters("intercept_", value, self.intercept_.shape)
        self._set_parameters(self.model_.weights, bias)

    @property
    def decision_(self) -> Decision:
        """The rule that turns scores into probabilities and labels. Assign to it to change it."""
        return self._fitted().decision

    @decision_.setter
    def decision_(self, decision: Decision) -> None:
        self._fitted().decision = decision

    def _set_parameters(self, weights: np.ndarray, bias: np.ndarray) -> None:
        """Replace the fitted model's weights and bias, including any copy of them on a GPU."""
        model = self.model_
        if model.layer is not None:
            from textclf_torch.solvers.linear import SparseLinear

            model.layer = SparseLinear.from_arrays(weights, bias, model.layer.bias.device)
        model.weights, model.bias = weights, bias
        model.result = replace(model.result, nonzero_weights=int(np.count_nonzero(weights)))
        self.__dict__.pop("_linear", None)

    @property
    def linear_(self) -> "SparseLinear":
        """The weights as a PyTorch `nn.Linear`. On the CPU, it shares its memory with `coef_`."""
        from textclf_torch._core.device import CPU
        from textclf_torch.solvers.linear import SparseLinear

        model = self._fitted()
        if model.layer is not None:
            return cast(SparseLinear, model.layer)
        if "_linear" not in vars(self):
            self._linear = SparseLinear.from_arrays(model.weights, model.bias, CPU)
        return self._linear

    def __getstate__(self) -> dict[str, Any]:
        # Leave out the cached `linear_`. An unpickled copy would not share memory with `coef_`.
        return {name: part for name, part in super().__getstate__().items() if name != "_linear"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @abstractmethod
    def _inputs(self, X: Any, reference: Model | Inputs | None) -> Inputs:
        """Check X, and convert it to a model's `Inputs`.

        `reference` says which columns X must have. It is the fitted model when predicting, the
        training inputs when X is a validation set, and None when X is the training data.
        """

    def _settings(self) -> FitSettings:
        return pick(FitSettings, vars(self))

    def _validation(
        self, validation: Any, labels: LabelSet, reference: Inputs | None
    ) -> LabelledRows | None:
        """Encode the `validation` argument with the training rows' labels and columns."""
        if (given := _as_validation(validation)) is None:
            return None
        return validation_rows(
            self._inputs(given.X, reference), given.y, given.sample_weight, labels
        )

    def _set_model(self, model: Model) -> Self:
        self.__dict__.pop("_linear", None)
        # Free the unpruned model and the teacher, which may be far larger than this model. Only the
        # train command's report needs them.
        model.details.unlimited = model.details.teacher = None
        self.model_ = model
        return self

    def _fitted(self) -> Model:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.model_
