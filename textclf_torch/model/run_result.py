"""`RunResult`: the results of a train or evaluate command, such as row counts and scores.

runs/results/run.py makes the value. metrics.json comes from `RunResult.to_metrics`, and the
terminal's summary, the report and the model's card come from `describe` in wording.py. These
modules are in model/ because every saved model has a card, even if no run trained the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.scores import METRICS

if TYPE_CHECKING:
    # The report of a comparison imports this module, and must not wait for the kernels to load.
    from textclf_torch.model.model import Model
    from textclf_torch.settings.run_config import RunConfig

# In `Mistake.causes`, the name of the contribution of the text's n-grams.
WORDS = "the words"


class RowCounts(NamedTuple):
    """How many rows a run used for each purpose. `train` is None for a model that was loaded.

    `test_copies` counts the test rows that duplicate a training row, and is None if that was not
    checked. `left_out` counts the rows that were dropped to keep duplicates out of held-out sets.
    `too_few_to_test` is a sentence on why the data is too small to hold out test rows, if it is.
    """

    train: int | None
    validation: int
    test: int
    test_copies: int | None = None
    left_out: int = 0
    too_few_to_test: str | None = None


class FoldScores(Protocol):
    """The interface of `training`'s `CrossValidation`, which model/ is not allowed to import."""

    @property
    def folds(self) -> Sequence[Mapping[str, float]]: ...

    def mean(self, metric: str) -> float: ...

    def std(self, metric: str) -> float: ...

    def to_dict(self) -> dict[str, Any]: ...


class SearchResult(NamedTuple):
    """The result of `model="auto"`, which combines candidate models (members) into a blend.

    `tried` has the settings and scores of each candidate, and `chosen` describes the final blend.
    `out_of_fold` has the blend's cross-validated scores, unless there were too few rows for them.
    `blend_folds` and `member_folds` have the scores in each fold, of the blend and of its members.
    """

    tried: list[dict[str, Any]]
    chosen: str
    out_of_fold: dict[str, float] | None
    blend_folds: list[dict[str, float]]
    member_folds: list[list[dict[str, float]]]


class FewLabelUse(NamedTuple):
    """How a model with few labelled rows used the labels' names and any unlabelled texts.

    In training, each label's name counted as much as `name_weight` rows. 0 means names were unused.
    """

    name_weight: float
    n_unlabelled: int
    unlabelled_used: bool


class PairedScores(NamedTuple):
    """The scores of the saved model, and of a larger one: its unpruned version or its teacher.

    Both models were scored on the same rows, and `split` says which: "test" or "validation".
    """

    split: str
    saved: dict[str, float]
    larger: dict[str, float]


class Pruning(NamedTuple):
    """A model's size under `max_megabytes`, and its size before it was pruned to that limit."""

    megabytes: float
    unpruned_megabytes: float
    unpruned_features: int


class Distillation(NamedTuple):
    """How a distilled model, the student, compares with the encoder model that taught it.

    The speeds are in texts a second. `agreement` is the share of a random sample of unlabelled
    texts on which the two models give the same label.
    """

    scores: PairedScores | None
    student_speed: float
    teacher_speed: float
    agreement: float | None


class TargetScore(NamedTuple):
    """A test score that the user set a target for, such as the recall of `target_recall=0.9`.

    `verdict` completes the sentence "The target of 0.9 is ...", as "met" and "missed" do.
    """

    title: str
    score: float
    interval: Interval | None
    target: float
    met: bool
    verdict: str

    @property
    def sentence(self) -> str:
        return f"The target of {self.target:g} is {self.verdict}."


class ClassShare(NamedTuple):
    """The share of the unlabelled texts that a model gives one label, and a few of those texts."""

    label: str
    share: float
    examples: Sequence[str]


class Round(NamedTuple):
    """One round of labelling: the first run, or an update of the round before it.

    `score` is the `metric` on that round's test rows. `previous_score` is the previous round's
    model on the same rows, and `gain` is the difference. These are None if there were no such rows.
    `added` includes the `added_to_test` rows of a random sample. `unchanged` counts the given rows
    that only repeated an old label.
    """

    round: int
    train_rows: int
    test_rows: int
    metric: str
    score: float | None = None
    interval: Interval | None = None
    added: int = 0
    added_to_test: int = 0
    corrected: int = 0
    unchanged: int = 0
    new_labels: Sequence[str] = ()
    previous_score: float | None = None
    gain: float | None = None
    gain_interval: Interval | None = None
    p_value: float | None = None


class Forecast(NamedTuple):
    """Whether labelling `more_rows` is "likely" or "unlikely" to help, or that is "unclear".

    `gain` is the expected rise in the score, and `optimistic_gain` allows for its uncertainty.
    """

    verdict: str
    more_rows: int
    gain: float
    optimistic_gain: float


