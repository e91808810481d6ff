"""`FitPlan`: the decisions about a fit that can be made from its settings alone.

Making a plan also checks the settings. That needs no data and, unless the user has a custom
optimizer or loss, does not import PyTorch. So a command reports a mistake before it reads a row.
"""

from dataclasses import dataclass, replace
from typing import NoReturn, Self

from textclf_torch.data.splits import Split
from textclf_torch.errors import InputError
from textclf_torch.settings import checks, instantiate
from textclf_torch.settings.declaration import shown
from textclf_torch.settings.fit import FitSettings, TextSettings, kind_of
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.settings.solver_choice import SOLVERS, Storage, choose_solver
from textclf_torch.training.out_of_fold import splits_of
from textclf_torch.training.rows import LabelledRows

_TUNING_FOLDS = 3


@dataclass(frozen=True)
class FitPlan:
    """Where a fit keeps its rows, which solver it uses, and which rows it holds out for tuning.

    `streamed` means that the rows arrive in batches, `distributed` that several processes share
    them, and `resumed` that the fit continues from a checkpoint. `solver` is the key in `SOLVERS`
    of the solver on a CPU. The device, and so a GPU's solver, also depends on the size of the data,
    and `device_choice.py` chooses it once that is known. `validation_reason` is a phrase that says
    why the fit cannot do without validation rows, or None if it can.
    """

    settings: FitSettings
    storage: Storage
    solver: str
    streamed: bool
    distributed: bool
    resumed: bool
    validation_reason: str | None

    @classmethod
    def of(
        cls,
        settings: FitSettings,
        *,
        streamed: bool = False,
        on_disk: bool = False,
        distributed: bool = False,
        resumed: bool = False,
    ) -> Self:
        """Check the settings and plan a fit. With `on_disk`, a stream keeps its counts on disk."""
        checks.check(settings)
        # An earlier release allowed conflicting targets, and its interrupted runs must finish.
        if not resumed:
            checks.refuse_conflicting_targets(settings)
        storage: Storage = "memory"
        if on_disk:
            storage = "disk"
        elif distributed:
            storage = "ranks"
        plan = cls(
            settings,
            storage,
            solver=choose_solver(settings, storage, on_gpu=False),
            streamed=streamed,
            distributed=distributed,
            resumed=resumed,
            validation_reason=_validation_reason(settings, streamed),
        )
        if streamed:
            _check_stream(plan)
        _check_custom(settings)
        return plan

    @classmethod
    def for_run(cls, config: RunConfig, *, in_sweep: bool) -> Self:
        """Plan the fit of a command, and also check the command's data and fold settings."""
        plan = cls.of(
            config.fit,
            streamed=config.streamed,
            on_disk=config.data.streaming,
            distributed=config.distributed,
            resumed=config.recovery.resume is not None,
        )
        checks.check_few_labels(
            config.fit,
            label_names=config.data.label_names is not None,
            unlabelled=config.data.unlabelled is not None,
        )
        if plan.streamed:
            _check_streamed_run(config)
        if in_sweep and not config.cv.n_folds:
            reason = "A sweep ranks its jobs by validation or `n_folds`, never by the test set"
            return replace(plan, validation_reason=reason)
        return plan

    def require_validation(self, validation: LabelledRows | None) -> None:
        """Raise InputError if the fit needs validation rows and has none."""
        if validation is None and self.validation_reason:
            raise InputError(f"{self.validation_reason}. Give held-out rows as `validation`.")

    def tuning_splits(self, rows: LabelledRows) -> list[Split]:
        """Return the folds for tuning thresholds and calibration, if there is no validation set."""
        return splits_of(rows, self.settings, min(_TUNING_FOLDS, len(rows)), self.settings.seed)


def _validation_reason(settings: FitSettings, streamed: bool) -> str | None:
    if settings.patience is not None:
        return "`patience` needs validation rows"
    # Rows in memory can be split into folds instead, but a stream cannot.
    if streamed and (tuned := checks.needing_held_out_rows(settings)):
        return f"A stream needs validation rows for {' and '.join(tuned)}"
    return None


def _check_stream(plan: FitPlan) -> None:
    """Refuse the settings that cannot work when the rows arrive in batches."""
    settings = plan.settings
    assert isinstance(settings, TextSettings)
    storages = SOLVERS[plan.solver].storages
    if settings.optimizer != "auto" and "disk" not in storages:
        _refuse_streaming(shown(settings, "optimizer"), 'Try `optimizer="auto"`.')
    if blocks := checks.blocks_besides_ngrams(settings) + checks.special_labels(settings):
        fix = "Remove it, or train without `streaming` and torchrun."
        _refuse_streaming(shown(settings, blocks[0]), fix)
    if settings.level_separator:
        _refuse_streaming("`level_separator`", "Without it, each whole path is a plain class.")
    if kind_of(settings).counts_terms:
        fix = "Streaming and torchrun work with the logistic, ovr and svm models."
        _refuse_streaming(shown(settings, "model"), fix)
    if settings.resample:
        _refuse_streaming(shown(settings, "resample"), 'Try `class_weight="balanced"`.')
    features = checks.ngrams_of(settings, streamed=True)
    if not features.n_buckets or features.select or features.reduce:
        raise InputError(
            "Streaming and torchrun cannot build a vocabulary, or use `select` or `reduce`. "
            f"Hash the terms instead, as with `n_buckets={checks.DEFAULT_BUCKETS}`."
        )
    if plan.distributed and "ranks" not in storages:
        raise InputError(
            "`lazy=True` cannot run in several processes, as under torchrun. Remove it."
        )


def _check_streamed_run(config: RunConfig) -> None:
    config.data.refuse_row_columns()
    if config.cv.n_folds:
        fix = "With streaming or torchrun, use `validation_size` or `validation`."
        _refuse_streaming("`n_folds`", fix)
    if config.data.train == "-":
        raise InputError(
            "Streaming and torchrun read `train` more than once, so it cannot be standard input. "
            "Save the input to a file."
        )
    if config.distributed and config.fit.device.startswith("cuda:"):
        raise InputError(
            "Under torchrun each process takes its own GPU, so `device` cannot name a GPU by "
            'number. Use `device="cuda"`.'
        )


def _refuse_streaming(setting: str, fix: str) -> NoReturn:
    raise InputError(f"{setting} needs all rows in memory, in one process. {fix}")


def _check_custom(settings: FitSettings) -> None:
    """Import and build any custom optimizer or loss, so that wrong arguments are reported early."""
    if instantiate.is_custom(settings.optimizer):
        from textclf_torch.solvers.optimizers.torch_optim import check_optimizer

        check_optimizer(settings)
    if settings.loss != "auto":
        from textclf_torch.solvers.objective.losses import build_loss

        build_loss(settings.loss)
