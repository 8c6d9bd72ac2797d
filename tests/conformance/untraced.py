"""Holds the float64 reference, which runs a traced graph, to the case's functions on real tensors."""

import itertools
from dataclasses import replace

import torch
from torch.nn.functional import pad

from attnx.backends.math import _cache_as_dense, formula


def scores_without_functions(call):
    """The scores with all built-in terms, read from the weights that attending over an identity shows."""
    identity = torch.eye(call.key.shape[2]).expand(*call.key.shape[:2], -1, -1)
    plain = call._replace(value=identity, mods=None, sinks=None, alibi_slopes=None, return_max=False)
    weights, lse = formula(plain, torch.float64)
    pairs = weights.nonzero().T
    scores = weights[tuple(pairs)].log() + lse[tuple(pairs[:3])]
    if call.alibi_slopes is None:
        return scores, pairs
    # Added here, since it would make a far key's weight 0, and a score function may bring that key back.
    entry, head, query, key = arguments_of(call, pairs)
    return scores - call.alibi_slopes.expand(call.sequences, -1)[entry, head] * (query - key).abs(), pairs


def arguments_of(call, pairs):
    """b, h, q_idx and kv_idx for each pair."""
    entry, head, row, key = pairs
    if call.cu_seqlens_q is not None:
        entry = torch.bucketize(row, call.cu_seqlens_q[1:], right=True)
        key = key - call.cu_seqlens_k[entry]
        offset = call.cu_seqlens_k.diff()[entry] - call.cu_seqlens_q[entry + 1]
    else:
        offset = torch.as_tensor(call.q_offset).expand(len(call.query))[entry]
    return [x.int() for x in (entry, head, row + offset, key)]


def shown_by_blocks(block_mask, pairs):
    def is_listed(counts, indices):
        listed = torch.zeros(indices.shape, dtype=torch.bool)
        for line in itertools.product(*map(range, counts.shape)):
            listed[line][indices[line][: counts[line]]] = True
        (entry, head, row, key), (height, width) = pairs, block_mask.BLOCK_SIZE
        return listed[entry % counts.shape[0], head % counts.shape[1], row // height, key // width]

    shown = is_listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(*pairs.int())
    if block_mask.full_kv_num_blocks is None:
        return shown
    return shown | is_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def as_packed(call):
    """Packed queries over a contiguous cache, with its keys in use laid end to end."""
    lengths = call.cache_seqlens
    key, value = (
        torch.cat([x[:, :n] for x, n in zip(cache, lengths, strict=True)], 1)[None] for cache in call[1:3]
    )
    ends = pad(lengths.cumsum(0), (1, 0))
    return call._replace(
        key=key, value=value, cu_seqlens_k=ends, max_seqlen_k=int(ends[-1]), cache_seqlens=None
    )


def by_the_functions(problem):
    """The output and the rows' maxima. A function is called once, on vectors of the visible pairs."""
    call, given = problem.as_call(), problem.public_arguments()
    if call.cache_seqlens is not None:
        call = _cache_as_dense(call, call.cache_seqlens) if call.cu_seqlens_q is None else as_packed(call)
    scores, pairs = scores_without_functions(call)
    shown = torch.ones(len(scores), dtype=torch.bool)
    if given.get("mask_mod"):
        shown = shown & given["mask_mod"](*arguments_of(call, pairs))
    if given.get("block_mask"):
        shown = shown & shown_by_blocks(given["block_mask"], pairs)
    scores, pairs = scores[shown], pairs[:, shown]
    if given.get("score_mod"):
        scores = given["score_mod"](scores, *arguments_of(call, pairs))

    logits = torch.full((*call.query.shape[:3], call.key.shape[2]), -torch.inf).index_put(
        tuple(pairs), scores
    )
    with_sink = pad(logits, (0, 1))  # an empty row's weight goes to this column
    if call.sinks is None:
        with_sink[..., -1] = torch.finfo(torch.float64).min
    else:
        with_sink[..., -1] = call.sinks[:, None]
    value = call.value.nan_to_num(0, 0, 0).repeat_interleave(call.query.shape[1] // call.value.shape[1], 1)
    return with_sink.softmax(3)[..., :-1] @ value, logits.amax(3)


def assert_reference_follows_functions(problem):
    """For a problem on the CPU. Dropout comes after the functions, and is left out."""
    problem = replace(problem, arguments={k: x for k, x in problem.arguments.items() if k != "dropout_p"})
    problem = problem.with_leaves(torch.float64)
    out, lse = formula(problem.as_call(), torch.float64)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # of an integer times a Python float
    try:
        expected, row_max = by_the_functions(problem)
    finally:
        torch.set_default_dtype(default)
    torch.testing.assert_close(out, expected)
    if problem.arguments.get("return_max"):
        torch.testing.assert_close(lse[..., 1], row_max)
    if leaves := {name: problem.arguments[name] for name in problem.gradients}:
        d_out = torch.randn_like(out)
        found = (
            torch.autograd.grad(x, [*leaves.values()], d_out, materialize_grads=True) for x in (out, expected)
        )
        torch.testing.assert_close(*(dict(zip(leaves, x, strict=True)) for x in found))
