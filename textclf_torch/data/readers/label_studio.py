"""Label Studio's nested JSON export, as the flat rows of its other exports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, warn
from textclf_torch.data.readers.request import Request
from textclf_torch.errors import InputError

Record = dict[str, Any]


def is_task(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def flatten(path: Path, tasks: list[Record], request: Request) -> Iterator[tuple[int, Record]]:
    """Yield each task's place and data, with a column a question. A sole one is also "label"."""
    try:
        rows = [{**task, **task["data"]} for task in tasks]
        answers = [_answers(task) if request.labels else [] for task in tasks]
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path} has a damaged Label Studio task. Export it again.") from None
    questions = {name for given in answers for answer in given for name in answer}
    if disputed := sum(len(given) > 1 for given in answers):
        warn(
            f"{path}: the annotations disagree on {count_of(disputed, 'task')}, and each answer "
            "is read as a row. Mark one as the ground truth to use it alone."
        )
    for place, (row, given) in enumerate(zip(rows, answers, strict=True)):
        for answer in given or [{}]:
            sole = {"label": next(iter(answer.values()), None)} if len(questions) < 2 else {}
            yield place, sole | row | answer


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
