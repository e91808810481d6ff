"""The commands. Each calls its function in `runs`, prints the result, and may return a status."""

import json
import os
import shlex
from typing import Any

from textclf_torch import runs
from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.formatting import count_of, printable
from textclf_torch.cli.composition import Invocation
from textclf_torch.cli.messages import say
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import CHECKPOINT, REPORT
from textclf_torch.settings.run_config import under_torchrun

# An error has status 1, and Python's own usage errors have 2.
_WORSE = 3


def train(invocation: Invocation) -> None:
    settings, typed = invocation.settings(), invocation.typed
    # A script may always name both folders.
    unused = typed & {"sweep.metric", "hydra.sweep.dir"}
    if unused - ({"hydra.sweep.dir"} if "hydra.run.dir" in typed else set()):
        raise InputError(f"{max(unused)} has no effect without a sweep. Add -m, or remove it.")
    in_place = settings.get("resume") and "hydra.run.dir" not in typed
    folder = expand_home(str(settings["resume"])) if in_place else invocation.folder
    try:
        run = runs.train(folder=folder, verbose=True, **settings)
    except (KeyboardInterrupt, OSError) as error:
        if (folder / CHECKPOINT).exists() and os.environ.get("RANK", "0") == "0":
            launcher = "torchrun (with the same options)" if under_torchrun() else "python"
            override = shlex.quote(f"trainer.resume={folder}")
            error.add_note(f"To go on:\n  {launcher} -m textclf_torch.train {override}")
        raise
    if run is not None:
        print(run.summary())


def evaluate(invocation: Invocation) -> None:
    print(runs.evaluate(folder=invocation.folder, **invocation.settings()).summary())


def predict(invocation: Invocation) -> None:
    settings = invocation.settings()
    counts = runs.predict(**settings)
    rows, abstained, least = counts.rows, counts.abstained, counts.min_confidence
    if abstained:
        share = f"{abstained:,} of {count_of(rows, 'row')} ({abstained / rows:.1%})"
        why = f"below min_confidence={least:g}"
        if least and least > 1:
            why = "since its training rows could not support its target"
        say(f"Abstained on {share}, {why}")
    written = count_of(rows, "row")
    if settings.get("keep") is not None:
        written = f"{counts.written:,} of {written}"
    if counts.shards:
        written += f" from {count_of(counts.shards, 'shard')}"
    if settings.get("output") not in (None, "-") and (counts.shards or not counts.skipped):
        say(f"Wrote {written} to {settings['output']}")
    if counts.skipped:
        say(f"Skipped {count_of(counts.skipped, 'shard')} that an earlier run finished")


def export(invocation: Invocation) -> None:
    print(runs.export(**invocation.settings()).summary())


def serve(invocation: Invocation) -> None:
    runs.serve(**invocation.settings())


def compare(invocation: Invocation) -> int:
    from textclf_torch.evaluation import comparison_summary

    comparison = runs.compare(folder=invocation.folder, **invocation.settings())
    print(f"{comparison_summary(comparison)}\n\nReport: {invocation.folder / REPORT}")
    return _WORSE if comparison.gate and comparison.gate.failed else 0


def audit(invocation: Invocation) -> None:
    print(runs.audit(folder=invocation.folder, verbose=True, **invocation.settings()).summary())


def explain(invocation: Invocation) -> None:
    found, config = runs.explain(**invocation.settings()), invocation.config
    if config["json"]:
        print(json.dumps(found.to_dict(), ensure_ascii=False))
    elif config["text"] is None:
        blocks = (
            f"{printable(label)}\n{_table(found[label]) or '  (no term favours it)'}"
            for label in found
        )
        print(*blocks, sep="\n\n")
    else:
        print(*_explained(found, config["against"], config["top_k"]), sep="\n\n")


def _explained(found: Any, against: str | None, n_terms: int) -> list[str]:
    given = found.predicted if isinstance(found.predicted, list) else [found.predicted]
    blocks = [printable(f"Predicted: {', '.join(given) or '(no label)'}")]
    for one in found.explanations:
        limit = found.thresholds.get(one.label)
        needed = "" if limit is None else f", threshold {limit:.3f}"
        needed = ", never given" if limit and limit > 1 else needed
        heading = f"{one.label} (probability {found.probabilities[one.label]:.3f}{needed})"
        rows, rest = one.terms[:n_terms], one.terms[n_terms:]
        if rest:
            rows.append((f"({len(rest):,} other terms)", sum(share for _, share in rest)))
        rows += [("(bias)", one.bias), ("= score", one.score)]
        heading += "" if against is None else f", against {against}"
        blocks.append(f"{printable(heading)}\n{_table(rows)}")
    return blocks


def _table(rows: list[tuple[str, float]]) -> str:
    return "\n".join(f"  {value:+9.4f}  {printable(term)}" for term, value in rows)