class Mistake(NamedTuple):
    """A test row that the model got wrong, with the evidence that misled the model.

    A span is (start, end, contribution) in `text`, and spans may overlap. A positive contribution
    favours the wrong prediction, and a negative one opposes it. For a multilabel row, `about` names
    the label that the confidence and the spans refer to. `causes` has (source, contribution) pairs,
    with the main cause first. A source is the words, a column, the encoder, the bias or the
    threshold. `place` tells the user where to find the row, as in "test.csv, row 12".
    """

    text: str
    label: str | Sequence[str]
    predicted: str | Sequence[str]
    confidence: float
    spans: Sequence[tuple[int, int, float]] = ()
    about: str | None = None
    causes: Sequence[tuple[str, float]] = ()
    place: str | None = None

    @property
    def words_decided(self) -> bool:
        """Whether the text's words were the mistake's main cause. True if `causes` is empty."""
        return not self.causes or self.causes[0][0] == WORDS


class Example(NamedTuple):
    """The start of a test row's text, and where to find the row, as in "test.csv, row 12"."""

    text: str
    place: str


class OperatingPoint(NamedTuple):
    """The test precision and recall at one probability threshold.

    `threshold` is None for a multilabel model whose labels have different thresholds. `flagged` is
    the share of test rows that get the label. If no row gets the label, `precision` is None.
    `false_alarms` counts the wrong predictions of the label.
    """

    threshold: float | None
    precision: float | None
    recall: float
    flagged: float
    false_alarms: int = 0


class ThresholdAdvice(NamedTuple):
    """The threshold at which the test "precision" or "recall" reaches `target`, with a margin."""

    metric: str
    target: float
    point: OperatingPoint


class Thresholds(NamedTuple):
    """How a label's test precision and recall change with its probability threshold.

    `in_use` is the point at the model's own threshold, and `others` are the points at round-number
    thresholds. `curve` has (recall, precision) points to plot. If `label` is None, the scores are
    micro-averaged over all labels. `abstains` is true if the model also abstains on unsure rows.
    These scores ignore abstention. `advice` has the thresholds to recommend.
    """

    label: str | None
    in_use: OperatingPoint | None
    others: Sequence[OperatingPoint]
    curve: Sequence[tuple[float, float]]
    abstains: bool = False
    advice: Sequence[ThresholdAdvice] = ()

    @property
    def rows(self) -> list[OperatingPoint]:
        """All the points in order of threshold, for the report's table."""
        points = [self.in_use, *self.others] if self.in_use else self.others
        return sorted(points, key=lambda point: point.threshold or 0)


