"""Seeded random calls, on every backend that takes them.

ATTNX_TEST_DRAWS sets the number of calls, and ATTNX_TEST_SEED gives other ones. A mix of dtype, head sizes
and features costs a compilation, so each is reused for many draws of everything else.
"""

import os
import random
from dataclasses import replace

import pytest
import torch

from attnx._core.call import FP8_DTYPES
from attnx._tools.conformance import CASES, Case, build, check_problem
from attnx._tools.conformance.case import QKV, Blocks
from attnx._tools.conformance.functions import every_third_hidden
from tests.conformance.random_functions import draw_mask_mod, draw_score_mod
from tests.conformance.support import BACKENDS, DEVICE
from tests.conformance.untraced import assert_reference_follows_functions

pytestmark = pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")

ON_GPU = DEVICE.type == "cuda"
DRAWS_PER_MIX = 50 if ON_GPU else 2
DRAWS = int(os.environ.get("ATTNX_TEST_DRAWS", 4 * DRAWS_PER_MIX if ON_GPU else 12))
MIXES = -(-DRAWS // DRAWS_PER_MIX)
SEED = int(os.environ.get("ATTNX_TEST_SEED", 0))
LONGEST = 700 if ON_GPU else 40
TILE = 64 if ON_GPU else 16

PER_HEAD = sorted({name for case in CASES for name in case.per_head})
TERM_SHAPES = ("LS", "1HLS", "B1LS", "BHLS", "BH1S", "B1L1")
ALIGNED_LAYOUTS = ("contiguous", "swapped", "sliced")
AWKWARD_LAYOUTS = ("odd", "misaligned", "columns")


def draw_mix(rng):
    """The fields that decide which kernels are compiled."""
    call = rng.choice(["dense", "dense", "dense", "packed", "cached"])
    density = rng.choice([0.1, 0.3, 0.6])  # sparse mixes reach the backends that have few features

    def maybe(value, possible=True, otherwise=None):
        return value if possible and rng.random() < density else otherwise

    mask_kind = rng.choice(["random", "blocks", "float", "left", "right", "holes"])
    is_padding = mask_kind in ("left", "right", "holes")
    case = Case(
        "",
        call,
        dtype=rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        head_size=rng.choice([8, 20, 32, 64, 64, 64, 80, 128, 128, 256]),
        value_size=maybe(rng.choice([16, 40, 128])),
        layout=rng.choice(ALIGNED_LAYOUTS * 3 + AWKWARD_LAYOUTS),
        page_size=rng.choice([None, 1, 7, 16, 256]) if call == "cached" else None,
        q_offset=maybe((0,), call == "dense", 0),
        softcap=maybe(1.0),
        dropout_p=maybe(0.1, call != "cached", 0.0),
        alibi=maybe(rng.choice(["H", "BH"])),
        sinks=maybe(True, otherwise=False),
        per_head=tuple(name for name in PER_HEAD if maybe(True)),
        relative_reach=maybe(1),
        mask=maybe("B11S" if is_padding else rng.choice(TERM_SHAPES), call == "dense"),
        mask_kind=mask_kind,
        bias=maybe(rng.choice((*TERM_SHAPES, "B11S")), call == "dense"),
        term_dtype=maybe(torch.float32),
        return_lse=maybe(True, otherwise=False),
        stretches=False,
    )
    if call == "dense" and rng.random() < 0.5:  # keys that fit one tile, all in one class of lengths
        case = replace(case, kv_len=rng.choice([16, 32, 64, 128] if ON_GPU else [16, 32]))
    return with_gradients(rng, case)


def with_gradients(rng, mix):
    return replace(mix, gradients=(*QKV, *(name for name in mix.term_names if rng.random() < 0.7)))


def draw_length(rng, shortest=1):
    near_an_edge = TILE * rng.randint(1, LONGEST // TILE) + rng.randint(-1, 1)
    return rng.choice([rng.randint(shortest, 4), near_an_edge, *(rng.randint(1, LONGEST) for _ in range(3))])


def draw_layouts(rng, mix):
    # Triton compiles anew for strides of another alignment.
    layouts = ALIGNED_LAYOUTS if mix.layout in ALIGNED_LAYOUTS else (mix.layout,)
    return {
        "layout": rng.choice(layouts),
        "kv_layout": rng.choice(
            (*layouts, "shared") if mix.call == "dense" and len(layouts) > 1 else layouts
        ),
        "d_out_layout": rng.choice(layouts),
    }


def draw_lengths(rng, mix, batch):
    def lengths():
        return (draw_length(rng), *(draw_length(rng, 0) for _ in range(batch - 1)))

    if mix.call == "cached":
        q_len = rng.choice([1, 1, 4, draw_length(rng)])
        return {"q_len": q_len, "kv_lengths": lengths(), "spare": rng.choice([0, 9])}
    if mix.call == "packed":
        return {
            "q_lengths": lengths(),
            "kv_lengths": rng.choice([(), lengths()]),
            "spare": rng.choice([0, 9]),
        }
    offsets = tuple(rng.randint(-LONGEST // 2, LONGEST) for _ in range(batch))
    q_len, kv_len = draw_length(rng), rng.choice([None, draw_length(rng)])
    if mix.kv_len is not None:
        kv_len = rng.randint(mix.kv_len // 2 + 1, mix.kv_len) if mix.kv_len > 16 else rng.randint(1, 16)
        q_len = rng.choice([kv_len, kv_len, q_len])
    if (mix.bias or mix.mask) and rng.random() < 0.5:  # rows of whole vectors have kernels of their own
        kv_len = -(-(kv_len or q_len) // 8) * 8
    return {
        "q_len": q_len,
        "kv_len": kv_len,
        "q_offset": offsets if mix.q_offset else rng.choice([0, "bottom_right", "bottom_right", offsets[0]]),
        "nan_padding": mix.has_key_padding and rng.random() < 0.5,
    }


def draw_call(rng, mix):
    """The mix with new lengths, heads, strides, positions and scalars."""
    batch, kv_heads = rng.randint(1, 4 if ON_GPU else 2), rng.randint(1, 3 if ON_GPU else 1)
    sides = tuple(rng.choice([None, 0, rng.randint(0, LONGEST // 2)]) for _ in range(2))
    return replace(
        mix,
        **draw_layouts(rng, mix),
        **draw_lengths(rng, mix, batch),
        batch=batch,
        kv_heads=kv_heads,
        heads=kv_heads * rng.choice([1, 1, 2, 3, 4] if ON_GPU else [1, 2]),
        is_causal=rng.random() < 0.5,
        window=rng.choice([None, sides]),
        scale=rng.choice([None, None, rng.uniform(-0.3, 0.3)]),
        softcap=mix.softcap and rng.choice([1.5, 30.0]),
        dropout_p=mix.dropout_p and rng.choice([0.1, 0.5]),
        relative_reach=mix.relative_reach and draw_length(rng, 0),
        deterministic=rng.random() < 0.2,
        seed=rng.getrandbits(31),
        out_of_reach=rng.choice([None, "nan", "inf"]),
        wild_pages=rng.random() < 0.5,
    )


def calls_of(index):
    rng = random.Random(f"{SEED}-{index}")
    mix = draw_mix(rng)
    return [draw_call(rng, mix) for _ in range(DRAWS_PER_MIX)]


def with_functions(rng, mix):
    has_score, has_mask = rng.choice([(True, True), (True, True), (True, False), (False, True)])
    sides = (rng.choice([TILE, 2 * TILE, rng.randint(3, 3 * TILE)]), rng.choice([2 * TILE, TILE - 3]))
    blocks = Blocks(
        every_third_hidden, rng.choice(["lists", "partial_lists"]), rng.choice(["11", "BH"]), sides
    )
    mix = replace(
        mix,
        score_mod=draw_score_mod(rng) if has_score else None,
        mask_mod=draw_mask_mod(rng) if has_mask else None,
        blocks=blocks if mix.call == "dense" and rng.random() < 0.4 else None,
        return_max=mix.call == "dense" and rng.random() < 0.3,
        # A float mask holds -inf, of which a score function may make NaN.
        mask_kind="random" if mix.mask_kind == "float" else mix.mask_kind,
        mask="B1LS" if mix.mask and mix.mask_kind == "float" else mix.mask,
    )
    return with_gradients(rng, mix)


def calls_with_functions(index, count):
    rng = random.Random(f"{SEED}-functions-{index}")
    mix = with_functions(rng, draw_mix(rng))
    return [draw_call(rng, mix) for _ in range(count)]


def serving_calls(index, count, has_functions=False):
    """Cached calls with packed queries, fp8, values within the keys, or large heads."""
    rng = random.Random(f"{SEED}-serving-{index}")
    while (mix := draw_mix(rng)).call != "cached" or mix.dtype == torch.float32:
        pass
    large = [(576, 512), (512, 512), (320, 200)] if ON_GPU else [(264, 72)]
    head_size, value_size = rng.choice(large if index % 2 else [(128, 128), (64, 64), (72, 40)])
    mix = replace(
        mix,
        head_size=head_size,
        value_size=value_size,
        page_size=rng.choice([None, 7, 16, 48, 256]),
        cache_dtype=rng.choice(FP8_DTYPES) if index % 3 == 2 else None,
        cache_scales=rng.choice([None, "K", "number"]),
        values_in_keys=rng.random() < 0.5,
    )
    mix = with_functions(rng, mix) if has_functions else mix
    calls = [draw_call(rng, mix) for _ in range(count)]
    if index % 4 == 1:
        return calls
    # Only a call with many jobs reaches the Hopper kernel.
    return [
        replace(
            call,
            q_lengths=tuple(draw_length(rng, int(i == 0)) for i in range(call.batch)),
            heads=call.heads * (rng.choice([1, 7]) if ON_GPU else 1),
        )
        for call in calls
    ]


def training_calls(index, count):
    """Dense and packed calls that combine functions, large heads and further derivatives."""
    rng = random.Random(f"{SEED}-training-{index}")
    while (mix := draw_mix(rng)).call == "cached":
        pass
    mix = with_functions(rng, mix) if rng.random() < 0.6 else mix
    if rng.random() < 0.4:
        sizes = rng.choice([(512, 512), (448, 448), (320, 200), (192, 128)] if ON_GPU else [(264, 72)])
        mix = replace(mix, head_size=sizes[0], value_size=sizes[1])
    mix = replace(mix, derivative=rng.choice([None, "vmap", "tangent", "second"]))
    calls = [draw_call(rng, mix) for _ in range(count)]
    if mix.derivative in ("tangent", "second"):  # torch itself gives an expanded tensor no tangent
        return [replace(x, kv_layout=None) if x.kv_layout == "shared" else x for x in calls]
    return calls


@pytest.mark.parametrize("index", range(MIXES if ON_GPU else MIXES // 2))
def test_random_training(index):
    assert_right_on_every_backend(training_calls(index, 10 if ON_GPU else 1))


@pytest.mark.parametrize("index", range(MIXES if ON_GPU else MIXES // 3))
def test_random_serving_with_functions(index):
    assert_right_on_every_backend(serving_calls(index, 10 if ON_GPU else 1, has_functions=True))


@pytest.mark.parametrize("index", range(2 * MIXES if ON_GPU else MIXES // 2))
def test_random_serving(index):
    assert_right_on_every_backend(serving_calls(index, 10 if ON_GPU else 1))


@pytest.mark.parametrize("index", range(MIXES))
def test_random_calls(index):
    assert_right_on_every_backend(calls_of(index))


@pytest.mark.parametrize("index", range(MIXES))
def test_random_functions(index):
    assert_right_on_every_backend(calls_with_functions(index, 10 if ON_GPU else 1))


@pytest.mark.parametrize("index", range(MIXES if ON_GPU else 10 * MIXES))
def test_the_reference_follows_random_functions(index):
    (case,) = calls_with_functions(index, 1)
    try:
        assert_reference_follows_functions(build(case, torch.device("cpu")))
    except Exception as error:
        raise AssertionError(f"on {case}") from error


def assert_right_on_every_backend(cases):
    failures = []
    for case in cases:
        problem = build(case, DEVICE)
        for backend in [None, *(name for name in BACKENDS if not problem.refusals(name))]:
            try:
                check_problem(problem, backend)
            except AssertionError as mismatch:
                failures.append(f"{backend or 'unforced'} on {case}\n{mismatch}")
            except Exception as error:
                raise RuntimeError(f"{backend or 'unforced'} raised on {case}") from error
    assert not failures, f"{len(failures)} wrong results, among them:\n\n" + "\n\n".join(failures[:5])
