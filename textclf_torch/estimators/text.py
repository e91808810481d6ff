"""`TextClassifier`, the estimator that takes raw text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from textclf_torch.data import ReadOptions
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.estimators.tables import table_inputs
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
        """Count terms once. `fit` and `predict` take any rows of the result in place of texts.

        Parameters
        ----------
        texts : list, array or Series of str

        Examples
        --------
        >>> model.predict(model.count(texts).take([0])).tolist()
        ['delivery']
        """
        check(settings := self._settings())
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
        """Fit hashed features and a model in one pass over batches.

        In a `torch.distributed` group each rank passes its own batches, and all get one model.

        Parameters
        ----------
        batches : iterable of (texts, labels)
        validation, tracker, checkpoints : as for `fit`
        scratch : Path, optional
            A folder for the counts, so that memory does not grow with the corpus.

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
        """Split one text's score into a bias and its terms' contributions, exactly.

        Parameters
        ----------
        text : str, or one row of a table as a dictionary or a Series
        label : label, optional
            The label to explain. The default is the likeliest of the predicted labels.
        against : label, optional
            Explain how far `label` scores above this one.

        Examples
        --------
        >>> model.explain("a late parcel").terms[0][0]
        'parcel'
        """
        X = {name: [cell] for name, cell in text.items()} if hasattr(text, "items") else [text]
        row = self._inputs(X, model := self._fitted())
        result = explain_prediction(model, row, label, against)
        return max(result.explanations, key=lambda one: result.probabilities[one.label])

    def top_terms(self, n_terms: int = 10) -> TopTerms:
        """Return a dictionary from each label to its strongest (term, weight) pairs.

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
        """The fitted n-gram features."""
        ngrams = self._fitted().ngram_block
        assert ngrams
        return TextVectorizer.of(ngrams)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Nested ones such as `features__min_df` work even if features is None."""
        nested = any(name.startswith("features__") for name in params)
        if nested and params.get("features", self.features) is None:
            defaults = ngram_settings(TextSettings(model=params.get("model", self.model)))
            params["features"] = TextVectorizer(**vars(defaults))
        return super().set_params(**params)  # type: ignore[no-any-return]

    def _settings(self) -> TextSettings:
        if not isinstance(self.features, TextVectorizer | None):
            raise InputError("features must be a TextVectorizer, or None.")
        features = None if self.features is None else self.features._settings()
        encoder = str(self.encoder) if isinstance(self.encoder, Path) else self.encoder
        return pick(TextSettings, vars(self) | {"features": features, "encoder": encoder})

    def _set_model(self, model: Model) -> Self:
        if self.text != "text":
            model.columns.setdefault("text", list(ReadOptions(self.text).text_columns))
        return super()._set_model(model)

    def _inputs(self, X: Any, reference: Model | Inputs | None) -> Inputs:
        if isinstance(X, Counts):
            return Inputs(prepared={"ngrams": X})
        if not (isinstance(X, Mapping) or hasattr(X, "columns")):
            return Inputs(as_texts(X))
        columns = reference.columns if isinstance(reference, Model) else self.feature_columns
        decimals = reference.decimals if isinstance(reference, Model) else {}
        return table_inputs(X, {"text": ReadOptions(self.text).text_columns, **columns}, decimals)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, string=True, two_d_array=False)
        return tags
