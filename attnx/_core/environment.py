"""Reads attnx's environment variables, quickly enough to do so at every call."""

import os

# os.environ.get raises and catches a KeyError for an unset name, a fifth of a prepared call's time. CPython's
# own dictionary behind it is private, so the public one stands in where it is missing.
_variables = getattr(os.environ, "_data", os.environ)
_KEYS = {
    name: name if _variables is os.environ else os.environ.encodekey(name)
    for name in ("ATTNX_BACKEND", "ATTNX_CHECK", "ATTNX_STRICT")
}


def read(variable: str) -> str | None:
    return os.environ[variable] if _KEYS[variable] in _variables else None


def is_switched_on(variable: str) -> bool:
    """Whether a variable such as ATTNX_STRICT is set to something other than 0 or false."""
    value = read(variable)
    return value is not None and value.strip().lower() not in ("", "0", "false", "no", "off")
