"""Write the lines that summarise a run and its model, such as "Rows: 240 train, 60 test".

Each line is a `Fact`. `describe` in wording.py chooses which facts the terminal, the report and the
model card show, and in what order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from textclf_torch._core.formatting import count_of, listing
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.formatting import metric_title, score_title
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.sections import (
    Fact,
    Medium,
    Score,
)
from textclf_torch.evaluation.summary import (
    main_metrics,
    out_of_scope_tiles,
    score_of,
    task_score_title,
)
from textclf_torch.model.run_result import RunResult, TargetScore


@dataclass(frozen=True)
class RunFacts:
    """Each method returns the summary lines on one topic, or [] if the topic does not apply.

    Some lines, such as those from `model()` and `fit()`, may name local folders. They must not go
    on the model card, which is meant to be shared.
    """

    result: RunResult
    medium: Medium
    max_items: int
    respell: Callable[[str], str]

    def quoted(self, names: Sequence[str]) -> str:
        return listing([self.medium.quote(name) for name in names], self.max_items)

    def unsupported_targets(self) -> list[Fact]:
        """Report any target, such as `target_recall`, that no threshold could reach in tuning."""
        model = self.result.model
        unsupported = model.details.unsupported_targets
        # These messages quote labels without escaping them, which is not safe in Markdown.
        if unsupported and self.medium is not Medium.CARD:
            return [Fact("Target not met", self.respell(" ".join(map(str, unsupported))))]
        # A loaded model has no `details`. Its missed targets show only as cutoffs set to NEVER.
        if never := [label for label, threshold in model.thresholds.items() if threshold == NEVER]:
            outcome = f"never gives {self.quoted(never)}"
        elif model.decision.min_confidence == NEVER:
            outcome = "answers no row"
        else:
            return []
        text = f"The target could not be reached on held-out rows, so the model {outcome}."
        return [Fact("Target not met", text)]

    def targets(self) -> list[Fact]:
        sentences = [
            f"Test {target.title}: {Score(target.score, target.interval)}. {target.sentence}"
            for target in target_scores(self.result)
        ]
        return [Fact("Target", " ".join(sentences))] if sentences else []

    def rounds(self) -> list[Fact]:
        """Say what an update changed, what that gained, and whether to label more."""
        if not self.result.rounds:
            return []
        last, forecast = self.result.rounds[-1], self.result.forecast
        text = f"added {count_of(last.added, 'row')}"
        if last.added_to_test:
            text += f" ({last.added_to_test:,} from a random sample, as test rows)"
        text += f" and corrected {count_of(last.corrected, 'label')}"
        if last.unchanged:
            text += f"; {count_of(last.unchanged, 'row')} had no change"
        if last.new_labels:
            text += f". These labels are new: {self.quoted(last.new_labels)}"
        facts = [Fact(f"Round {last.round}", text)]
        if last.gain is None or last.gain_interval is None:
            text = "unknown, because there are no test rows that neither model was trained on"
            return [*facts, Fact("Gain", text)]
        low, high = (f"{100 * bound:+.1f}" for bound in last.gain_interval)
        text = (
            f"{100 * last.gain:+.1f} points (interval {low} to {high}): on the same "
            f"{count_of(last.test_rows, 'test row')}, {score_title(last.metric)} went from "
            f"{last.previous_score:.3f} to {last.score:.3f}"
        )
        if last.gain_interval.low <= 0 <= last.gain_interval.high:
            text += ". A change of this size could be chance"
        facts.append(Fact("Gain", text))
        if forecast is None and not last.added:
            return facts
        if forecast is None:
            text = "It is too early to say, since no round of new training rows has been measured."
            return [*facts, Fact("Another round", text)]
        more = f"{forecast.more_rows:,} more labels"
        text = {
            "likely": f"It is likely to help: {more} should gain about {100 * forecast.gain:.1f} "
            "points, if the trend of the last rounds holds.",
            "unlikely": f"It is unlikely to help, so you can stop: {more} would probably gain "
            f"under {100 * forecast.optimistic_gain + 0.05:.1f} points.",
            "unclear": f"It may help: {more} could gain up to {100 * forecast.optimistic_gain:.1f} "
            "points, but the test rows are too few to be sure.",
        }[forecast.verdict]
        return [*facts, Fact("Another round", text)]

    def rows(self) -> list[Fact]:
        rows, few_labels = self.result.rows, self.result.few_labels
        if rows is None:
            return []
        counts = {"train": rows.train, "validation": rows.validation, "test": rows.test}
        if few_labels:
            counts["unlabelled"] = few_labels.n_unlabelled
        text = ", ".join(f"{count:,} {use}" for use, count in counts.items() if count) or "none"
        if rows.left_out:
            text += (
                f"; {rows.left_out:,} left out, since they would repeat or give away held-out rows"
            )
        return [Fact("Rows", text)]

    def model(self) -> list[Fact]:
        model, config = self.result.model, self.result.config
        text = (
            f"{model.settings.model}, {count_of(len(model.labels), 'label')}, "
            f"{count_of(len(model.weights), 'feature')}, "
            f"{count_of(model.result.nonzero_weights, 'non-zero weight')}"
        )
        if config and config.fit.encoder and not config.fit.encoder_distill:
            text += f", with the encoder {config.fit.encoder}"
        return [Fact("Model", text)]

    def not_tested(self) -> list[Fact]:
        """Explain why a training run has no test score, or no folds although it asked for them."""
        config, rows = self.result.config, self.result.rows
        if not (config and rows):
            return []
        if rows.train == 0 and not (rows.test or rows.validation):
            text = "There were no labelled rows to test this model on, so it may be poor, and "
            text += "even worse than always giving the most frequent label."
            return [Fact("No score", text)]
        wanted_rows = config.cv.n_folds or (config.data.test_size and not rows.test)
        if rows.train and rows.too_few_to_test and wanted_rows:
            text = f"No rows were held out. {rows.too_few_to_test}"
            return [Fact("Not tested", self.respell(text))]
        if not rows.test and not self.result.model.details.weak_labels:
            return [Fact("No test score", "No rows were held out as test rows.")]
        return []

    def splits_and_weights(self) -> list[Fact]:
        """Name the columns that guided the splits or weighted the rows in training."""
        config = self.result.config
        if config is None or config.command != "train":
            return []
        data, quote = config.data, self.medium.quote
        facts, rules = [], []
        if data.group:
            rules.append(f"rows with the same {quote(data.group)} stay on one side of each split")
        if data.time:
            rules.append(f"the latest rows by {quote(data.time)} are held out")
        if rules:
            facts.append(Fact("Splits", ", and ".join(rules)))
        if data.weight:
            text = f"the column {quote(data.weight)} weights the rows, except in the test scores"
            facts.append(Fact("Weights", text))
        return facts

    def fit(self) -> list[Fact]:
        """Say how the solver ended and what `model="auto"` chose, or give the loaded folder."""
        result, model = self.result, self.result.model
        if result.config and result.config.command != "train":
            return [Fact("Loaded from", result.config.saved.folder)]
        details = [model.result.solver]
        if model.result.steps:
            details.append(count_of(model.result.steps, "step"))
        if model.result.objective is not None:
            details.append(f"objective {model.result.objective:.5f}")
        seconds = result.seconds["features"] + result.seconds["fit"]
        details.append(f"{seconds:.1f} s on {model.details.device}")
        facts = [Fact("Solver", f"{', '.join(details)}; {model.result.stop_reason}")]
        if search := result.search:
            text = f"tried {count_of(len(search.tried), 'candidate')}, and chose {search.chosen}"
            facts.append(Fact("Search", text))
        return facts

    def other_scores(self) -> list[Fact]:
        """Give the scores on folds of the training rows, and on validation rows."""
        result, search, cv = self.result, self.result.search, self.result.cv
        facts = []
        if search and search.out_of_fold:
            text = f"{self._scores(search.out_of_fold)}. These cross-validated scores on the "
            facts.append(Fact("In the search", f"{text}training rows chose the model"))
        if cv:
            means = {metric: cv.mean(metric) for metric in METRICS}
            text = self._scores(means, {metric: cv.std(metric) for metric in METRICS})
            text += f" (mean ± standard deviation of {len(cv.folds)} folds, which are parts of the "
            text += "training rows that were held out in turn)"
            facts.append(Fact("Cross-validation", text))
        if result.validation:
            text = f"{self._scores(result.validation)}, on rows that may have tuned the model"
            facts.append(Fact("Validation", text))
        return facts

    def unseen_rows(self) -> list[Fact]:
        """If some test rows are copies of training rows, give the scores of the others."""
        if not (self.result.rows and self.result.rows.test_copies):
            return []
        text = "no score, since every test row is a copy of a training row"
        if unseen := self.result.test_without_copies:
            text = f"{self._scores(unseen.scores)}, on the {count_of(unseen.rows, 'test row')} "
            text += "with no copy among the training rows"
        return [Fact("Unseen test rows", text)]

    def _scores(self, scores: Mapping[str, float], std: Mapping[str, float] | None = None) -> str:
        """Format the main scores, as in "accuracy 0.900 ± 0.010". The ± part needs `std`."""
        multilabel, texts = self.result.model.labels.multilabel, []
        for key in *main_metrics(multilabel), *(() if std else ORDINAL_METRICS):
            if scores.get(key) is not None:
                spread = f" ± {std[key]:.3f}" if std else ""
                texts.append(f"{task_score_title(key, multilabel)} {scores[key]:.3f}{spread}")
        return ", ".join(texts)

    def few_labels(self) -> list[Fact]:
        """Say whether the model learnt from its labels' names and from unlabelled texts."""
        use = self.result.few_labels
        if use is None:
            return []
        names = "not used, since they did not help to predict the labels of the training rows"
        if use.name_weight:
            names = (
                "the model learnt from the labels' names or descriptions, each of which counted "
                f"as {use.name_weight:.2g} training rows"
            )
        facts = [Fact("Label names", names)]
        if use.n_unlabelled:
            text = "not used, since held-out rows scored better without them"
            if use.unlabelled_used:
                text = f"the model learnt from {count_of(use.n_unlabelled, 'unlabelled text')}, "
                text += "with labels that a model gave them"
            facts.append(Fact("Unlabelled texts", text))
        return facts

    def weak_labels(self) -> list[Fact]:
        """Give the model's accuracy on the trusted rows, beside that of each source of labels."""
        result = self.result
        if not (report := result.model.details.weak_labels):
            return []
        text = f"{report['trusted_rows']:,} of the training rows are trusted, and "
        text += f"{report['weak_rows']:,} have only weak labels"
        if (alpha := report["agreement"]) is not None:
            text += f". The sources' agreement is {alpha:.3f} by Krippendorff's alpha, where 0 is "
            text += "chance and 1 is full agreement"
        facts = [Fact("Weak labels", text)]
        if (model := report["model"])["rows"]:
            text = f"accuracy {_accuracy(model)} on {count_of(model['rows'], 'trusted row')}, by "
            facts.append(Fact("This model", f"{text}cross-validation and before any threshold"))
        elif not report["trusted_rows"] and result.config and result.config.data.test is None:
            text = (
                "No row has a trusted label, so every score here is only agreement with the "
                "sources, and not accuracy. Label 200 random rows to get a real score."
            )
            facts.append(Fact("No true score", text))
        else:
            facts.append(
                Fact("Not corrected", "There are too few trusted rows to correct the model.")
            )
        for name, source in list(report["sources"].items())[: self.max_items]:
            if not source["rows"]:
                continue
            text = f"{self.medium.quote(name)} has accuracy {_accuracy(source)} on the "
            text += f"{count_of(source['rows'], 'trusted row')} that it labelled"
            if source["model_accuracy"] is not None:
                text += f", where the model has {source['model_accuracy']:.3f}"
            if len(report["sources"]) > 1:
                text += f". It has {source['weight']:.0%} of the vote"
            facts.append(Fact("Source", text))
        return facts

    def distillation(self) -> list[Fact]:
        """Compare a distilled model's scores and speed with those of its teacher."""
        distillation = self.result.distillation
        if distillation is None:
            return []
        student = [f"{distillation.student_speed:,.0f} texts a second", "this is the saved model"]
        teacher = [f"{distillation.teacher_speed:,.0f} texts a second"]
        if scores := distillation.scores:
            student.insert(0, f"{scores.split} {self._scores(scores.saved)}")
            teacher.insert(0, f"{scores.split} {self._scores(scores.larger)}")
        if distillation.agreement is not None:
            teacher.append(
                f"it agrees with the student on {distillation.agreement:.0%} of a random sample"
            )
        return [Fact("Student", "; ".join(student)), Fact("Teacher", "; ".join(teacher))]

    def decision(self) -> list[Fact]:
        """State the probability thresholds at which the model gives its labels, if it has any."""
        model = self.result.model
        usable = {
            label: threshold for label, threshold in model.thresholds.items() if threshold != NEVER
        }
        if not usable or model.decision.min_confidence == NEVER:
            return []
        if model.threshold_label is not None:
            label = model.labels.names[model.threshold_label]
            if label not in usable:
                return []
            text = f"gives {self.medium.quote(label)} when its probability is at least "
            text += f"{usable[label]:.4g}"
        else:
            which = "each label"
            if len(usable) < len(model.thresholds):
                which = f"each of {count_of(len(usable), 'label')}"
            lowest, highest = f"{min(usable.values()):.3g}", f"{max(usable.values()):.3g}"
            level = lowest if lowest == highest else f"its own threshold ({lowest} to {highest})"
            text = f"gives {which} when its probability is at least {level}"
        if target := model.settings.targets.for_label:
            text += f", aiming at {target.metric} {target.value:g}"
        return [Fact("Decision", text)]

    def threshold_label_scores(self) -> list[Fact]:
        """Count the hits and false alarms of the positive class, or of a label with a threshold."""
        model, test = self.result.model, self.result.test
        if test is None:
            return []
        if model.threshold_label is not None and self.decision():
            label = test.per_class[model.threshold_label]
        elif test.positive is not None and not test.multilabel:
            label = test.per_class[test.names.index(test.positive)]
        else:
            return []
        text = (
            f"finds {label.hits:,} of the {label.support:,} {self.medium.quote(label.name)} rows, "
            f"so recall is {score_of(label, 'recall')}. It wrongly flags "
            f"{label.predicted - label.hits:,} of the {test.rows - label.support:,} other rows, so "
            f"precision is {score_of(label, 'precision')}"
        )
        return [Fact("On the test rows", f"the model {text}")]

    def levels(self) -> list[Fact]:
        """Give the test accuracy of each level of the labels, from the top down."""
        facts = []
        for name, scores in (self.result.test.levels if self.result.test else {}).items():
            accuracy = Score(scores.accuracy, scores.interval)
            text = f"{self.medium.quote(name)} has test accuracy {accuracy}"
            if 0 < scores.answered < 1:
                text += f". The answer goes this deep in {scores.answered:.1%} of the rows, and is "
                text += f"right in {scores.accuracy / scores.answered:.1%} of those"
            facts.append(Fact("Level", text))
        return facts

    def out_of_scope_scores(self) -> list[Fact]:
        test = self.result.test
        if test is None or test.out_of_scope is None:
            return []
        scores = ", ".join(
            f"{tile.title} {tile.number} {tile.detail}".rstrip()
            for tile in out_of_scope_tiles(test)
            if tile.number != Score(None).number
        )
        label = self.medium.quote(test.out_of_scope.label)
        return [Fact("Out of scope", f"{scores}, where {label} is the out-of-scope label")]

    def size(self) -> list[Fact]:
        """Give the model's size under `max_megabytes`, and how much pruning changed its scores."""
        pruning, scores = self.result.pruning, self.result.pruning_scores
        if pruning is None:
            return []
        size = f"{pruning.megabytes:.3g} MB"
        if pruning.megabytes == pruning.unpruned_megabytes:
            return [Fact("Size", f"{size}; nothing was pruned")]
        size += f", pruned from {pruning.unpruned_megabytes:.4g} MB"
        size += f" with {pruning.unpruned_features:,} features"
        cost = "unknown, with no test or validation rows to measure it on"
        if scores:
            changes = (
                f"{score_title(key)} {scores.larger[key]:.3f} to {value:.3f}"
                for key, value in scores.saved.items()
            )
            cost = f"{', '.join(changes)}, on the {scores.split} rows"
        return [Fact("Size", size), Fact("Cost of pruning", cost)]

    def calibration(self) -> list[Fact]:
        model = self.result.model
        if not model.settings.calibrate:
            return []
        temperature = model.decision.temperature
        text = f"probabilities were fitted to held-out rows, with temperature {temperature:.3g}"
        return [Fact("Calibration", text)]

    def abstaining(self) -> list[Fact]:
        model = self.result.model
        if model.decision.min_confidence in (None, NEVER):
            return []
        text = f"gives no answer below a confidence of {model.decision.min_confidence:.4g}"
        if min(model.decision.parent_confidences or [NEVER]) < NEVER:
            text = f"below a confidence of {model.decision.min_confidence:.4g}, gives only a "
            text += "parent that is sure enough, or else no answer"
        if (target := model.settings.targets.accuracy) is not None:
            text += f", aiming at accuracy {target:g}"
        return [Fact("Abstains", text)]

    def answered_rows(self) -> list[Fact]:
        """For a model that abstains, say how many test rows it answered, and how accurately."""
        test = self.result.test
        if not (self.abstaining() and test and test.probabilities and test.probabilities.answered):
            return []
        answered = test.probabilities.answered
        text = f"{count_of(answered.rows, 'test row')} ({answered.coverage:.1%})"
        if answered.rows:
            title = task_score_title("accuracy", test.multilabel)
            text += f", with {title} {Score(answered.accuracy, answered.interval)}"
        return [Fact("Answered", text)]


