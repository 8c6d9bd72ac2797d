import inspect
import itertools
import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx.compat import flash_attn as flash

OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.6},
    "all": {"window_size": (2, 1), "softcap": 2.0, "alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.0])},
    "open left": {"window_size": (-1, 1)},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def formula(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """What flash-attn documents, for one sequence [length, heads, size]: the output and the lse."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("lhd,shd->hls", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    distance = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    hidden = (distance < -left) | (distance > (0 if causal else right))
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("hls,shd->lhd", scores.softmax(2).masked_fill(hidden, 0), v)
    return out, scores.logsumexp(2).masked_fill(hidden.all(1), math.inf)


def batch_formula(q, k, v, **options):
    results = [formula(*sequence, **options) for sequence in zip(q, k, v, strict=True)]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def test_the_signatures_are_flash_attns():
    options = (
        "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
        "deterministic=False return_attn_probs=False"
    )
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "func": f"q k v {options}",
        "kvpacked_func": f"q kv {options}",
        "qkvpacked_func": f"qkv {options}",
        "varlen_func": f"q k v {lengths} {options} block_table=None",
        "varlen_kvpacked_func": f"q kv {lengths} {options}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {options}",
        "with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False",
    }
    for name in flash.__all__:
        parameters = inspect.signature(getattr(flash, name)).parameters.values()
        found = [
            str(parameter.replace(annotation=parameter.empty)).replace(" ", "") for parameter in parameters
        ]
        assert found == expected[name.removeprefix("flash_attn_")].split()


@each_option
@pytest.mark.parametrize(("queries", "keys"), [(3, 6), (6, 3)])
def test_dense(options, queries, keys):
    q, kv = (
        torch.randn(2, queries, 4, 8, requires_grad=True),
        torch.randn(2, keys, 2, 2, 8, requires_grad=True),
    )
    out, lse, unused = flash.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)
    expected = batch_formula(q, *kv.unbind(2), **options)
    torch.testing.assert_close((out, lse), expected)
    gradients = [torch.autograd.grad(x.square().sum(), (q, kv)) for x in (out, expected[0])]
    torch.testing.assert_close(*gradients)
    assert out.is_contiguous()
    assert unused.numel() == 0


@each_option
def test_varlen(options):
    q, kv = torch.randn(7, 4, 8), torch.randn(9, 2, 2, 8)
    offsets = torch.tensor([[0, 2, 7], [0, 6, 9]], dtype=torch.int32)
    out, lse, _ = flash.flash_attn_varlen_kvpacked_func(
        q, kv, *offsets, *offsets.diff().amax(1), return_attn_probs=True, **options
    )
    parts = [
        formula(x, *y.unbind(1), **options) for x, y in zip(q.split([2, 5]), kv.split([6, 3]), strict=True)
    ]
    torch.testing.assert_close(out, torch.cat([part[0] for part in parts]))
    torch.testing.assert_close(lse, torch.cat([part[1] for part in parts], 1))


@each_option
def test_qkvpacked(options):
    qkv, offsets = torch.randn(2, 5, 3, 4, 8), torch.tensor([0, 5, 10], dtype=torch.int32)
    expected, _ = batch_formula(*qkv.unbind(2), **options)
    torch.testing.assert_close(flash.flash_attn_qkvpacked_func(qkv, **options), expected)
    packed = flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 5, **options)
    torch.testing.assert_close(packed, expected.flatten(0, 1))


def test_compiles_whole():
    def step(q, keys, values, new, lengths):
        decoded = flash.flash_attn_with_kvcache(q, keys, values, new, new, cache_seqlens=lengths, causal=True)
        return decoded, flash.flash_attn_func(q, keys, values, causal=True, window_size=(2, -1))

    q, new, caches = torch.randn(2, 1, 4, 8), torch.randn(2, 1, 2, 8), torch.randn(2, 2, 8, 2, 8)
    compiled, lengths = torch.compile(step, backend="aot_eager", fullgraph=True), torch.tensor([2, 7])
    first, second = ([cache.clone() for cache in caches] for _ in range(2))
    torch.testing.assert_close(compiled(q, *first, new, lengths), step(q, *second, new, lengths))
    torch.testing.assert_close(first, second)


def test_dropout_arrives():
    qkv = torch.randn(1, 5, 3, 4, 8)
    assert not flash.flash_attn_qkvpacked_func(qkv, 1.0).any()
    assert not flash.flash_attn_varlen_qkvpacked_func(qkv[0], torch.tensor([0, 5]), 5, 1.0).any()


@pytest.fixture(params=[True, False], ids=["read", "unread"])
def may_read(request, monkeypatch):
    """Whether indices are checked on the host, as on a CPU, or not, as on a GPU."""
    monkeypatch.setattr("attnx._runtime.indices.may_read", lambda _: request.param)
    return request.param


# For caches of shape [4, 8, ...]: the arguments, and the flat slots that each of two sequences may use.
ADDRESSING = {
    "rows": ({}, [range(8), range(8, 16)]),
    "batch index": ({"cache_batch_idx": [3, 0]}, [range(24, 32), range(8)]),
    "left padding": ({"cache_leftpad": [1, 3], "cache_batch_idx": [2, 1]}, [range(17, 24), range(11, 16)]),
    "pages": ({"block_table": [[2, -1], [3, 1]]}, [range(16, 24), [*range(24, 32), *range(8, 16)]]),
}


def check_decoding(addressing, options, device="cpu", dtype=torch.float32, size=8, **tolerance):
    arguments, slots = ADDRESSING[addressing]
    lengths = [2, 7 if addressing == "pages" else 6]
    q, new = torch.randn(2, 2, 4, size).to(dtype), torch.randn(2, 2, 2, 2, size).to(dtype)
    caches = torch.full((2, 32, 2, size), math.nan, dtype=dtype)
    padding = arguments.get("cache_leftpad", [0, 0])
    used = [list(slots[b][: lengths[b] + 2 - padding[b]]) for b in range(2)]
    expected_caches = caches.clone()
    for b in range(2):
        caches[:, used[b][:-2]] = expected_caches[:, used[b][:-2]] = torch.randn(
            2, len(used[b]) - 2, 2, size
        ).to(dtype)
        expected_caches[:, used[b][-2:]] = new[:, b]
    indices = {**arguments, "cache_seqlens": lengths}
    indices = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in indices.items()}
    caches = caches.to(device)
    result = flash.flash_attn_with_kvcache(
        q.to(device),
        *caches.unflatten(1, (4, 8)),
        *new.to(device),
        return_softmax_lse=True,
        **indices,
        **options,
    )
    keys, values = ([cache[rows].float() for rows in used] for cache in expected_caches)
    expected = batch_formula(q.float(), keys, values, **options)
    torch.testing.assert_close([x.float().cpu() for x in result], list(expected), **tolerance)
    torch.testing.assert_close(caches.cpu(), expected_caches, equal_nan=True, rtol=0, atol=0)


@each_option
@pytest.mark.parametrize("addressing", ADDRESSING)
def test_kvcache_appends_and_attends(addressing, options, may_read):
    check_decoding(addressing, options)


@pytest.mark.parametrize("addressing", ADDRESSING)
def test_kvcache_on_triton(addressing, device):
    pytest.importorskip("triton")
    with attnx.use_backend("triton"):
        check_decoding(addressing, OPTIONS["causal"], device, torch.bfloat16, 64, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize(("cache_seqlens", "length"), [(None, 8), (5, 5)])
def test_kvcache_lengths_need_no_tensor(cache_seqlens, length):
    q, caches = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 8, 2, 8)
    out = flash.flash_attn_with_kvcache(q, *caches, cache_seqlens=cache_seqlens)
    torch.testing.assert_close(out, batch_formula(q, *caches[:, :, :length])[0])


@each_option
@pytest.mark.parametrize("is_interleaved", [True, False])
def test_rotary(options, is_interleaved):
    q, caches, (k, v) = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 8, 2, 8), torch.randn(2, 2, 3, 2, 8)
    angles, lengths, padding = torch.randn(8, 3), torch.tensor([2, 5]), torch.tensor([0, 2])

    def rotate(x, position):
        pairs = [(0, 1), (2, 3), (4, 5)] if is_interleaved else [(0, 3), (1, 4), (2, 5)]
        for pair, angle in zip(pairs, angles[position], strict=True):
            x[:, pair] = torch.view_as_real(torch.complex(*x[:, pair].T) * (1j * angle).exp())

    rotated_q, expected_caches = q.clone(), caches.clone()
    for b, i in itertools.product(range(2), range(3)):
        expected_caches[:, b, lengths[b] + i] = torch.stack([k[b, i], v[b, i]])
        rotate(expected_caches[0, b, lengths[b] + i], lengths[b] + i)
        rotate(rotated_q[b, i], lengths[b] + (i if options else 0))  # every other set is causal or local
    out = flash.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), lengths,
        cache_leftpad=padding, rotary_interleaved=is_interleaved, **options,
    )  # fmt: skip
    keys, values = ([cache[b, padding[b] : lengths[b] + 3] for b in range(2)] for cache in expected_caches)
    torch.testing.assert_close(caches, expected_caches)
    torch.testing.assert_close(out, batch_formula(rotated_q, keys, values, **options)[0])


@pytest.mark.parametrize(
    ("arguments", "message", "is_second_sound"),
    [
        ({"cache_seqlens": [4, 1]}, r"cache_seqlens is 4, but must lie in \[0, 3\]", True),
        ({"cache_seqlens": [4, -1]}, "cache_seqlens is 4", False),
        ({"cache_batch_idx": [2, 1]}, "cache_batch_idx is 2", True),
        ({"cache_leftpad": [2, 0]}, r"cache_leftpad is 2, but must lie in \[0, 1\]", True),
        ({"block_table": [[5], [1]]}, "page is 5", True),
        (
            {"cache_seqlens": [2, 1], "rotary_cos": [[1.0]] * 2, "rotary_sin": [[0.0]] * 2},
            "position is 2",
            True,
        ),
    ],
)
def test_a_sequence_with_a_bad_index_writes_nothing(arguments, message, is_second_sound, may_read):
    q, caches, new = torch.randn(2, 1, 2, 8), torch.randn(2, 2, 4, 2, 8), torch.randn(2, 2, 1, 2, 8)
    arguments = {name: torch.tensor(x) for name, x in {"cache_seqlens": [1, 1], **arguments}.items()}
    expected = caches.clone()
    if may_read:
        with pytest.raises(attnx.InvalidInputError, match=message):
            flash.flash_attn_with_kvcache(q, *caches, *new, **arguments)
    else:
        out = flash.flash_attn_with_kvcache(q, *caches, *new, **arguments)
        assert out[0].isnan().all()
        if is_second_sound:
            expected[:, 1, 1] = new[:, 1, 0]
            torch.testing.assert_close(out[1], formula(q[1], *expected[:, 1, :2])[0])
    assert torch.equal(caches, expected)


X = torch.zeros(1, 4, 2, 8)
ONE = torch.zeros(1, dtype=torch.int32)


def test_the_dropout_mask_is_refused():
    with pytest.raises(attnx.UnsupportedError, match="S_dmask"):
        flash.flash_attn_func(X, X, X, 0.1, return_attn_probs=True)


@pytest.mark.parametrize(
    "form", [torch.Tensor.clone, tuple, torch.Tensor.numpy, lambda x: [x[0], 1], lambda x: tuple(x.numpy())]
)
def test_a_window_may_be_a_tensor_or_an_array(form):
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    out = flash.flash_attn_func(q, k, v, window_size=form(torch.tensor([2, 1])))
    torch.testing.assert_close(out, batch_formula(q, k, v, window_size=(2, 1))[0])


def test_a_compiled_call_follows_a_window_in_a_tensor():
    x, compiled = torch.randn(1, 6, 2, 8), torch.compile(flash.flash_attn_func, backend="eager")
    for window in ((2, 1), (0, -1)):
        out = compiled(x, x, x, window_size=torch.tensor(window))
        torch.testing.assert_close(out, batch_formula(x, x, x, window_size=window)[0])


def test_a_compiled_call_follows_a_flag_in_a_tensor():
    x, compiled = torch.randn(1, 6, 2, 8), torch.compile(flash.flash_attn_func, backend="eager")
    for causal in (True, False):
        out = compiled(x, x, x, causal=torch.tensor(causal))
        torch.testing.assert_close(out, batch_formula(x, x, x, causal=causal)[0])


@pytest.mark.parametrize("is_on_host", [True, False])
def test_kvcache_takes_one_length_as_a_tensor_and_any_num_splits(is_on_host, device):
    q, caches, new = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 8, 2, 8), torch.randn(2, 2, 1, 2, 8)
    expected, _ = batch_formula(q, *torch.cat([caches[:, :, :5], new], 2))
    length = torch.tensor(5, device="cpu" if is_on_host else device)
    out = flash.flash_attn_with_kvcache(
        q.to(device), *caches.to(device), *new.to(device), cache_seqlens=length, num_splits=3
    )
    torch.testing.assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash.flash_attn_func(X[0], X, X), "q has shape"),
        (lambda: flash.flash_attn_func(X, X, X, window_size=4), "window_size is 4"),
        (lambda: flash.flash_attn_func(X, X, X, window_size=torch.ones(2)), "must be two integers"),
        (lambda: flash.flash_attn_func(X, X, X, window_size=ONE), "must be two integers"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, num_splits="2"), "num_splits is '2'"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, cache_seqlens=X.sum()), "cache_seqlens has dtype"),
        (lambda: flash.flash_attn_qkvpacked_func(X), r"must be \[B, L, 3, H, D\]"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, X), "v and cache_seqlens must be given"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, X, X, cache_seqlens=1), "cache_seqlens is 1"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, X, X[:, :, :1], cache_seqlens=0), "v has shape"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X[:, :1], X, X, cache_seqlens=0), "may differ only"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, rotary_cos=X, rotary_sin=X), "k must be given"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, X, X, X, X, 0), "at most half the head size"),
        (lambda: flash.flash_attn_with_kvcache(X, X, X, block_table=ONE, cache_leftpad=ONE), "excludes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        call()


FLAGS = [
    *((flash.flash_attn_func, name) for name in ("causal", "deterministic", "return_attn_probs")),
    *((flash.flash_attn_with_kvcache, x) for x in ("causal", "rotary_interleaved", "return_softmax_lse")),
]


@pytest.mark.parametrize(("function", "flag"), FLAGS)
def test_a_flag_is_a_bool_or_what_flash_attn_takes_for_one(function, flag):
    x = torch.randn_like(X)
    for wrong in ("False", "", 2, [False]):
        with pytest.raises(TypeError, match=f"{flag} must be a bool"):
            function(x, x, x, **{flag: wrong})
    for given, meant in ((None, False), (0, False), (1, True), (torch.tensor(True), True)):
        torch.testing.assert_close(function(x, x, x, **{flag: given}), function(x, x, x, **{flag: meant}))


def test_an_append_in_another_dtype_is_refused_before_it_writes_unless_autocast_casts():
    caches, new = torch.zeros(2, *X.shape, dtype=torch.bfloat16), torch.ones_like(X, dtype=torch.bfloat16)
    with pytest.raises(attnx.InvalidInputError, match="Cast q, k and v"):
        flash.flash_attn_with_kvcache(X, *caches, new, new, cache_seqlens=0)
    assert not caches.any()
    with torch.autocast("cpu"):
        torch.testing.assert_close(flash.flash_attn_with_kvcache(X, *caches, new, new, cache_seqlens=0), new)
    assert caches.all()


@pytest.mark.parametrize("form", ["dense", "compiled", "packed", "cached"])
def test_autocast_to_float16_leaves_bfloat16_its_range(form, device):
    torch.compiler.reset()  # which forgets that an earlier call fell back to eager
    q = torch.zeros(1, 3, 2, 8, dtype=torch.bfloat16, device=device)
    v, offsets = q + 2.0**20, torch.tensor([0, 3], dtype=torch.int32, device=device)
    packing = offsets, offsets, 3, 3
    function = {
        "dense": flash.flash_attn_func,
        "compiled": torch.compile(flash.flash_attn_func, backend="eager", fullgraph=True),
        "packed": lambda q, k, v: flash.flash_attn_varlen_func(q[0], k[0], v[0], *packing)[None],
        "cached": flash.flash_attn_with_kvcache,
    }[form]
    with torch.autocast(device.type, torch.float16):
        torch.testing.assert_close(function(q, q, v), v)
        assert function(q.float(), q, q).dtype == torch.float16


def paged_arguments(device="cpu"):
    """Three sequences with 2, 0 and 3 queries and 7, 1 and 2 keys. All other slots hold NaN."""
    q, caches = torch.randn(5, 4, 8), torch.full((2, 20, 2, 8), math.nan)
    slots = [[8, 9, 10, 11, 0, 1, 2], [16], [4, 5]]
    for used in slots:
        caches[:, used] = torch.randn(2, len(used), 2, 8)
    sequences = [(x, *caches[:, used]) for x, used in zip(q.split([2, 0, 3]), slots, strict=True)]
    k, v = caches.to(device).unflatten(1, (5, 4))
    indices = {
        "cu_seqlens_q": [0, 2, 2, 5],
        "cu_seqlens_k": [0, 7, 8, 10],
        "block_table": [[2, 0], [4, -1], [1, 9]],
    }
    arguments = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in indices.items()}
    return {"q": q.to(device), "k": k, "v": v, "max_seqlen_q": 3, "max_seqlen_k": 7, **arguments}, sequences


@each_option
def test_varlen_with_a_block_table(options, device):
    arguments, sequences = paged_arguments(device)
    moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    out, lse, _ = flash.flash_attn_varlen_func(**arguments, **moved, return_attn_probs=True)
    outs, lses = zip(*(formula(*sequence, **options) for sequence in sequences), strict=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), (torch.cat(outs), torch.cat(lses, 1)))
    assert out.is_contiguous()


def test_varlen_with_a_block_table_compiles_whole():
    arguments, _ = paged_arguments()
    arguments |= {"max_seqlen_q": torch.tensor(3), "max_seqlen_k": torch.tensor(7)}
    compiled = torch.compile(flash.flash_attn_varlen_func, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**arguments), flash.flash_attn_varlen_func(**arguments))


@pytest.mark.parametrize("name", ["q", "k", "v", "alibi_slopes"])
def test_a_block_table_refuses_a_gradient_once_it_is_needed(name):
    arguments = paged_arguments()[0] | {"alibi_slopes": torch.ones(4)}
    expected = flash.flash_attn_varlen_func(**arguments)
    arguments[name] = arguments[name].clone().requires_grad_()
    out, lse, _ = flash.flash_attn_varlen_func(**arguments, return_attn_probs=True)
    torch.testing.assert_close(out, expected)
    for step in (
        out.sum().backward,
        lse.sum().backward,
        make_fx(lambda: flash.flash_attn_varlen_func(**arguments)),
    ):
        with pytest.raises(attnx.UnsupportedError, match=f"{name} needs a derivative"):
            step()
    with torch.no_grad():
        torch.testing.assert_close(flash.flash_attn_varlen_func(**arguments), expected)


def test_a_block_table_refuses_a_tangent():
    arguments, _ = paged_arguments()
    q = arguments.pop("q")
    with pytest.raises(attnx.UnsupportedError, match="q needs a derivative"):
        torch.func.jvp(lambda x: flash.flash_attn_varlen_func(x, **arguments), (q,), (q,))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dropout_p": 0.1}, attnx.UnsupportedError, "must be 0 with a block_table"),
        ({"k": X[0]}, attnx.InvalidInputError, r"must be \[pages, page size, Hkv, D\]"),
        ({"max_seqlen_k": 6}, attnx.InvalidInputError, "max_seqlen_k = 6"),
        ({"max_seqlen_q": 2}, attnx.InvalidInputError, "max_seqlen_q is 2"),
        ({"cu_seqlens_k": torch.tensor([0, 7, 6, 8])}, attnx.InvalidInputError, "must never fall"),
        ({"cu_seqlens_k": torch.tensor([0, 7])}, attnx.InvalidInputError, "cu_seqlens_k 2"),
        ({"block_table": torch.tensor([[2, 5]] * 3)}, attnx.InvalidInputError, "page 5"),
    ],
)
def test_bad_input_with_a_block_table(change, error, message):
    with pytest.raises(error, match=message):
        flash.flash_attn_varlen_func(**paged_arguments()[0] | change)
