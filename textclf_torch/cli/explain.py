"""The explain command: each label's strongest terms, or each term's part in one text's score."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from textclf_torch.cli import sections
from textclf_torch.cli.composition import Invocation
from textclf_torch.cli.folder import require_model
from textclf_torch.errors import InputError
from textclf_torch.phrasing import printable, warn

if TYPE_CHECKING:
    from textclf_torch.estimator import TextClassifier
    from textclf_torch.explanation import Explanation


@dataclass(frozen=True)
class Request:
    model: str | None = None
    text: str | None = None
    label: str | None = None
    against: str | None = None
    top_k: int = 10
    json: bool = False

    def __post_init__(self) -> None:
        sections.require(self.top_k > 0, "top_k", self.top_k, "1 or more")
        if self.against is not None and self.text is None:
            raise InputError("against compares two labels' scores for one text. Add text=.")


def run(invocation: Invocation) -> None:
    sections.refuse_unknown(invocation.config, sections.names_of(Request))
    request = sections.record(Request, invocation.config)
    folder = require_model(sections.required(request.model, "model", "DIR"))

    from textclf_torch.cli.answers import load_text_model

    model = load_text_model(folder, "cpu")
    if request.label is not None:
        model.labels_.index(request.label, "label")
    print(_top_terms(model, request) if request.text is None else _one_text(model, request))


def _top_terms(model: "TextClassifier", request: Request) -> str:
    from textclf_torch.explanation import Explainer

    top = Explainer(model).top_terms(request.top_k)
    top = {label: terms for label, terms in top.items() if request.label in (None, label)}
    if request.json:
        return json.dumps({label: dict(terms) for label, terms in top.items()}, ensure_ascii=False)
    return "\n\n".join(
        f"{printable(label)}\n{_table(terms) or '  (no term speaks for it)'}"
        for label, terms in top.items()
    )


def _one_text(model: "TextClassifier", request: Request) -> str:
    from textclf_torch.cli.answers import answer, thresholds_of
    from textclf_torch.explanation import Explainer

    text, explainer = request.text or "", Explainer(model)
    answers = answer(model, [text])
    if not answers.has_known_feature[0]:
        warn("The text has no feature that the model knows, so only the bias speaks.")
    probabilities = dict(zip(model.labels_.names, answers.probabilities[0].tolist(), strict=True))
    predicted = answers.predicted[0]
    given = predicted if isinstance(predicted, list) else [predicted]
    likeliest = max(probabilities, key=probabilities.__getitem__)
    labels = (given or [likeliest]) if request.label is None else [request.label]
    explained = [explainer.explain(text, label, request.against) for label in labels]
    if request.json:
        parts = [vars(one) | {"probability": probabilities[one.label]} for one in explained]
        return json.dumps({"predicted": predicted, "explanations": parts}, ensure_ascii=False)
    limits = thresholds_of(model)
    blocks = [printable(f"Predicted: {', '.join(given) or '(no label)'}")]
    for one in explained:
        against = "" if request.against is None else f", against {request.against}"
        needed = f", threshold {limits[one.label]:.3f}" if one.label in limits else ""
        heading = f"{one.label} (probability {probabilities[one.label]:.3f}{needed}){against}"
        blocks.append(f"{printable(heading)}\n{_table(_sum(one, request.top_k))}")
    return "\n\n".join(blocks)


def _sum(explanation: "Explanation", n_terms: int) -> list[tuple[str, float]]:
    """Return rows that add up to the last."""
    rows, rest = explanation.terms[:n_terms], explanation.terms[n_terms:]
    if rest:
        rows.append((f"({len(rest):,} other terms)", sum(share for _, share in rest)))
    return [*rows, ("(bias)", explanation.bias), ("= score", explanation.score)]


def _table(rows: list[tuple[str, float]]) -> str:

    return "\n".join(f"  {value:+9.4f}  {printable(term)}" for term, value in rows)
