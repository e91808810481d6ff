"""A function for each command, which calls its counterpart in `runs` and prints the result.

A function may return an integer, which is the exit status. One that scores a model returns that
score as a float instead, which Hydra passes to its callbacks and sweepers.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from textclf_torch import runs
from textclf_torch._core.files import expand_home
from textclf_torch._core.formatting import count_of, printable, shell_join
from textclf_torch.cli.arguments import as_typed
from textclf_torch.cli.composition import Composer, Invocation
from textclf_torch.cli.messages import command_messages, say
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import CHECKPOINT, REPORT
from textclf_torch.settings.run_config import under_torchrun

if TYPE_CHECKING:
    from textclf_torch.explanations.terms import ExplainedPrediction
    from textclf_torch.runs.results.run import Run

# This is the exit status of a failed `fail_if_worse`. Errors give 1, and usage errors give 2.
_WORSE = 3


def train(invocation: Invocation) -> float | None:
    settings = invocation.settings()
    names_run_folder = "hydra.run.dir" in invocation.typed
    sweep_keys = invocation.typed & {"sweep.metric", "hydra.sweep.dir"}
    # Naming both folders is allowed, so that one script can run both with and without -m.
    if "sweep.metric" in sweep_keys or (sweep_keys and not names_run_folder):
        raise InputError(f"{max(sweep_keys)} has no effect without a sweep. Add -m, or remove it.")
    folder = invocation.folder
    if settings.get("resume") and not names_run_folder:
        folder = expand_home(str(settings["resume"]))
    try:
        run = runs.train(folder=folder, verbose=True, **settings)
    except (KeyboardInterrupt, OSError) as error:
        if (folder / CHECKPOINT).exists() and os.environ.get("RANK", "0") == "0":
            launcher = "torchrun (with the same options)" if under_torchrun() else "python"
            override = shell_join(f"trainer.resume={folder}")
            error.add_note(f"To resume training:\n  {launcher} -m textclf_torch.train {override}")
        raise
    return None if run is None else _shown(run)


def _shown(run: "Run") -> float | None:
    """Print a run's summary, and return its main test score, if it has one."""
    print(run.summary())
    test = run.evaluation
    return float(test.scores["micro_f1" if test.multilabel else "accuracy"]) if test else None


def sweep(composer: Composer) -> None:
    """Run `train -m`: have Hydra launch a job for each combination of values, and rank the jobs."""
    from textclf_torch.runs.sweeps import command as sweeps

    keys = {override.partition("=")[0] for override in composer.overrides}
    if "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys:
        raise InputError("hydra.run.dir has no effect in a sweep. Use hydra.sweep.dir.")
    folder = composer.sweep_folder()
    with sweeps.claiming_sweep(folder):
        settings_of = None
        try:
            composer.sweep(partial(_run_sweep_job, folder.resolve()), folder)
            settings_of = sweeps.saved_settings
        except (InputError, OSError):
            raise
        except Exception as error:
            # A launcher raises errors of its own when a worker is killed.
            raise InputError(
                f"The launcher stopped before the sweep's jobs were done: {str(error).strip()}"
            ) from error
        finally:
            result = sweeps.write_summary(folder, settings_of)
            for line in result.problems():
                say(line)
            if result.jobs:
                print(result.summary())
        if failed := sum(job.error is not None for job in result.jobs):
            raise InputError(f"{failed} of {len(result.jobs)} jobs failed.")


def _run_sweep_job(sweep_folder: Path, config: DictConfig) -> float:
    """Train one job of a sweep, and return the held-out score that ranks it, or 0 if it failed.

    Hydra's launcher calls this, possibly in another process. A sweeper such as Optuna's maximises
    the result, and would stop at an exception or a NaN.
    """
    from textclf_torch.runs.sweeps import command as sweeps

    hydra = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))  # type: ignore[arg-type]
    job = sweeps.Job(hydra.job.num, hydra.runtime.output_dir, list(map(as_typed, overrides)))
    say(f"Job {job.number}: {shell_join(*job.overrides)}")
    with command_messages("train"):
        sweeps.run_job(
            sweep_folder,
            job,
            lambda: Invocation.of("train", config, hydra, job.folder).settings(),
            verbose=True,
        )
    return job.score or 0.0


