"""Context parallelism: attention over a sequence that is split across the ranks of a DeviceMesh."""

from attnx.distributed._attention import context_parallel_attention
from attnx.distributed._sharding import shard, unshard

__all__ = ["context_parallel_attention", "shard", "unshard"]