@dataclass(frozen=True)
class RunResult:
    """A model and a run's results. Without a run, `RunResult(model)` suffices for a model card."""

    model: "Model"
    config: "RunConfig | None" = None
    rows: RowCounts | None = None
    # The folder that later commands can load the model from, as the user would type it.
    folder: str = ""
    # The file of unlabelled texts that an update chose from, as the user would type it.
    pool_path: str = ""
    # The name of the data set for the report's title, and the names of its files by their role:
    # "train", "validation" or "test". The file names have no folders, since the card shows them.
    data_name: str = ""
    file_names: Mapping[str, str] = field(default_factory=dict)
    # A checksum that identifies the test rows, so that `compare` can pair runs.
    test_source: str | None = None
    # The number of training rows of each label.
    train_counts: Mapping[str, int] = field(default_factory=dict)
    processes: int = 1
    seconds: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    test: Evaluation | None = None
    # The scores of the test rows that duplicate no training row, if only some test rows do.
    test_without_copies: Evaluation | None = None
    validation: Mapping[str, float] | None = None
    cv: FoldScores | None = None
    pruning_scores: PairedScores | None = None
    distillation: Distillation | None = None

    # For an updated run: every round so far, and what two more would gain.
    rounds: Sequence[Round] = ()
    forecast: Forecast | None = None

    # The name of the file of the texts that would teach the model most, if one was written.
    to_label_file: str | None = None
    # If a run has no labelled rows to be scored on, it writes a random sample of the unlabelled
    # texts for the user to label, and reports each label's predicted share of the other texts.
    sample_file: str | None = None
    sample_rows: int = 0
    shares: Sequence[ClassShare] = ()

    # The remaining fields are mainly for the report.
    top_terms: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    mistakes: Sequence[Mistake] = ()
    # A few rows for each pair of a true label and a wrong prediction.
    confused_rows: Mapping[tuple[str, str], Sequence[Example]] = field(default_factory=dict)
    thresholds: Thresholds | None = None

    @property
    def search(self) -> SearchResult | None:
        """What `model="auto"` tried and chose, or None if no search trained this model."""
        search = self.model.details.search
        if not search:
            return None
        return SearchResult(
            tried=search["tried"],
            chosen=search["chosen"],
            out_of_fold=search["cv"],
            blend_folds=search["folds"]["blend"] or [],
            member_folds=search["folds"]["members"],
        )

    @property
    def few_labels(self) -> FewLabelUse | None:
        """How training used label names and unlabelled texts, or None if it considered neither."""
        use = self.model.details.few_labels
        if not use:
            return None
        return FewLabelUse(use["name_weight"], use["unlabelled_texts"], use["unlabelled_used"])

    @property
    def pruning(self) -> Pruning | None:
        """The model's size before and after pruning, or None if training had no size limit."""
        size = self.model.details.size
        if size is None:
            return None
        unpruned = size["unlimited"]
        return Pruning(size["megabytes"], unpruned["megabytes"], unpruned["features"])

    def to_metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json. This needs `rows`, which only a run sets."""
        assert self.rows is not None
        model, rows = self.model, self.rows
        metrics: dict[str, Any] = {
            "data": {
                "train_rows": rows.train,
                "validation_rows": rows.validation,
                "test_rows": rows.test,
                "test_rows_in_train": rows.test_copies,
                "rows_left_out": rows.left_out,
                "too_few_to_test": rows.too_few_to_test,
                "labels": model.labels.names,
                "multilabel": model.labels.multilabel,
                "ordered": model.labels.ordered,
                "features": len(model.weights),
                "test_source": self.test_source,
            },
            "fit": {
                "model": model.settings.model,
                **{key: value for key, value in vars(model.result).items() if key != "curves"},
                "processes": self.processes,
                "device": model.details.device,
            },
            **_decision_metrics(model),
        }
        if model.details.search:
            metrics["search"] = model.details.search
        if model.details.few_labels:
            metrics["few_labels"] = dict(model.details.few_labels)
        if model.details.weak_labels:
            metrics["weak_labels"] = model.details.weak_labels
        if self.shares:
            metrics["few_labels"]["shares"] = {share.label: share.share for share in self.shares}
            metrics["few_labels"]["sample_rows"] = self.sample_rows
        if self.rounds:
            metrics["rounds"] = [entry._asdict() for entry in self.rounds]
            metrics["more_labels"] = self.forecast._asdict() if self.forecast else None
        if self.cv:
            metrics["cv"] = self.cv.to_dict()
        if self.validation:
            metrics["validation"] = dict(self.validation)
        if self.test:
            metrics["test"] = self.test.to_dict()
        if rows.test_copies:
            metrics["test_without_copies"] = _main_scores(self.test_without_copies)
        if size := model.details.size:
            saved, larger = _by_split(self.pruning_scores)
            limit = {"max_megabytes": model.settings.max_megabytes}
            metrics["size"] = limit | size | saved | {"unlimited": size["unlimited"] | larger}
        if self.distillation:
            metrics["distillation"] = _distillation_metrics(self.distillation)
        return metrics | {"seconds": dict(self.seconds), "warnings": list(self.warnings)}


def _decision_metrics(model: "Model") -> dict[str, Any]:
    """Return the entries of metrics.json about the model's thresholds and targets."""
    metrics: dict[str, Any] = {}
    if thresholds := model.thresholds:
        metrics["thresholds"] = thresholds
    if target := model.settings.targets.for_label:
        if model.threshold_label is None:
            metric, label = f"micro_{target.metric}", None
        else:
            metric, label = target.metric, model.labels.names[model.threshold_label]
        metrics["target"] = {"metric": metric, "label": label, "value": target.value}
    if model.decision.min_confidence is not None:
        metrics["min_confidence"] = model.decision.min_confidence
    if unsupported := model.details.unsupported_targets:
        metrics["unsupported_targets"] = [unmet._asdict() for unmet in unsupported]
    return metrics


def _main_scores(evaluation: Evaluation | None) -> dict[str, Any] | None:
    if evaluation is None:
        return None
    scores = {key: evaluation.scores[key] for key in METRICS}
    intervals = {key: evaluation.intervals[key] for key in METRICS if evaluation.intervals}
    return {"rows": evaluation.rows, **scores, "intervals": intervals}


def _by_split(scores: PairedScores | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the saved and the larger model's scores, each as in {"test": {"accuracy": 0.9}}."""
    if scores is None:
        return {}, {}
    return {scores.split: scores.saved}, {scores.split: scores.larger}


def _distillation_metrics(distillation: Distillation) -> dict[str, Any]:
    student, teacher = _by_split(distillation.scores)
    return {
        "student": student | {"texts_per_second": distillation.student_speed},
        "teacher": teacher | {"texts_per_second": distillation.teacher_speed},
        "agreement": distillation.agreement,
    }