def evaluate(invocation: Invocation) -> float | None:
    return _shown(runs.evaluate(folder=invocation.folder, **invocation.settings()))


def predict(invocation: Invocation) -> None:
    settings = invocation.settings()
    counts = runs.predict(**settings)
    rows = count_of(counts.rows, "row")
    if counts.abstained:
        # A `min_confidence` above 1 means that the model abstains on every row.
        if counts.min_confidence and counts.min_confidence > 1:
            reason = "because training found no confidence at which the model meets its target"
        else:
            reason = f"whose confidence is below min_confidence={counts.min_confidence:g}"
        share = counts.abstained / counts.rows
        say(f"Abstained on {counts.abstained:,} of {rows} ({share:.1%}), {reason}")
    written = rows
    if settings.get("keep") is not None:
        written = f"{counts.written:,} of {rows}"
    if counts.shards:
        written += f" from {count_of(counts.shards, 'shard')}"
    skipped_everything = counts.skipped and not counts.shards
    if settings.get("output") not in (None, "-") and not skipped_everything:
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


def update(invocation: Invocation) -> float | None:
    settings = invocation.settings()
    if "model" in settings:
        settings["model_name"] = settings.pop("model")
    run = runs.update(settings.pop("run", None), folder=invocation.folder, verbose=True, **settings)
    return _shown(run)


def shares(invocation: Invocation) -> None:
    print(runs.shares(folder=invocation.folder, **invocation.settings()).summary())


def explain(invocation: Invocation) -> None:
    result = runs.explain(**invocation.settings())
    config = invocation.config
    if config["json"]:
        print(json.dumps(result.to_dict(), ensure_ascii=False))
    elif config["text"] is None:
        blocks = (
            f"{printable(label)}\n{_table(result[label]) or '  (no term favours this label)'}"
            for label in result
        )
        print(*blocks, sep="\n\n")
    else:
        print(*_explanation_blocks(result, config["against"], config["top_k"]), sep="\n\n")


def _explanation_blocks(
    result: "ExplainedPrediction", against: str | None, n_terms: int
) -> list[str]:
    """Return paragraphs to print: the prediction, then each explained label's terms and score."""
    predicted = result.predicted if isinstance(result.predicted, list) else [result.predicted]
    blocks = [printable(f"Predicted: {', '.join(predicted) or '(no label)'}")]
    if isinstance(result.predicted, str):
        for label, least in result.thresholds.items():
            probability = result.probabilities[label]
            if probability > result.probabilities[result.predicted] and probability < least <= 1:
                reason = f"its probability, {probability:.3f}, is below its threshold"
                blocks[0] += printable(f". {label} is likelier, but {reason} of {least:.3f}.")
    for explanation in result.explanations:
        details = f"probability {result.probabilities[explanation.label]:.3f}"
        threshold = result.thresholds.get(explanation.label)
        if threshold is not None:
            details += ", never given" if threshold > 1 else f", threshold {threshold:.3f}"
        heading = f"{explanation.label} ({details})"
        if against is not None:
            heading += f", against {against}"
        rows = explanation.terms[:n_terms]
        if rest := explanation.terms[n_terms:]:
            rows.append((f"({len(rest):,} other terms)", sum(share for _, share in rest)))
        rows += [("(bias)", explanation.bias), ("= score", explanation.score)]
        blocks.append(f"{printable(heading)}\n{_table(rows)}")
    return blocks


def _table(rows: list[tuple[str, float]]) -> str:
    return "\n".join(f"  {value:+9.4f}  {printable(term)}" for term, value in rows)
