"""Calls with many short sequences: they follow the formula, and take no more steps than a few do."""

import pytest
import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

import attnx
from attnx._core.call import Call
from attnx._core.dropout import with_dropout_seeds
from attnx.backends.chunked import CHUNKED, _packed, _positions, _slabs
from attnx.backends.math import MathBackend
from tests.backends.test_chunked import LargestTensor, ProductFlops, assert_matches_formula, rand, results

H, KV_HEADS, D, PAGE = 4, 2, 4, 3
MATH = MathBackend()

OPTIONS = {
    "plain": lambda sequences: {},
    "causal": lambda sequences: {"is_causal": True},
    "window": lambda sequences: {"window": (2, 1), "alibi_slopes": rand(H)},
    "everything": lambda sequences: {
        "is_causal": True,
        "window": (5, None),
        "softcap": 1.5,
        "relative_bias": rand(H, 7),
        "alibi_slopes": rand(sequences, H),
        "sinks": rand(H),
    },
}


@pytest.fixture(params=[2**19, 1500], ids=["one tile", "small tiles"])
def tile_size(request, monkeypatch):
    monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", request.param)
    monkeypatch.setattr(_packed, "FEWEST_IN_BATCH", 3)


def dense_call(batch, rows, keys, **options):
    operands = rand(batch, H, rows, D), rand(batch, KV_HEADS, keys, D), rand(batch, KV_HEADS, keys, D)
    return with_dropout_seeds(Call(*operands, 0.4, return_lse=True, **options))


def packed_call(q_lengths, k_lengths, q_offset=None, **options):
    """It has two spare rows and keys."""
    cu_q, cu_k = (pad(x.cumsum(0), (1, 0)).int() for x in (q_lengths, k_lengths))
    options |= {"max_seqlen_q": int(q_lengths.max()), "max_seqlen_k": int(k_lengths.max())}
    rows, keys = int(cu_q[-1]) + 2, int(cu_k[-1]) + 2
    return dense_call(1, rows, keys, q_offset=q_offset, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options)


