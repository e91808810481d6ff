"""Flatten Label Studio's nested JSON export into rows like those of its other exports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, warn
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.errors import InputError

Record = dict[str, Any]


def is_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def flatten(
    path: Path, tasks: list[Record], request: ColumnRequest
) -> Iterator[tuple[int, Record]]:
    """Yield (task index, row) with a column for each question. A lone question is also "label"."""
    try:
        rows = [{**task, **task["data"]} for task in tasks]
        per_task = [_answers(task) if request.labels else [] for task in tasks]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path} has a damaged Label Studio task. Export it again.") from None
    questions = {name for answers in per_task for answer in answers for name in answer}
    if disputed := sum(len(answers) > 1 for answers in per_task):
        warn(
            f"{path}: the annotations disagree on {count_of(disputed, 'task')}, and each answer "
            "is read as a row. Mark one as the ground truth to use it alone."
        )
    for index, (row, answers) in enumerate(zip(rows, per_task, strict=True)):
        for answer in answers or [{}]:
            label = {"label": next(iter(answer.values()), None)} if len(questions) < 2 else {}
            yield index, label | row | answer


def _answers(task: Record) -> list[Record]:
    """Return the distinct annotations, each as its choices by question."""
    done = [one for one in task["annotations"] if not one.get("was_cancelled")]
    answers: list[Record] = []
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        answer = {
            result.get("from_name", "label"): {"choices": sorted(result["value"]["choices"])}
            for result in annotation["result"]
            if "choices" in result.get("value", ())
        }
        if answer and answer not in answers:
            answers.append(answer)
    return answers