def _accuracy(scores: Mapping[str, Any]) -> Score:
    return Score(scores["accuracy"], Interval(*scores["interval"]))


def target_scores(result: RunResult) -> list[TargetScore]:
    """Compare each `target_*` setting with its test score, unless that score is undefined."""
    test, targets = result.test, result.model.settings.targets
    if test is None:
        return []
    scores = []
    if targets.for_label:
        metric, target = targets.for_label
        position = result.model.threshold_label
        if position is None:
            scores.append(_target_for_all_labels(test, len(result.model.labels), metric, target))
        else:
            label = test.per_class[position]
            denominator = label.support if metric == "recall" else label.predicted
            if denominator:
                title = metric_title(metric, label.name)
                scores.append(_judge(title, score_of(label, metric), target))
    answered = test.probabilities.answered if test.probabilities else None
    if targets.accuracy is not None and answered and answered.accuracy is not None:
        title = task_score_title("accuracy", test.multilabel)
        title += f" on the {answered.coverage:.1%} of rows answered"
        scores.append(_judge(title, Score(answered.accuracy, answered.interval), targets.accuracy))
    return scores


def _judge(title: str, score: Score, target: float) -> TargetScore:
    assert score.value is not None and score.interval is not None
    met = score.value >= target
    verdict = "met" if met else "missed"
    if met and score.interval.low < target:
        verdict += ", but new texts may score lower, as the interval shows. For more certainty, "
        verdict += "raise the target"
    elif not met and score.interval.high >= target:
        verdict += ", though the true score may reach it: the interval includes the target"
    return TargetScore(title, score.value, score.interval, target, met, verdict)


def _target_for_all_labels(
    test: Evaluation, n_labels: int, metric: str, target: float
) -> TargetScore:
    """Report a multilabel target's micro average. The target is met only if each label meets it."""
    labels = [
        label
        for label in test.per_class[:n_labels]
        if label.support or (metric == "precision" and label.predicted)
    ]
    n_met = sum(getattr(label, metric) >= target for label in labels)
    return TargetScore(
        title=f"{metric} over all labels",
        score=test.scores[f"micro_{metric}"],
        interval=test.intervals.get(f"micro_{metric}"),
        target=target,
        met=0 < n_met == len(labels),
        verdict=f"met by {n_met:,} of {count_of(len(labels), 'label')}",
    )
