"""Launch a sweep's jobs with Hydra."""

import shlex
from functools import partial
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from textclf_torch.cli.arguments import as_typed
from textclf_torch.cli.composition import Composer, Invocation
from textclf_torch.cli.messages import command_messages, say
from textclf_torch.errors import InputError
from textclf_torch.runs.sweeps import command as sweeps


def run(composer: Composer) -> None:
    keys = {override.partition("=")[0] for override in composer.overrides}
    if "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys:
        raise InputError("hydra.run.dir has no effect in a sweep. Use hydra.sweep.dir.")
    folder = composer.sweep_folder()
    with sweeps.claiming_sweep(folder):
        try:
            composer.sweep(partial(_run_job, folder.resolve()), folder)
        except (InputError, OSError):
            raise
        except Exception as error:
            # A launcher raises errors of its own when a worker is killed.
            raise InputError(f"The launcher stopped: {str(error).strip()}") from error
        finally:
            result = sweeps.write_summary(folder)
            for line in result.problems():
                say(line)
            if result.jobs:
                print(result.summary())
        if failed := sum(job.error is not None for job in result.jobs):
            raise InputError(f"{failed} of {len(result.jobs)} jobs failed.")


def _run_job(sweep: Path, config: DictConfig) -> None:
    hydra = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))  # type: ignore[arg-type]
    job = sweeps.Job(hydra.job.num, hydra.runtime.output_dir, [as_typed(one) for one in overrides])
    say(f"Job {job.number}: {shlex.join(job.overrides)}")
    # A launcher may call this in a process of its own.
    with command_messages("train"):
        sweeps.run_job(
            sweep,
            job,
            lambda: Invocation.of("train", config, hydra, job.folder).settings(),
            verbose=True,
        )
