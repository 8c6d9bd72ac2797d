"""Keeps a fast path from dropping an option that was added after it was written."""

from collections.abc import Callable

from attnx._core.call import Call

_NEVER_COMPUTED_WITH = ("forced",)


def sets_only(*accepted: str) -> Callable[[Call], bool]:
    """A quick test of whether a call leaves every option but the `accepted` ones at its default."""
    defaults = {
        Call._fields.index(name): default
        for name, default in Call._field_defaults.items()
        if name not in (*accepted, *_NEVER_COMPUTED_WITH)
    }
    # Comparing a tensor with None by == takes many microseconds, so those fields are tested apart.
    unset = [slot for slot, default in defaults.items() if default is None]
    numbers = [(slot, default) for slot, default in defaults.items() if default is not None]

    def test(call: Call) -> bool:
        for slot in unset:
            if call[slot] is not None:
                return False
        for slot, default in numbers:  # noqa: SIM110  (all() is slower)
            if call[slot] != default:
                return False
        return True

    return test
