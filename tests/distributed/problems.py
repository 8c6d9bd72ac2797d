"""Calls over a whole sequence, and what the formula makes of them."""

import torch

import attnx
from attnx._core.call import Call
from attnx._tools.conformance.tolerance import allowance, compare, rounding_step
from benchmarks.ring import training_step

BATCH, HEADS, LENGTH = 2, 4, 48

# A tensor option is named by how it is made.
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "scale": {"is_causal": True, "scale": -0.7},
    "huge-scores": {"is_causal": True, "scale": 90.0},
    "gqa": {"is_causal": True, "heads": 8, "kv_heads": 4},
    "mqa": {"kv_heads": 1},
    "uneven-groups": {"heads": 12, "kv_heads": 3},
    "value-size": {"is_causal": True, "value_size": 24},
    "dropout": {"dropout_p": 0.3},
    "softcap": {"is_causal": True, "softcap": 1.5},
    "sinks": {"is_causal": True, "sinks": True},
    "padding": {"padding": True},
    "causal-padding": {"is_causal": True, "padding": True},
    "window": {"window": (7, 3)},
    "own-token": {"window": (0, 0)},
    "right-window": {"window": (None, 17)},
    "causal-window": {"is_causal": True, "window": (20, 5)},
    "alibi": {"alibi": (HEADS,)},
    "batched-alibi": {"is_causal": True, "alibi": (BATCH, HEADS)},
    "relative-bias": {"radius": 15},
    "more-keys": {"is_causal": True, "keys": 80, "dropout_p": 0.2},
    "fewer-keys": {"is_causal": True, "keys": 16, "radius": 9},
    "short": {"is_causal": True, "length": 8},
    "only-query": {"is_causal": True, "learns": ("query",)},
    "only-value": {"softcap": 2.0, "learns": ("value",)},
    "only-sinks": {"sinks": True, "learns": ("sinks",)},
    "everything": {
        "is_causal": True, "kv_heads": 2, "value_size": 24, "dropout_p": 0.2, "softcap": 3.0, "sinks": True,
        "padding": True, "window": (30, None), "alibi": (HEADS,), "radius": 9, "deterministic": True,
    },
}  # fmt: skip


def make(
    dtype=torch.float64, device="cpu", *, heads=HEADS, kv_heads=None, length=LENGTH, keys=None, head_size=16,
    value_size=None, sinks=False, padding=False, alibi=None, radius=None, learns=None, scale=0.25, **scalars,
):  # fmt: skip
    """A Call and its output's gradient, the same in every process."""
    generator = torch.Generator().manual_seed(1)
    kv_heads, keys, value_size = kv_heads or heads, keys or length, value_size or head_size

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    tensors = {
        "query": draw(BATCH, length, heads, head_size).transpose(1, 2),
        "key": draw(BATCH, kv_heads, keys, head_size),
        "value": draw(BATCH, kv_heads, keys, value_size),
        "sinks": draw(heads) if sinks else None,
        "alibi_slopes": draw(*alibi).abs() / 8 if alibi else None,
        "relative_bias": draw(heads, 2 * radius + 1) if radius else None,
    }
    if padding:
        # Entry 0 leaves whole ranks without a key, and its first causal rows with nothing to see.
        visible = torch.stack([torch.arange(keys) > keys // 2, torch.arange(keys) % 5 != 3]).to(device)
        scalars["attn_mask"] = visible[:, None, None, :]
        for name in ("key", "value"):
            tensors[name].masked_fill_(~visible[:, None, :, None], torch.nan)
    for name, tensor in tensors.items():
        if tensor is not None and (learns is None or name in learns):
            tensor.requires_grad_()
    return Call(**tensors, scale=scale, **scalars), draw(BATCH, heads, length, value_size)


def keywords(call):
    """The call's options, as both public functions take them."""
    names = (
        "attn_mask dropout_p is_causal scale relative_bias alibi_slopes window softcap sinks deterministic"
    )
    return {name: getattr(call, name) for name in names.split()}


def single_call(call, d_out):
    torch.manual_seed(0)
    out = attnx.scaled_dot_product_attention(*call[:3], enable_gqa=True, backend="math", **keywords(call))
    return training_step(call, out, d_out)


def _in_float64(call, d_out):
    floats = {n: x for n, x in call._asdict().items() if torch.is_tensor(x) and x.is_floating_point()}
    wide = call._replace(
        **{n: x.detach().double().requires_grad_(x.requires_grad) for n, x in floats.items()}
    )
    return single_call(wide, d_out.double())


def assert_within_rounding(result, problem):
    """Holds `result(name)`, for the output and each gradient, to the formula in float64."""
    plain = single_call(*problem)
    for name, expected in _in_float64(*problem).items():
        noise = rounding_step(plain[name].dtype) * float(expected.abs().max())
        comparison = compare(name, result(name), expected, allowance(expected, plain[name], noise))
        assert not comparison.wrong, str(comparison)
