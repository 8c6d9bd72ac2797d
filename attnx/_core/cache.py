"""A dictionary of bounded size, for results that are read far more often than they are stored."""

import collections
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(collections.OrderedDict[Key, Value]):
    """A dictionary that drops its oldest entry when full. Unlike lru_cache, it lets the caller fill it."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def keep(self, key: Key, value: Value) -> Value:
        self[key] = value
        if len(self) > self.limit:
            try:
                self.popitem(last=False)
            except KeyError:  # another thread has just cleared it
                return value
        return value
