"""Cross-entropy that sums in float32 without a float32 copy of the logits."""

from attnx._cross_entropy.loss import cross_entropy

__all__ = ["cross_entropy"]
