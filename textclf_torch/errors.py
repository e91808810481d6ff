"""The package's errors and warnings. The commands print them without a traceback."""


class InputError(ValueError):
    """A mistake in the user's data or settings. The message names the cause and the fix."""


class DivergenceError(InputError):
    """Training diverged, so no model was produced."""


class OutOfMemoryError(MemoryError):
    """Memory ran out. The message names what was too large, and a setting that helps."""


class DataWarning(UserWarning):
    """A possible problem with the data or the run, which does not stop the run."""


class ConvergenceWarning(UserWarning):
    """A solver reached its limit on steps before it converged to its tolerance."""