def cached_call(lengths, rows, **options):
    capacity = -(-int(lengths.max()) // PAGE) * PAGE
    return dense_call(len(lengths), rows, capacity, q_offset=None, cache_seqlens=lengths.int(), **options)


def paged(call):
    batch, pages = call.key.shape[0], call.key.shape[2] // PAGE
    order = torch.randperm(batch * pages)
    key, value = (x.unflatten(2, (pages, PAGE)).transpose(1, 2).flatten(0, 1)[order] for x in call[1:3])
    return call._replace(key=key, value=value, block_table=order.argsort().view(batch, pages).int())


def uneven_lengths():
    """Short ones, empty ones among them, and one long."""
    return torch.randint(10, (60,)).index_fill(0, torch.tensor(23), 40)


def unseen_keys(call, offsets):
    """[B, 1, S, 1], True for the keys that are out of every row's reach."""
    (left, right), rows = call.reach, call.query.shape[2]
    distances = torch.arange(call.key.shape[2]) - offsets[:, None]
    is_before = distances < (-torch.inf if left is None else -left)
    return (is_before | (distances >= (torch.inf if right is None else rows + right)))[:, None, :, None]


def one_by_one(call):
    """The output of a packed call, from a dense call for each sequence."""
    out = torch.zeros_like(call.query)
    for index in range(call.sequences):
        rows, keys = (slice(*x[index : index + 2].tolist()) for x in (call.cu_seqlens_q, call.cu_seqlens_k))
        own = call._replace(cu_seqlens_q=None, cu_seqlens_k=None, query=call.query[:, :, rows])
        own = own._replace(key=call.key[:, :, keys], value=call.value[:, :, keys])
        if call.alibi_slopes is not None and call.alibi_slopes.dim() == 2:
            own = own._replace(alibi_slopes=call.alibi_slopes[index])
        row_seeds, column_seeds = call.dropout_keys.split([call.query.shape[2], call.key.shape[2]], dim=2)
        own = own._replace(dropout_keys=torch.cat([row_seeds[:, :, rows], column_seeds[:, :, keys]], dim=2))
        out[:, :, rows] = MATH.attend(own)[0]
    return out


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("q_offset", [None, 0])
@pytest.mark.parametrize("is_cross", [False, True])
def test_packed(tile_size, options, q_offset, is_cross):
    lengths = uneven_lengths()
    call = packed_call(lengths, uneven_lengths() if is_cross else lengths, q_offset, **OPTIONS[options](60))
    assert_matches_formula(call)
    call = with_dropout_seeds(call._replace(dropout_p=0.3))
    assert_matches_formula(call)
    torch.testing.assert_close(MATH.attend(call)[0], one_by_one(call))


@pytest.mark.parametrize("backend", [CHUNKED, MATH], ids=["chunked", "math"])
@pytest.mark.parametrize("options", ["plain", "causal"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_packed_sequence_changes_no_bit_of_the_others(tile_size, backend, options, poison):
    lengths = uneven_lengths().index_fill(0, torch.tensor(0), 3)  # filler reads the first token
    call = packed_call(lengths, lengths, **OPTIONS[options](60))
    expected = results(backend, call)
    is_poisoned = pad((torch.arange(60) % 7 == 0).repeat_interleave(lengths), (0, 2), value=True)
    for x in call[:3]:
        x[:, :, is_poisoned] = poison
    for found, wanted in zip(results(backend, call), expected, strict=True):
        assert torch.equal(found[:, :, ~is_poisoned], wanted[:, :, ~is_poisoned])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("layout", ["contiguous", "paged", "pages stored by token"])
def test_cached(tile_size, options, rows, layout):
    lengths = uneven_lengths()
    call = cached_call(lengths, rows, **OPTIONS[options](60))
    expected = MATH.attend(call)
    is_unused = (torch.arange(call.key.shape[2]) >= lengths[:, None])[:, None, :, None]
    is_unused = is_unused | unseen_keys(call, lengths - rows)
    call.key.masked_fill_(is_unused, torch.nan)
    call.value.masked_fill_(is_unused, torch.inf)
    if layout != "contiguous":
        call = paged(call)
        call.block_table.masked_fill_(is_unused.view(60, -1, PAGE).all(2), -(2**31))
    if layout == "pages stored by token":
        key, value = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in call[1:3])
        call = call._replace(key=key, value=value)
    torch.testing.assert_close(CHUNKED.attend(call), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("options", ["causal", "window", "everything"])
@pytest.mark.parametrize("poison", [torch.nan, torch.finfo(torch.float64).max])
def test_an_offset_for_each_entry(tile_size, options, poison):
    offsets = uneven_lengths() - 4
    terms = {"attn_mask": rand(60, 1, 3, 20) > -1, "bias": rand(1, H, 3, 20), "dropout_p": 0.2}
    call = dense_call(60, 3, 20, q_offset=offsets, **terms, **OPTIONS[options](60))
    for x in call[1:3]:
        x.masked_fill_(unseen_keys(call, offsets), poison)
    assert_matches_formula(call)


@pytest.mark.parametrize("shared_by", [2, 3, 7, 21])
def test_terms_whose_groups_straddle_the_slabs(tile_size, shared_by):
    terms = {"attn_mask": rand(6, 1, 1, 9) > -1, "bias": rand(42 // shared_by, H, 8, 9)}
    assert_matches_formula(dense_call(42, 8, 9, **terms))


class Steps(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


LAYOUTS = {
    "packed": lambda lengths, **options: packed_call(lengths, lengths, **options),
    "cached": lambda lengths, **options: cached_call(lengths, 1, **options),
    "paged": lambda lengths, **options: paged(cached_call(lengths, 1, **options)),
    "offsets": lambda lengths, **options: dense_call(len(lengths), 2, 12, q_offset=lengths, **options),
    "grouped bias": lambda lengths, **options: dense_call(
        len(lengths), 2, 12, bias=rand(len(lengths) // 3, H, 2, 12), **options
    ),
}


@pytest.mark.parametrize("backend", [CHUNKED, MATH], ids=["chunked", "math"])
@pytest.mark.parametrize("options", ["causal", "everything"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_steps_do_not_grow_with_the_sequences(monkeypatch, backend, options, layout):
    def steps(sequences):
        call = LAYOUTS[layout](torch.arange(sequences) % 12 + 1, **OPTIONS[options](sequences))
        with Steps() as counter:
            results(backend, call)
        return counter.count

    # The steps may grow with the work, so all of it fits a tile, and every tile takes the same shortcuts.
    monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", 2**22)
    monkeypatch.setattr(_slabs, "SMALL_TILE_SIZE", 1)
    monkeypatch.setattr(_positions, "SMALL_TILE_SIZE", 1)
    assert 0 < steps(960) <= steps(48)


@pytest.mark.parametrize("layout", ["packed", "cached", "paged"])
def test_one_long_sequence_does_not_lengthen_the_short_ones(monkeypatch, layout):
    monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", 2**14)

    def cost(lengths):
        call = LAYOUTS[layout](lengths, softcap=9.0)
        with ProductFlops() as flops, Steps() as steps:
            results(CHUNKED, call)
        return torch.tensor([flops.total, steps.count])

    short, long = torch.arange(500) % 8 + 1, torch.tensor([600])
    flops, steps = cost(torch.cat([short[:200], long, short[200:]])) / (cost(short) + cost(long))
    assert flops < 1.5
    assert steps < 4  # halving the batch around the long one takes a few more slabs


@pytest.mark.parametrize("layout", ["cached", "paged"])
def test_narrow_windows_that_lie_far_apart_run_together(monkeypatch, layout):
    monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", 2**14)

    def steps(sequences):
        call = LAYOUTS[layout](torch.linspace(0, 900, sequences).long(), window=(4, 0), alibi_slopes=rand(H))
        assert_matches_formula(call)
        with Steps() as counter:
            CHUNKED.attend(call)
        return counter.count

    assert steps(100) <= steps(10)


def test_math_takes_long_sequences_one_at_a_time(monkeypatch):
    monkeypatch.setattr("attnx.backends.math._BATCH_SCORES", 2**14)
    lengths = torch.arange(55, 65)
    call = packed_call(lengths, lengths, dropout_p=0.1)
    with LargestTensor() as largest:
        out, _ = MATH.attend(call)
    assert largest.size < 2 * H * 64 * 64
    torch.testing.assert_close(out, one_by_one(call))


def test_jagged_tensors_with_holes():
    def run(sequences, prepare):
        torch.manual_seed(0)
        padded, index = rand(sequences, 12, H, D), torch.arange(sequences)
        nested = torch.nested.narrow(padded, 1, index % 3, index % 4 + 1, layout=torch.jagged)
        x = prepare(nested).transpose(1, 2)
        with Steps() as steps:
            out = attnx.scaled_dot_product_attention(x, x, x, is_causal=True)
        return out.values(), out.offsets(), steps.count

    *found, steps = run(48, lambda x: x)
    torch.testing.assert_close(found, run(48, torch.Tensor.contiguous)[:2])
    assert run(96, lambda x: x)[2] <= steps


def test_the_gradient_of_jagged_tensors_with_holes():
    def attend(padded):
        x = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([2, 3]), layout=torch.jagged)
        return attnx.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).values()

    assert torch.autograd.gradcheck(attend, rand(2, 4, 1, 2).requires_grad_())


def test_no_batch_of_packed_sequences_outgrows_a_tile(monkeypatch):
    monkeypatch.setattr(_slabs, "CPU_TILE_SIZE", 2**16)
    lengths = torch.full((100,), 30)
    call = packed_call(lengths, lengths, softcap=9.0)
    with LargestTensor() as largest:
        results(CHUNKED, call)
    assert largest.size <= _slabs.CPU_TILE_SIZE
