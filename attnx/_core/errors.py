"""What attnx raises and warns of."""


class InvalidInputError(ValueError, RuntimeError):
    """The arguments do not describe an attention call. Also a RuntimeError, as torch raises that."""


class UnsupportedError(RuntimeError):
    """The call is valid, but none of the backends allowed to run it can."""


class SlowPathWarning(UserWarning):
    """An unforced call on a GPU fell back to a much slower or quadratic-memory backend."""
