"""A call's score function, mask function and block mask, once they have been traced."""

from typing import NamedTuple

from torch import Tensor

MOST_CAPTURES = 48  # an operator has a bit for the gradient of each
# The names by which captured tensors go beside a call's fields, as in a set of wanted gradients.
CAPTURE_NAMES = tuple(f"capture{place}" for place in range(MOST_CAPTURES))
CAPTURE_PLACES = {name: place for place, name in enumerate(CAPTURE_NAMES)}

# What a block of the scores shows.
HIDDEN, PARTIAL, FULL = range(3)


class Unpacking(NamedTuple):
    """Where the batch entries of a dense call came from, if they are packed sequences."""

    sequences: Tensor  # their numbers
    q_lengths: Tensor  # later rows are filler, and see nothing


class Mods(NamedTuple):
    """The functions as one graph, and all that they read from their closures.

    Closures that differ only in those values have the same graph, and so the same kernels.
    """

    graph: str  # see attnx._mods.graph
    has_score: bool
    has_mask: bool  # a mask function, a block mask or both
    has_blocks: bool
    tensors: tuple[Tensor, ...]  # a block mask's lists among them
    integers: tuple[int, ...]
    floats: tuple[float, ...]
    unpacking: Unpacking | None = None  # set only within a backend
