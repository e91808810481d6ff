"""`TextClassifier`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from textclf_torch.data import ReadOptions
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import Classifier
from textclf_torch.estimators.tables import is_table, table_inputs
from textclf_torch.estimators.vectorizer import TextVectorizer
from textclf_torch.features import as_texts
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.inference.model import Model
from textclf_torch.inspection.explanation import (
    Explanation,
    TopTerms,
    explain_prediction,
    top_terms,
)
from textclf_torch.training.featurizing import count_on_host
from textclf_torch.training.rows import Batches
from textclf_torch.training.settings import BlockSettings, TextSettings, check, ngram_settings

if TYPE_CHECKING:
    from textclf_torch.training.checkpoints import Checkpoints
    from textclf_torch.training.tracking import Tracker


@dataclass(kw_only=True, eq=False, repr=False)
class TextClassifier(BlockSettings, Classifier):
    """A linear classifier for raw text.

    Parameters
    ----------
    features : TextVectorizer, optional
        By default TF-IDF of words and bigrams, counts for Naive Bayes, and a search for "auto".
    encoder : str, optional
        Adds a frozen pretrained encoder: "small", "base", "multilingual", a Hub id or a folder.
    encoder_revision : str, optional
        A commit, branch or tag of the Hub. The saved model pins the commit that it stood for.
    encoder_pooling : {"mean", "cls", "max", "last"}, optional
        By default what the encoder's files ask for.
    encoder_prefix : str, optional
        Goes before each text. By default what the encoder needs.
    encoder_max_tokens : int
        How much of a text the encoder reads, in windows.
    encoder_precision : {"auto", "float32", "bfloat16"}
        "auto" is bfloat16 where the hardware has it.
    encoder_copy : bool
        Save the encoder's files with the model, which then works offline.
    text : str or list of str
        The column of texts, where X is a DataFrame or a dictionary of columns.
    numeric, categorical : list of str, optional
        Other columns of X to use as features.
    model : {"logistic", "ovr", "svm", "nbsvm", "naive_bayes", "auto"}
        "auto" blends several models, chosen on the training rows, into one calibrated layer.
    class_weight : "balanced" or dict, optional
        Weights by label. Labels that a dict leaves out weigh 1.
    resample : {"over", "under"}, optional
        Repeat rows up to the largest class, or draw them down to the smallest.
    bias : bool
        Fit an intercept, which is never penalised.
    variant : {"multinomial", "binarized", "bernoulli", "complement"}
        The kind of Naive Bayes.
    alpha : float
        The smoothing of "naive_bayes" and "nbsvm".
    metric : {"accuracy", "micro_f1", "macro_f1"}
        What "auto" and multilabel thresholds aim at.
    time_budget : float, optional
        Seconds for the search of "auto".
    max_megabytes : float, optional
        Prune and quantize the n-grams until the saved model fits in this many millions of bytes.
    loss : {"auto", "focal", "label_smoothing"}, callable or dict
        "auto" is the model's own. Or any `loss(scores, targets)`, or `{"_target_": name, ...}`.
    penalty : {"l2", "l1", "elastic_net", "weight_decay", "none"}
    C : float, optional
        The inverse of the penalty's strength, as in scikit-learn. By default 30, or 1 for an SVM.
    strength : float, optional
        In place of C: 1 / (C * rows), which is PyTorch's weight decay.
    l1_ratio : float
        L1's share of "elastic_net".
    optimizer : {"auto", "cg", "lbfgs", "sgd", "adam"}, callable or dict
        "auto" takes the fastest solver for the objective. On a GPU that is usually "cg", which
        solves many fits at once. Or any `torch.optim` class, a `functools.partial` of one, or
        `{"_target_": name, ...}`.
    lr : float, optional
        The learning rate of "sgd" and "adam", which by default follows from the features, or
        of a `torch.optim` class.
    momentum : float
        The momentum of "sgd".
    schedule : {"linear", "cosine", "constant"}
        How the learning rate decays.
    lazy : bool
        Let a minibatch step touch only its batch's features. It runs on the CPU.
    tolerance : float
        A full-batch solver stops when the objective is this near its least, relatively.
    device : {"auto", "cpu", "cuda", "cuda:N"}
    epochs : int, optional
        Epochs, or the most iterations of a full-batch solver.
    batch_size : int
        The rows in a step of "sgd", "adam" or a `torch.optim` class.
    patience : int, optional
        Stop after this many steps with no better validation loss.
    positive : label, optional
        The label that a threshold or target is for. Only 0/1, true/false and yes/no need none.
    threshold : float, optional
        The probability from which that label is predicted.
    target_precision, target_recall : float, optional
        Tune the threshold on held-out training rows to reach one of these, with a margin.
    target_accuracy : float, optional
        Abstain below the confidence at which the answers to held-out rows reach this accuracy.
    calibrate : bool
        Fit a temperature and the biases to held-out rows, so that probabilities come true.
    group_duplicates : bool
        Keep copies of a text on one side of every split, and count held-out copies once.
    seed : int
        The seed of shuffling, resampling and inner folds.
    verbose : bool
        Show progress bars.

    Examples
    --------
    >>> TextClassifier(C=10).fit(texts, labels).predict(["My parcel has not come"]).tolist()
    ['delivery']
    """

    features: TextVectorizer | None = None
    text: str | list[str] = "text"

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

        In a `torch.distributed` group every rank gives its own share, and all get the same model.

        Parameters
        ----------
        batches : iterable of (texts, labels)
        validation, tracker, checkpoints : as for `fit`
        scratch : Path, optional
            A folder for the counts, so that memory does not grow with the corpus.

        Examples
        --------
        >>> TextClassifier().fit_stream([(texts, labels), (texts, labels)]).n_rows_
        8
        """
        from textclf_torch.training.fit import fit
        from textclf_torch.training.trainer import Callbacks

        rows = Batches(batches, scratch, lambda labels: self._validation(validation, labels, None))
        return self._adopt(fit(self._settings(), rows, None, Callbacks(tracker, checkpoints)))

    def explain(self, text: Any, label: Any = None, against: Any = None) -> Explanation:
        """Split one text's score into a bias and its terms' contributions, exactly.

        Parameters
        ----------
        text : str, or one row of a table as a dictionary or a Series
        label : label, optional
            The label to explain. By default the predicted one or, of several, the likeliest.
        against : label, optional
            Explain how far `label` scores above this one.

        Examples
        --------
        >>> model.explain("a late parcel").terms[0][0]
        'parcel'
        """
        X = {name: [cell] for name, cell in text.items()} if hasattr(text, "items") else [text]
        row = self._inputs(X, model := self._fitted())
        found = explain_prediction(model, row, label, against)
        return max(found.explanations, key=lambda one: found.probabilities[one.label])

    def top_terms(self, n_terms: int = 10) -> TopTerms:
        """Return a dictionary from each label to its strongest (term, weight) pairs.

        Parameters
        ----------
        n_terms : int
            How many to give for each label.

        Examples
        --------
        >>> [term for term, _ in model.top_terms(2)["delivery"]]
        ['is', 'parcel']
        """
        return top_terms(self._fitted(), n_terms)

    @property
    def vectorizer_(self) -> TextVectorizer:
        """The fitted n-gram features."""
        return TextVectorizer.of(self._fitted().featurizer("ngrams"))

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn; `features__min_df` and the like also work while features is None."""
        nested = any(name.startswith("features__") for name in params)
        if nested and params.get("features", self.features) is None:
            suited = ngram_settings(TextSettings(model=params.get("model", self.model)))
            params["features"] = TextVectorizer(**vars(suited))
        return super().set_params(**params)  # type: ignore[no-any-return]

    def _settings(self) -> TextSettings:
        if not isinstance(self.features, TextVectorizer | None):
            raise InputError("features must be a TextVectorizer, or None.")
        features = None if self.features is None else self.features._settings()
        blocks = {one.name: getattr(self, one.name) for one in fields(BlockSettings)}
        blocks["encoder"] = str(self.encoder) if isinstance(self.encoder, Path) else self.encoder
        return TextSettings(**vars(super()._settings()), **blocks, features=features)

    def _adopt(self, model: Model) -> Self:
        if self.text != "text":
            model.columns.setdefault("text", list(ReadOptions(self.text).text_columns))
        return super()._adopt(model)

    def _inputs(self, X: Any, like: Model | Inputs | None) -> Inputs:
        if isinstance(X, Counts):
            return Inputs(prepared={"ngrams": X})
        if not is_table(X):
            return Inputs(as_texts(X))
        columns = like.columns if isinstance(like, Model) else self.feature_columns
        return table_inputs(X, {"text": ReadOptions(self.text).text_columns, **columns})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, string=True, two_d_array=False)
        return tags
