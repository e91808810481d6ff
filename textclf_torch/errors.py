"""What the package raises and warns. Commands print these without a traceback."""


class InputError(ValueError):
    """A mistake in the user's data or settings. The message names the cause and the fix."""


class DivergenceError(InputError):
    """Training left the range of useful numbers, so there is no model."""


class OutOfMemoryError(MemoryError):
    """Memory ran out. The message names what was too large, and a setting that helps."""


class DataWarning(UserWarning):
    """Something in the data that the user should know about, though the run can go on."""


class ConvergenceWarning(UserWarning):
    """A solver used all its steps before it met its tolerance."""
