"""The package's errors and warnings. The commands print them without a traceback."""


class InputError(ValueError):
    """A mistake in the user's data or settings. The message names the cause and the fix."""


class DivergenceError(InputError):
    """Training diverged, so no model was produced."""


class OutOfMemoryError(MemoryError):
    """Memory ran out. The message names what was too large, and a setting that helps."""


class DataWarning(UserWarning):
    """Something in the data that the user should know about, though the run can continue."""


class ConvergenceWarning(UserWarning):
    """A solver used all its steps before it met its tolerance."""
