"""Write the top of a run's summary and report: the main score, its meaning, and what to do next."""

from collections.abc import Callable, Iterator
from itertools import islice

from textclf_torch._core.formatting import count_of, shell_join
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.sections import Medium, Score, Step
from textclf_torch.evaluation.summary import main_metrics, overall_score, task_score_title
from textclf_torch.model.run_result import RunResult, ThresholdAdvice
from textclf_torch.settings.fit import TextSettings

_MAX_STEPS = 2
# With an interval wider than this, more test rows matter more than a better model.
_WIDE_INTERVAL = 0.2
# A model is not told to improve once its score has reached this.
_NEARLY_PERFECT = 0.98
# A lower threshold is suggested only if it would flag less than this share of the rows.
_RARE_SHARE = 0.4
# `model="auto"` chooses these settings itself, so it is suggested only if none of them is set.
_CHOSEN_BY_AUTO = "model", "loss", "optimizer", "penalty", "C", "strength", "epochs", "resample"


def answer(result: RunResult) -> list[str]:
    """Return sentences that give the main test score, its interval and the baseline's score."""
    test = result.test
    if test is None:
        return []
    title, score = _main_score(test)
    text = f"{title[0].upper()}{title[1:]} is {score.number} on {count_of(test.rows, 'test row')}"
    if score.interval:
        low, high = score.interval
        text += f", with a {test.bootstrap.level} interval of {low:.3f} to {high:.3f}"
    sentences = [f"{text}."]

    meaning = "Accuracy is the share of rows that get the right label."
    if test.multilabel:
        meaning = "Micro F1 falls from 1 towards 0 with every missed label and every wrong label."
    if result.model.decision.min_confidence is not None:
        meaning += " A row that the model does not answer counts as a mistake."
    if score.interval:
        meaning += " The interval is the likely range of the score on all texts like these."
    sentences.append(meaning)

    commonest = "set of labels" if test.multilabel else "label"
    text = (
        f"The baseline, which always gives the most frequent {commonest} of the test rows, scores "
        f"{_baseline(test):.3f}."
    )
    if score.interval and result.model.decision.min_confidence is None:
        text += f" The model is {'' if _beats_baseline(test) else 'not '}clearly better than that."
    sentences.append(text)

    if result.rows and result.rows.test_copies:
        text = "Every test row is a copy of a training row, so the score is too high."
        if unseen := result.test_without_copies:
            text = (
                "The score may be too high, because the model had already seen the text, or nearly "
                f"the same text, of {count_of(result.rows.test_copies, 'test row')}. On the "
                f"other {count_of(unseen.rows, 'test row')}, {title} is {_main_score(unseen)[1]}."
            )
        sentences.append(text)
    return sentences


def _main_score(test: Evaluation) -> tuple[str, Score]:
    key = main_metrics(test.multilabel)[0]
    return task_score_title(key, test.multilabel), overall_score(test, key)


def _baseline(test: Evaluation) -> float:
    return test.baseline.micro_f1 if test.multilabel else test.baseline.accuracy


def _beats_baseline(test: Evaluation) -> bool:
    value, interval = _main_score(test)[1]
    return (interval.low if interval else value or 0) > _baseline(test)


def next_steps(result: RunResult, medium: Medium, respell: Callable[[str], str]) -> list[Step]:
    """Return the things most worth doing next. `respell` is as in `wording.describe`."""
    if result.config is None:
        return []
    # The steps for a user who has few labels belong together, so none of them is cut.
    steps = list(_labelling_steps(result))
    if not steps and not result.rounds:
        steps = list(islice(_improving_steps(result, medium), _MAX_STEPS))
    return [step._replace(text=respell(step.text)) for step in steps]


def _labelling_steps(result: RunResult) -> Iterator[Step]:
    """Tell a user who has few labels, or none, how to score and improve the model."""

    def update_with(file: str) -> str:
        pool = {"input": result.pool_path} if result.pool_path else {}
        return _command("update", model=result.folder, add=f"{result.folder}/{file}", **pool)

    if result.sample_file:
        yield Step(
            f"For a first score, label all {count_of(result.sample_rows, 'text')} in "
            f"{result.sample_file}, and add them to the run. If a text fits no category, label it "
            'other, and also set `out_of_scope="other"`.',
            update_with(result.sample_file),
        )
    if result.to_label_file:
        yield Step(
            f"To improve the model, label the texts in {result.to_label_file} from the top, and "
            "add them to the run. The first texts in that file would teach the model most.",
            update_with(result.to_label_file),
        )
    elif result.forecast and result.forecast.verdict != "unlikely":
        yield Step(
            "To choose the next texts to label, give the file of your unlabelled texts.",
            _command("update", model=result.folder, input="FILE"),
        )
    elif (
        result.rows
        and result.rows.train == 0
        and not (result.config and result.config.data.unlabelled)
    ):
        yield Step(
            "Add your own texts with `unlabelled=FILE`. The model will learn from them, and the "
            "run will choose the ones that are most worth labelling."
        )


