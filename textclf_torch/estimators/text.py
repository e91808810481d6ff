"""`TextClassifier`, the estimator that takes raw text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from textclf_torch._core.frames import column_names, python_values
from textclf_torch.data import ReadOptions
from textclf_torch.data.cells import as_numbers
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.estimators.given_labels import GivenLabels
from textclf_torch.estimators.vectorizer import TextVectorizer
from textclf_torch.explanations.terms import Explanation, TopTerms, explain_prediction, top_terms
from textclf_torch.features.base import Inputs, as_texts
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import check, ngram_settings
from textclf_torch.settings.declaration import documented, pick, setting
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.featurizing import count_on_host
from textclf_torch.training.rows import Batches

if TYPE_CHECKING:
    from textclf_torch.solvers.checkpoints import Checkpoints
    from textclf_torch.solvers.tracking import Tracker


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TextClassifier(TextSettings, BaseClassifier):
    """A linear classifier for raw text.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> TextClassifier(C=10).fit(texts, labels).predict(["My parcel has not come"]).tolist()
    ['delivery']
    """

    text: str | list[str] = setting(None, ReadOptions.text)
    """The column of texts, or several to join, when X is a DataFrame or a dictionary of columns."""

    def count(self, texts: Any) -> Counts:
        """Tokenize texts and count their n-grams, so that several fits can reuse the counts.

        `fit` and `predict` accept the result, or rows taken from it, in place of the texts.

        Parameters
        ----------
        texts : list, array or Series of str
            The texts to count.

        Examples
        --------
        >>> model.predict(model.count(texts).take([0])).tolist()
        ['delivery']
        """
        settings = self._settings()
        check(settings)
        return count_on_host(settings, as_texts(texts))

    def fit_stream(
        self,
        batches: Iterable[tuple[Any, Any]],
        validation: tuple[Any, ...] | None = None,
        *,
        scratch: Path | None = None,
        tracker: "Tracker | None" = None,
        checkpoints: "Checkpoints | None" = None,
    ) -> Self:
        """Fit on a corpus that comes in batches, using hashed features in place of a vocabulary.

        The batches are read only once. In a `torch.distributed` group, each rank passes its own
        batches, and every rank ends up with the same model.

        Parameters
        ----------
        batches : iterable of (texts, labels)
            The training rows. A generator will do.
        validation : (X, y) or (X, y, sample_weight), optional
            A validation set, for early stopping and for tuning thresholds.
        scratch : Path, optional
            A folder in which to keep the batches' n-gram counts during training. Without it they
            are kept in memory, which then grows with the corpus.
        tracker : Tracker, optional
            Receives the learning curves during training.
        checkpoints : Checkpoints, optional
            Where to save checkpoints during training, and which checkpoint to resume from.

        Examples
        --------
        >>> TextClassifier().fit_stream([(texts, labels)] * 2).classes_.tolist()
        ['billing', 'delivery']
        """
        from textclf_torch.solvers.trainer import Callbacks
        from textclf_torch.training.fit import fit

        rows = Batches(batches, scratch, lambda labels: self._validation(validation, labels, None))
        return self._set_model(fit(self._settings(), rows, None, Callbacks(tracker, checkpoints)))

    def explain(self, text: Any, label: Any = None, against: Any = None) -> Explanation:
        """Explain one text's score, as an exact sum of the bias and each term's contribution.

        Parameters
        ----------
        text : str, dict or Series
            The text. For a model that reads several columns, give one row of the table.
        label : label, optional
            The label to explain. The default is the likeliest of the predicted labels.
        against : label, optional
            Another label. The explanation is then of how much higher `label` scores than it.

        Examples
        --------
        >>> model.explain("a late parcel").terms[0][0]
        'parcel'
        """
        X = {name: [cell] for name, cell in text.items()} if hasattr(text, "items") else [text]
        model = self._fitted()
        result = explain_prediction(model, self._inputs(X, model), label, against)
        return max(result.explanations, key=lambda explained: result.probabilities[explained.label])

    def top_terms(self, n_terms: int = 10) -> TopTerms:
        """Return a dictionary from each label to the (term, weight) pairs that most favour it.

        Parameters
        ----------
        n_terms : int
            How many terms to give for each label.

        Examples
        --------
        >>> sorted(term for term, _ in model.top_terms(2)["delivery"])
        ['is', 'parcel']
        """
        return top_terms(self._fitted(), n_terms)

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The model's n-gram vocabulary and weighting, as a fitted `TextVectorizer`."""
        ngrams = self._fitted().ngram_block
        assert ngrams
        return TextVectorizer.of(ngrams)

    @property
    def weak_labels_(self) -> dict[str, Any] | None:
        """With `weak_labels`, the accuracy of each source and of the model on the trusted rows."""
        return self._fitted().details.weak_labels

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Nested ones such as `features__min_df` work even if features is None."""
        nested = any(name.startswith("features__") for name in params)
        if nested and params.get("features", self.features) is None:
            defaults = ngram_settings(TextSettings(model=params.get("model", self.model)))
            params["features"] = TextVectorizer(**vars(defaults))
        return super().set_params(**params)  # type: ignore[no-any-return]

    def _settings(self) -> TextSettings:
        if not isinstance(self.features, TextVectorizer | None):
            raise InputError(
                "`features` must be a TextVectorizer, such as TextVectorizer(min_df=2), or None "
                "for the default features."
            )
        features = None if self.features is None else self.features._settings()
        encoder = str(self.encoder) if isinstance(self.encoder, Path) else self.encoder
        return pick(TextSettings, vars(self) | {"features": features, "encoder": encoder})

    def _given_labels(self, X: Any, y: Any) -> GivenLabels:
        check(self._settings())
        if self.votes:
            return GivenLabels.from_counts(y)
        if not self.weak_sources:
            return super()._given_labels(X, y)
        if column_names(X) is None:
            raise InputError(
                "`weak_labels` names columns, so X must be a DataFrame or a dictionary of columns."
            )
        request = ColumnRequest(other=dict.fromkeys(self.weak_sources, "weak_labels"))
        return GivenLabels.from_sources(y, _requested_columns(X, request))

    def _set_model(self, model: Model) -> Self:
        if self.text != "text":
            model.columns.setdefault("text", list(ReadOptions(self.text).text_columns))
        return super()._set_model(model)

    def _inputs(self, X: Any, reference: Model | Inputs | None) -> Inputs:
        if isinstance(X, Counts):
            return Inputs(prepared={"ngrams": X})
        if column_names(X) is None:
            if self.text_pair:
                raise InputError(
                    "`text_pair` names a column, so X must be a DataFrame or a dictionary of "
                    "columns that has both texts."
                )
            return Inputs(as_texts(X))
        columns = reference.columns if isinstance(reference, Model) else self.feature_columns
        decimals = reference.decimals if isinstance(reference, Model) else {}
        return _table_inputs(X, {"text": ReadOptions(self.text).text_columns, **columns}, decimals)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, string=True, two_d_array=False)
        return tags


def _table_inputs(
    X: Any, columns: Mapping[str, Sequence[str]], decimals: Mapping[str, str]
) -> Inputs:
    """Convert a DataFrame, or a dictionary of columns, to a model's `Inputs`.

    `columns` has the names of the "text", "numeric" and "categorical" columns, which are matched as
    a file's header would be. Several text columns are joined by line breaks. `decimals` has each
    numeric column's decimal mark from training.
    """
    roles = "text_pair", "numeric", "categorical"
    other = {name: role for role in roles for name in columns.get(role, ())}
    request = ColumnRequest(tuple(columns["text"]), other=dict(other))
    cells = _requested_columns(X, request)
    for name in columns.get("numeric", ()):
        # Only check that the cells are numbers. The featurizer converts the cells later.
        as_numbers(cells[name], name, trained=decimals.get(name))
    parts = zip(*(as_texts(cells[name]) for name in request.text), strict=True)
    texts = ["\n".join(filter(None, row)) for row in parts]
    return Inputs(texts, columns={name: cells[name] for name in other})


def _requested_columns(X: Any, request: ColumnRequest) -> dict[str, list[Any]]:
    keys = column_names(X) or []
    positions = request.locate(Path("X"), list(map(str, keys)))
    cells = {name: _as_list(X[keys[position]], name) for name, position in positions.items()}
    if len(set(map(len, cells.values()))) > 1:
        raise InputError(
            "The columns of X differ in length. Give every column one value for each row."
        )
    return cells


def _as_list(column: Any, name: str) -> list[Any]:
    if isinstance(column, str) or not hasattr(column, "__len__"):
        raise InputError(
            f'The column "{name}" of X is a single value. Give a list with one value for each row.'
        )
    return python_values(column)
