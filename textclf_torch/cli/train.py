"""The train command: plan, claim a folder, fit, test and write the results."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from textclf_torch.cli import folder as names
from textclf_torch.cli.composition import Invocation, config_to_yaml, default_config, read_config
from textclf_torch.cli.dataset import Workspace
from textclf_torch.cli.messages import collecting_warnings, say
from textclf_torch.cli.plan import Plan, make_plan, under_torchrun
from textclf_torch.cli.sections import section
from textclf_torch.errors import InputError

if TYPE_CHECKING:
    from textclf_torch.cli.results import Outcome


def run(invocation: Invocation) -> None:
    # A script may always name both folders.
    unused = invocation.typed & {"sweep.metric", "hydra.sweep.dir"}
    if unused - ({"hydra.sweep.dir"} if "hydra.run.dir" in invocation.typed else set()):
        raise InputError(f"{max(unused)} has no effect without a sweep. Add -m, or remove it.")
    plan = make_plan(_with_resumed_config(invocation))
    if os.environ.get("RANK", "0") != "0" and under_torchrun():
        with collecting_warnings(shown=False) as notes:
            from textclf_torch.cli.fit import fit_stream

            fit_stream(plan, notes, None)
        return
    for note in plan.notes:
        say(note)
    print(train(plan, Workspace()).summary())


def train(plan: Plan, workspace: Workspace, *, show_warnings: bool = True) -> "Outcome":
    """Carry out a plan, as the only process or as rank 0."""
    resume = plan.process.resume
    in_place = resume is not None and Path(resume).expanduser().resolve() == plan.folder.resolve()
    claim = nullcontext() if in_place else names.claiming(plan.folder, config_to_yaml(plan.config))
    with _telling_how_to_resume(plan), claim, collecting_warnings(shown=show_warnings) as notes:
        notes += plan.notes
        # Before PyTorch is imported, so that a mistake in the file shows at once.
        dataset = None if plan.sharded else workspace.dataset(plan.data, plan.reading)

        from textclf_torch.cli import fit, results

        with results.tracking(plan.folder, plan.scoring) as tracker:
            if dataset is None:
                trained = fit.fit_stream(plan, notes, tracker)
            else:
                trained = fit.fit_in_memory(plan, dataset, workspace, tracker)
            trained.model.save(plan.folder / names.MODEL)
            outcome = results.conclude(
                trained, plan.config, plan.folder, plan.scoring, notes, tracker
            )
        (plan.folder / names.CHECKPOINT).unlink(missing_ok=True)
    return outcome


@contextmanager
def _telling_how_to_resume(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError) as error:
        if (plan.folder / names.CHECKPOINT).exists():
            launcher = "torchrun (with the same options)" if under_torchrun() else "python"
            override = shlex.quote(f"trainer.resume={plan.folder}")
            error.add_note(f"To go on:\n  {launcher} -m textclf_torch.train {override}")
        raise


def _with_resumed_config(invocation: Invocation) -> Invocation:
    """Under trainer.resume, return that run's config with the user's overrides on top."""
    resume = section(invocation.config, "trainer").get("resume")
    if resume is None:
        return invocation
    folder = Path(str(resume)).expanduser()
    if (folder / names.METRICS).exists():
        raise InputError(f"The run in {folder} has finished, so there is nothing to resume.")
    if not all((folder / name).is_file() for name in (names.CHECKPOINT, names.CONFIG)):
        raise InputError(
            f"There is no checkpoint in {folder}. Give the folder of an interrupted run or, if it "
            "stopped before its first checkpoint, train again in a new folder."
        )
    config, defaults = read_config(folder / names.CONFIG), default_config("train")
    # A run from before this setting must go on with the terms that it started with.
    section(config, "features").setdefault("straight_quotes", False)
    for name, given in invocation.config.items():
        if isinstance(given, dict):
            usual = defaults.get(name, {})
            config[name] = section(config, name) | {
                key: value
                for key, value in given.items()
                if f"{name}.{key}" in invocation.typed or (key, value) not in usual.items()
            }
        elif name in invocation.typed or given != defaults.get(name):
            config[name] = given
    elsewhere = "hydra.run.dir" in invocation.typed
    return replace(invocation, config=config, folder=invocation.folder if elsewhere else folder)
