"""Compositions of torch's transforms, which are taken off before a backend runs, against those of math."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd import functional as legacy
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

import attnx
from benchmarks import derivatives as benchmark
from tests.calls import routes
from tests.conformance.support import OWN_KERNELS

sdpa = attnx.scaled_dot_product_attention


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_as_on_math(transformed, backend="chunked"):
    """`transformed` takes a backend. The result is the routes that it took on this one."""
    torch.manual_seed(1)
    expected = transformed("math")
    torch.manual_seed(1)
    with routes() as seen:
        torch.testing.assert_close(transformed(backend), expected, atol=1e-9, rtol=1e-9)
    return seen


def backward(f, x, create_graph=True):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sin().sum(), x, create_graph=create_graph)[0]


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def tangent(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def gradient(f):
    return func.grad(lambda x: f(x).sin().sum())


def mapped(f):
    return lambda x: func.vmap(f)(torch.stack([x, x.cos(), -x])).cumsum(0).sin().sum(0)


def recomputed(f):
    return lambda x: checkpoint(f, x, use_reentrant=False)


def in_inference_mode(f, x):
    with torch.inference_mode():
        return f(x.clone())


def attend_to_itself(x, backend):
    out, lse = sdpa(
        x,
        x.flip(2),
        x,
        bias=x[0, :, :1, :1] * x[0, :1, :, 0],
        is_causal=True,
        return_lse=True,
        backend=backend,
    )
    return out + lse[..., None]


STEPS = {"tangent": tangent, "gradient": gradient, "vmap": mapped}


@pytest.mark.parametrize("outer", STEPS)
@pytest.mark.parametrize("middle", STEPS)
@pytest.mark.parametrize("inner", STEPS)
def test_any_three_transforms(outer, middle, inner):
    x = normal(2, 2, 5, 3)

    def transformed(backend):
        return STEPS[outer](
            STEPS[middle](STEPS[inner](functools.partial(attend_to_itself, backend=backend)))
        )(x)

    assert set(assert_as_on_math(transformed)) == {"chunked"}


USES = {
    "double backward": lambda f, x: backward(functools.partial(backward, f), x),
    "triple backward": lambda f, x: backward(lambda y: backward(functools.partial(backward, f), y), x),
    "dual": dual,
    "dual through a backward": lambda f, x: dual(lambda y: backward(f, y, create_graph=False), x),
    "dual through vmap": lambda f, x: dual(mapped(f), x),
    "backward through a dual": lambda f, x: backward(functools.partial(dual, f), x),
    "backward through vmap": lambda f, x: backward(mapped(f), x, create_graph=False),
    "double backward through a checkpoint": lambda f, x: backward(
        functools.partial(backward, recomputed(f)), x
    ),
    "dual in a checkpoint": lambda f, x: backward(
        recomputed(functools.partial(dual, f)), x, create_graph=False
    ),
    "vmap in inference mode": lambda f, x: in_inference_mode(mapped(f), x),
    "tangent without grad": lambda f, x: torch.no_grad()(tangent(f))(x),
    "backward through the tangent of an edited gradient": lambda f, x: backward(
        tangent(lambda y: func.vjp(f, y)[1](x.detach())[0].mul_(y)), x
    ),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(lambda y: f(y).sin().sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x),
    "hvp": lambda f, x: legacy.hvp(lambda y: f(y).sin().sum(), x, x.cos()),
    "jvp by a double backward": lambda f, x: legacy.jvp(f, x, x.cos()),
    "no samples": lambda f, x: func.vmap(f)(x[None][:0]),
}
ONLY_ON_MATH = {
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "batched gradients": lambda f, x: legacy.jacobian(f, x, vectorize=True),
    "batched tangents": lambda f, x: legacy.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "batched second derivatives": lambda f, x: legacy.hessian(lambda y: f(y).sin().sum(), x, vectorize=True),
}


@pytest.mark.parametrize("name", USES | ONLY_ON_MATH)
def test_each_way_to_differentiate(name):
    x, use = normal(1, 2, 4, 3), (USES | ONLY_ON_MATH)[name]
    seen = assert_as_on_math(
        lambda backend: use(functools.partial(attend_to_itself, backend=backend), x), None
    )
    assert ("math" in seen) == (name in ONLY_ON_MATH)


def test_finite_differences():
    leaves = [
        normal(*shape).requires_grad_() for shape in [(1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 3), (2, 3), (2,)]
    ]

    def attend(query, key, value, table, sinks):
        options = {"relative_bias": table, "sinks": sinks, "softcap": 2.0, "window": (1, 1)}
        return sdpa(query, key, value, enable_gqa=True, return_lse=True, backend="chunked", **options)

    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, check_fwd_over_rev=True, fast_mode=True)


def test_a_mask_that_was_made_in_inference_mode():
    x = normal(1, 2, 4, 3)
    with torch.inference_mode():
        mask = torch.rand(4, 4) < 0.7
    found = tangent(lambda y: sdpa(y, y, y, mask))(x)
    torch.testing.assert_close(found, tangent(lambda y: sdpa(y, y, y, mask.clone(), backend="math"))(x))


@pytest.mark.parametrize("step", STEPS)
def test_the_results_are_contiguous_and_may_be_edited(step):
    def edited(x, backend):
        out, lse = sdpa(*[x.transpose(1, 2)] * 3, return_lse=True, backend=backend)
        return out.mul_(2).view(-1).sum() * lse.mul_(2) + out.view(-1)[0]

    x = normal(2, 5, 2, 3)
    assert_as_on_math(
        lambda backend: backward(STEPS[step](functools.partial(edited, backend=backend)), x), None
    )


@pytest.mark.parametrize("learns_direction", [False, True])
@pytest.mark.parametrize("uses_func", [False, True])
def test_a_tangent_may_be_edited_whether_or_not_a_backward_follows(uses_func, learns_direction):
    x, direction = normal(1, 2, 5, 3), normal(1, 2, 5, 3).requires_grad_(learns_direction)

    def transformed(backend):
        def edited(y):
            return sdpa(y, y, y, backend=backend).mul_(y)

        if uses_func:
            found = func.jvp(edited, (x,), (direction,))[1]
        else:
            with forward_ad.dual_level():
                found = forward_ad.unpack_dual(edited(forward_ad.make_dual(x, direction))).tangent
        return torch.autograd.grad(found.square().sum(), direction) if learns_direction else found

    assert_as_on_math(transformed)


@pytest.mark.parametrize("step", STEPS)
def test_offsets_that_leave_no_key_in_reach(step):
    x, options = (
        normal(2, 2, 4, 3),
        {"window": (2, 0), "q_offset": torch.tensor([20, 30]), "return_lse": True},
    )
    assert_as_on_math(
        lambda backend: STEPS[step](
            tangent(lambda y: sdpa(y, y, y, sinks=y[0, :, 0, 0], **options, backend=backend)[1])
        )(x)
    )


@pytest.mark.parametrize("backend", ["math", "chunked"])
@pytest.mark.parametrize("outer", ["tangent", "gradient"])
@pytest.mark.parametrize("inner", ["tangent", "gradient"])
def test_a_learned_factor_on_minus_infinity(outer, inner, backend):
    x, shown = normal(1, 2, 4, 3), torch.ones(4, 4, dtype=torch.bool).tril(-1)

    def derivative(mask):
        def attend(factor):
            return sdpa(x, x, x, mask, score_mod=lambda s, *_: s * factor, backend=backend)

        return STEPS[outer](STEPS[inner](attend))(torch.tensor(1.5, dtype=torch.float64))

    torch.testing.assert_close(derivative(shown.double().log()), derivative(shown))


SAMPLES, B, H, L = 3, 2, 4, 5


def dense_options():
    return {
        "query": normal(B, H, L, 3),
        "key": normal(B, 2, L, 3),
        "value": normal(B, 2, L, 2),
        "attn_mask": torch.rand(B, 1, 1, L) < 0.8,
        "bias": normal(1, H, L, L),
        "relative_bias": normal(H, 3),
        "alibi_slopes": normal(H),
        "sinks": normal(H),
        "q_offset": torch.tensor([0, 2]),
        "table": normal(B, H, L),
        "scalar": normal(),
    }


def attend_densely(options, backend):
    options = dict(options)
    table, scalar = options.pop("table", None), options.pop("scalar", 1.0)
    if table is not None:
        options["score_mod"] = lambda s, b, h, i, j: s * scalar + table[b, h, j] * (b + 1) / (h + 1)
    return sdpa(**options, is_causal=True, enable_gqa=True, dropout_p=0.2, backend=backend)


def in_samples(x):
    return torch.stack([x, x.flip(-1) if x.dim() else -x, x.roll(1)])


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("without", [(), ("relative_bias", "sinks")], ids=["heads", "batch"])
@pytest.mark.parametrize("name", dense_options())
def test_per_sample_gradients_when_one_argument_is_mapped(name, without, randomness):
    options = {key: x for key, x in dense_options().items() if key == name or key not in without}
    learned = {key: x for key, x in options.items() if x.is_floating_point()}

    def of_sample(own, backend):
        def loss(weights):
            return attend_densely(options | weights, backend).sin().sum()

        if name in learned:
            return func.grad(loss)(learned | {name: own})
        return func.grad(lambda weights: loss(weights | {name: own}))(learned)

    samples = in_samples(options[name])
    seen = assert_as_on_math(lambda x: func.vmap(of_sample, (0, None), randomness=randomness)(samples, x))
    # An offset has no heads and a sink no batch, so the samples' backwards cannot share a call.
    assert len(seen) == (1 + SAMPLES if name == "q_offset" and not without else 2)


@pytest.mark.parametrize("name", ["bias", "alibi_slopes"])
@pytest.mark.parametrize("learns_sinks", [False, True])
@pytest.mark.parametrize("leading", [(1,), (B,), (B, 1), (1, H), (B, H)], ids=str)
def test_per_sample_gradients_of_what_broadcasts(name, leading, learns_sinks):
    shape = {"bias": (*(*leading, 1)[:2], L, L), "alibi_slopes": (leading[0], H)}[name]
    learned = {name: normal(*shape)} | ({"sinks": normal(H)} if learns_sinks else {})

    def loss(weights, x, backend):
        return sdpa(x, x[:, :1], x[:, :1], **weights, enable_gqa=True, backend=backend).sin().sum()

    samples = normal(B, H, L, SAMPLES, 3)
    assert_as_on_math(lambda backend: func.vmap(func.grad(loss), (None, 3, None))(learned, samples, backend))


@pytest.mark.parametrize("learns_sinks", [False, True])
@pytest.mark.parametrize("leading", [(1, 1), (B, 1), (1, H), (B, H)], ids=str)
def test_each_sample_gets_the_whole_block_mask(leading, learns_sinks):
    counts = torch.randint(1, 3, (*leading, 3), dtype=torch.int32)
    indices = torch.rand(*leading, 3, 3).argsort().int()
    blocks = BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=2, mask_mod=lambda b, h, i, j: (b + h + j) % 3 > 0, seq_lengths=(L, L)
    )
    samples, sinks = normal(SAMPLES, B, H, L, 3), normal(SAMPLES, H)

    def transformed(backend):
        def attend(x, sinks):
            return sdpa(x, x, x, sinks=sinks, block_mask=blocks, backend=backend)

        return func.vmap(attend, (0, 0 if learns_sinks else None))(
            samples, sinks if learns_sinks else sinks[0]
        )

    assert len(assert_as_on_math(transformed)) == 1


@pytest.mark.parametrize("maps_offsets", [False, True])
def test_samples_of_packed_sequences(maps_offsets):
    samples, offsets = normal(SAMPLES, 9, 2, 3), torch.tensor([[0, 2, 9], [0, 5, 8], [0, 0, 4]])

    def transformed(backend):
        def loss(x, slopes, offsets):
            options = {"alibi_slopes": slopes, "mask_mod": lambda b, h, i, j: (b + h + j) % 3 > 0}
            return (
                attnx.varlen_attention(x, x, x, offsets, offsets, 9, 9, **options, backend=backend)
                .sin()
                .sum()
            )

        of_sample = func.vmap(func.grad(loss, (0, 1)), (0, None, 0 if maps_offsets else None))
        return of_sample(
            samples, torch.ones(2, 2, dtype=torch.float64), offsets if maps_offsets else offsets[0]
        )

    assert len(assert_as_on_math(transformed)) == (2 * SAMPLES if maps_offsets else 2)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("names", [{0}, {1}, {3}, {0, 1, 2}, {1, 2, 3}], ids=str)
def test_samples_of_a_cached_call(names, is_paged):
    caches = normal(2, 6, 2, 2, 3) if is_paged else normal(2, B, 2, 6, 3)
    table = torch.randperm(6).view(B, 3) if is_paged else None
    arguments = normal(B, H, 2, 3), *caches, torch.tensor([6, 3])
    given = [in_samples(x) if place in names else x for place, x in enumerate(arguments)]
    dims = tuple(0 if place in names else None for place in range(4))
    assert_as_on_math(
        lambda x: func.vmap(functools.partial(attnx.kvcache_attention, block_table=table, backend=x), dims)(
            *given
        )
    )


LONG_KERNELS = [name for name in OWN_KERNELS if name != "triton.short"]


@pytest.mark.parametrize("backend", LONG_KERNELS)
@pytest.mark.parametrize("moving", ["query", "key", "value", "bias"])
def test_the_kernels_take_a_direction_of_one_input(moving, backend, device):
    shapes = {"query": (19, 64), "key": (24, 64), "value": (24, 64), "bias": (19, 24)}
    inputs = {name: torch.randn(1, 1, *shape, device=device).half() for name, shape in shapes.items()}

    def derivatives(inputs, backend):
        def results(others, x):
            out, lse, _ = sdpa(**others | {moving: x}, return_lse=True, return_max=True, backend=backend)
            return out + lse[..., None].to(out.dtype)

        def tangent_of(others):
            return tangent(functools.partial(results, others))(others[moving])

        return tangent_of(inputs), *gradient(tangent_of)(inputs).values()

    exact = derivatives({name: x.double() for name, x in inputs.items()}, "math")
    for found, expected in zip(derivatives(inputs, backend), exact, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def assert_right_along(name, direction, inputs, backend, **options):
    """Holds a tangent in float16, and its gradient, to those in float64."""
    # The query's gradient sums the keys' tangents, so rounding those to 16 bits already moves it as much.
    by = "value" if name == "key" else "query"

    def derivatives(inputs, backend):
        def tangent_of(other):
            def attend(x):
                return sdpa(**inputs | {by: other, name: x}, **options, backend=backend)

            return func.jvp(attend, (inputs[name],), (direction.to(inputs[name]),))[1]

        found, pull_back = func.vjp(tangent_of, inputs[by])
        return found, *pull_back(d_tangent.to(found))

    d_tangent = torch.randn_like(inputs["query"])
    exact = derivatives({name: x.double() for name, x in inputs.items()}, "math")
    for found, expected in zip(derivatives(inputs, backend), exact, strict=True):
        assert (found - expected).norm() < 0.002 * expected.norm()


def operands(device):
    return dict(zip(("query", "key", "value"), torch.randn(3, 1, 1, 24, 64).half().to(device), strict=True))


@pytest.mark.parametrize("backend", ["chunked", *LONG_KERNELS])
@pytest.mark.parametrize(
    "cause", ["bias", "bias beside a sink", "bias with no mean value", "key", "alibi_slopes"]
)
def test_an_offset_that_a_rows_score_tangents_share_costs_no_accuracy(cause, backend, device):
    name, inputs, options = cause.split()[0], operands(device), {}
    if name == "bias":
        inputs[name] = torch.randn(24, 24, device=device)
    if name == "alibi_slopes":
        inputs[name], options = torch.full([1], 1 / 64, device=device), {"q_offset": 4000}
    if "no mean" in cause:
        inputs |= {"query": inputs["query"] / 50, "bias": inputs["bias"] / 50}
        inputs["value"] -= inputs["value"].mean(2, keepdim=True)
    if "sink" in cause:
        inputs["sinks"] = torch.full([1], -3.0, device=device)
    assert_right_along(name, torch.randn_like(inputs[name]) + 100, inputs, backend, **options)


@pytest.mark.parametrize("backend", ["chunked", *LONG_KERNELS])
@pytest.mark.parametrize("name", ["bias", "attn_mask", "relative_bias"])
def test_a_terms_tangent_at_a_hidden_pair_affects_nothing(name, backend, device):
    term = torch.randn((1, 47) if name == "relative_bias" else (24, 24), device=device)
    is_hidden = torch.ones_like(term, dtype=torch.bool).triu(24 if name == "relative_bias" else 1)
    direction = torch.randn_like(term).masked_fill(is_hidden, torch.nan)
    assert_right_along(name, direction, operands(device) | {name: term}, backend, is_causal=True)


@pytest.mark.parametrize("backend", LONG_KERNELS)
def test_a_row_with_large_score_tangents_does_not_hide_the_offset_of_the_others(backend, device):
    inputs, bias = operands(device), torch.zeros(24, 24, device=device)
    direction = torch.randn_like(bias) + 100
    direction[0] = 100 * torch.randn(24)

    def tangent_in(dtype, backend):
        attend = functools.partial(sdpa, *(x.to(dtype) for x in inputs.values()), backend=backend)
        return func.jvp(lambda x: attend(bias=x), (bias,), (direction,))[1][0, 0, 1:]

    expected = tangent_in(torch.float64, "math")
    assert (tangent_in(torch.half, backend) - expected).norm() < 0.002 * expected.norm()


def test_the_benchmark_checks_what_it_times():
    rows = benchmark.main(["--toy"])
    assert [row["error"] < 0.01 for row in rows if row["length"] == 16] == [True] * 4