def _improving_steps(result: RunResult, medium: Medium) -> Iterator[Step]:
    """Yield each piece of advice that applies to a run, the most valuable first."""
    config, test, model = result.config, result.test, result.model
    assert config is not None
    trained = config.command == "train"
    if trained and config.data.uses_sample:
        yield Step(
            "Train on your own file. This run used the bundled sample of support messages, which a "
            "language model wrote and labelled, so its score says nothing about your texts. Your "
            'file needs the columns "text" and "label", or name its columns with `text=NAME` and '
            "`label=NAME`.",
            _command("train", **{"data.train": "FILE"}),
        )
    if test is None:
        return
    _, (score, interval) = _main_score(test)
    # A threshold or an abstention gives up accuracy on purpose, so the baseline is no guide then.
    has_own_rule = model.decision.min_confidence is not None or model.threshold_label is not None
    if not has_own_rule and not _beats_baseline(test):
        yield Step(
            "Check that the text and label columns are the right ones, and then add rows. So far "
            "there is no clear sign that the model has learnt anything."
        )
    elif interval and interval.high - interval.low > _WIDE_INTERVAL:
        more = "Label more rows"
        if trained and not (result.cv or config.streamed):
            more += ", or add `n_folds=5` to test on every training row in turn"
        yield Step(f"{more}. The test set is too small to say how good the model is.")

    thresholds = result.thresholds
    if thresholds and thresholds.in_use and not has_own_rule:
        for advice in thresholds.advice:
            is_rare = advice.point.flagged < _RARE_SHARE
            if advice.metric == "recall" and is_rare and thresholds.in_use.recall < advice.target:
                label = medium.quote(thresholds.label or "")
                now = f"The model finds only {thresholds.in_use.recall:.1%} of the {label} rows."
                step = Step(f"The section on thresholds says how to catch {advice.target:.0%}.")
                if medium is Medium.TERMINAL:
                    step = threshold_step(result, advice, medium)
                yield step._replace(text=f"{now} {step.text}")

    if not trained or (score or 0) >= _NEARLY_PERFECT:
        return
    is_plain = all(
        getattr(config.fit, name) == getattr(TextSettings, name) for name in _CHOSEN_BY_AUTO
    )
    if is_plain and not config.streamed:
        yield Step(
            'Add `model="auto"` to the same command. It blends several models, which takes longer '
            "and is usually more accurate."
        )
    if config.fit.model == "auto" and not config.fit.encoder:
        yield Step(
            'Add `encoder="small"` to the same command, or `encoder="multilingual"` if the texts '
            "are not in English. An encoder is a pretrained network that knows words which your "
            "rows lack. It helps most with few rows or short texts. To install what it needs, run "
            "pip install '.[encoders]' in a clone."
        )
    if test.most_confused(1) and len(test.per_class) > 2:
        where = "in the report" if medium is Medium.TERMINAL else "below"
        yield Step(
            f"Read the examples of confused labels {where}. If some have the wrong true label, the "
            "audit command can find more such rows in your training file."
        )


def threshold_step(result: RunResult, advice: ThresholdAdvice, medium: Medium) -> Step:
    """Recommend a threshold for a precision or a recall, with the command that applies it."""
    assert result.config and result.thresholds and result.thresholds.label is not None
    point, label = advice.point, result.thresholds.label
    goal = f"To catch {advice.target:.0%} of the {medium.quote(label)} rows"
    if advice.metric == "precision":
        goal = f"For {advice.target:.0%} of the flagged rows to really be {medium.quote(label)}"
    settings = {"decision.positive": label, "decision.threshold": f"{point.threshold:g}"}
    return Step(
        f"{goal}, give that label whenever its probability reaches {point.threshold:g}. On the "
        f"test rows, this threshold finds {point.recall:.1%} of the {medium.quote(label)} rows, "
        "with "
        f"{count_of(point.false_alarms, 'false alarm')}, so {point.precision:.1%} of the flagged "
        "rows are right.",
        _command("predict", model=result.folder, input="FILE", **settings),
    )


def _command(name: str, **settings: str) -> str:
    return shell_join("textclf", name, *(f"{key}={value}" for key, value in settings.items()))
