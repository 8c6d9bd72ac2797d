"""Every mask and score function of attn-gym, against the formula in float64 with the function under vmap."""

import functools
import inspect
import pkgutil

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import attnx
from attnx.compat.flex_attention import create_block_mask, flex_attention
from tests.conformance.support import DEVICE, OWN_KERNELS

masks = pytest.importorskip("attn_gym.masks")
mods = pytest.importorskip("attn_gym.mods")

ON_GPU = DEVICE.type == "cuda"
SIDE = 24 if ON_GPU else 6  # of a square canvas
LENGTH = SIDE * SIDE
SIXTH = LENGTH // 6
BLOCK = 128 if ON_GPU else 16
BATCH, HEADS, SIZE = (2, 2, 64) if ON_GPU else (1, 2, 16)
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 0.03 if ON_GPU else 2e-5  # as a share of a tensor's largest element
KERNELS = [name for name in OWN_KERNELS if name != "triton.short"]

pytestmark = pytest.mark.filterwarnings("ignore::attnx.SlowPathWarning")


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets():
    return integers([0, SIXTH + 1, SIXTH + 2, 5 * SIXTH - 1, LENGTH])


def top_tiles():
    return torch.rand(BATCH, HEADS, 6, 6, device=DEVICE).topk(2).indices


def tile_sizes():
    return integers([SIXTH, 1, SIXTH, SIXTH - 1, SIXTH // 2, SIXTH])


def tree_mask():
    parents = [(node - 1) // 2 for node in range(LENGTH)]
    ancestors = masks.build_tree_ancestor_matrix(parents, DEVICE)
    return masks.generate_jetspec_tree_causal_mask_mod(SIXTH, ancestors)


MASKS = {
    "causal_mask": lambda: masks.causal_mask,
    "batchify_mask_mod": lambda: masks.batchify_mask_mod(masks.causal_mask, 2 * SIXTH + 1),
    "generate_block_diffusion_mask": lambda: masks.generate_block_diffusion_mask(LENGTH // 2, SIDE // 2),
    "generate_dilated_sliding_window": lambda: masks.generate_dilated_sliding_window(SIXTH, 3),
    "generate_doc_mask_mod": lambda: masks.generate_doc_mask_mod(masks.causal_mask, offsets()),
    "generate_packed_causal_doc_mask_mod": lambda: masks.generate_packed_causal_doc_mask_mod(offsets()),
    "generate_vision_cross_attention_mask_mod": lambda: masks.generate_vision_cross_attention_mask_mod(
        integers([[1, 3 * SIXTH], [2 * SIXTH, 5 * SIXTH]]), LENGTH // 2
    ),
    "generate_global_sliding_window": lambda: masks.generate_global_sliding_window(
        SIDE, torch.arange(LENGTH, device=DEVICE) % (4 * SIXTH) == 2
    ),
    "generate_jetspec_tree_causal_mask_mod": tree_mask,
    "generate_jetspec_training_mask_mod": lambda: masks.generate_jetspec_training_mask_mod(SIXTH, 5),
    "generate_natten": lambda: masks.generate_natten(SIDE, SIDE, 3, 5),
    "generate_tiled_natten": lambda: masks.generate_tiled_natten(SIDE, SIDE, 3, 5, 2, 3),
    "generate_morton_natten": lambda: masks.generate_morton_natten(4 * SIDE // 3, 4 * SIDE // 3, 3, 5),
    "generate_prefix_lm_mask": lambda: masks.generate_prefix_lm_mask(2 * SIXTH),
    "generate_shared_prefix_mask_mod": lambda: masks.generate_shared_prefix_mask_mod(
        offsets(), integers([0, 0, 2, 0])
    ),
    "generate_sliding_window": lambda: masks.generate_sliding_window(SIXTH),
    "generate_sta_mask_mod_2d": lambda: masks.generate_sta_mask_mod_2d(
        (SIDE - 2, SIDE), (2, 6), (2, 2), SIDE
    ),
    "generate_sta_mask_mod_3d": lambda: masks.generate_sta_mask_mod_3d(
        (2, SIDE // 2 - 1, SIDE), (1, 1, 6), (1, 1, 2), SIDE
    ),
    "generate_spatial_head_mask_mod": lambda: masks.generate_spatial_head_mask_mod(2, 5, SIXTH, 1, True, 4),
    "generate_temporal_head_mask_mod": lambda: masks.generate_temporal_head_mask_mod(2, 5, SIXTH + 1, 2),
    "generate_vsa_mask_mod": lambda: masks.generate_vsa_mask_mod(top_tiles(), SIXTH, tile_sizes()),
    "generate_vsa_padding_mask_mod": lambda: masks.vsa.generate_vsa_padding_mask_mod(tile_sizes(), SIXTH),
}


def vsa(create, sizes, **options):
    tiles = top_tiles()
    block_mask = create(tiles, SIXTH, 6, variable_block_sizes=sizes, **options)
    return block_mask, masks.generate_vsa_mask_mod(tiles, SIXTH, sizes)


def fast_causal(has_full):
    create = masks.causal.create_causal_block_mask_fast
    return create(None, None, LENGTH, LENGTH, DEVICE, BLOCK, has_full), masks.causal_mask


# Each gives a block mask, and a function that shows the same pairs.
BLOCK_MASKS = {
    "create_causal_block_mask_fast": lambda: fast_causal(True),
    "create_causal_block_mask_fast-all-partial": lambda: fast_causal(False),
    "create_vsa_block_mask": lambda: vsa(masks.create_vsa_block_mask, None),
    "create_vsa_block_mask-padded": lambda: vsa(masks.create_vsa_block_mask, tile_sizes()),
    "create_vsa_flash_block_mask": lambda: vsa(
        masks.create_vsa_flash_block_mask, tile_sizes(), kv_block_size=SIXTH // 2
    ),
}


def pair_labels(count, *more):
    """The same for both closures of a test."""
    labels = torch.randint(count, (BATCH, LENGTH, LENGTH, *more), generator=torch.Generator().manual_seed(0))
    return labels.int().to(DEVICE)


# Each is a generator, and the shapes of the learned tensors that it takes.
SCORES = {
    "generate_activation_score_mod": (mods.generate_activation_score_mod, []),
    "generate_alibi_bias": (lambda: mods.generate_alibi_bias(HEADS), []),
    "generate_graphormer_spatial_bias": (
        lambda bias: mods.generate_graphormer_spatial_bias(bias, pair_labels(5)),
        [(HEADS, 5)],
    ),
    "generate_graphormer_edge_bias": (
        lambda bias: mods.generate_graphormer_edge_bias(bias, pair_labels(4, 2), pair_labels(3)),
        [(HEADS, 2, 4)],
    ),
    "generate_mla_rope_score_mod": (
        lambda query, key: mods.generate_mla_rope_score_mod(query, key, HEADS, 0.5),
        [(BATCH, HEADS, LENGTH, 2), (BATCH, 1, LENGTH, 2)],
    ),
    "generate_sandwich_bias": (lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16, DEVICE), []),
    "generate_tanh_softcap": (lambda: mods.generate_tanh_softcap(2), []),
    "generate_tanh_softcap-approximate": (lambda: mods.generate_tanh_softcap(2, approx=True), []),
}


def formula(query, key, value, score_mod=None, mask_mod=None):
    scores = query @ key.mT / SIZE**0.5
    if score_mod is not None:
        for axis in reversed(range(4)):
            score_mod = torch.vmap(score_mod, (0, *(0 if x == axis else None for x in range(4))))
        scores = score_mod(scores, *(torch.arange(size, device=DEVICE) for size in scores.shape))
    if mask_mod is None:
        return scores.softmax(3) @ value
    visible = create_mask(mask_mod, *scores.shape, device=DEVICE)
    assert 0 < visible.sum() < visible.numel()
    return (scores.masked_fill(~visible, -1e300).softmax(3) * visible) @ value


def assert_same_step(attend, reference, learned=(), heads=HEADS):
    """Both take query, key, value and then tensors of the `learned` shapes."""
    shapes = [*[(BATCH, heads, LENGTH, SIZE)] * 3, *learned]
    leaves = [torch.randn(shape, dtype=DTYPE, device=DEVICE, requires_grad=True) for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    out, expected = attend(*leaves), reference(*exact)
    d_out = torch.randn_like(out)
    found = out, *torch.autograd.grad(out, leaves, d_out)
    wanted = expected, *torch.autograd.grad(expected, exact, d_out.double())
    names = "out", "d_query", "d_key", "d_value", *(f"d_learned{shape}" for shape in learned)
    for name, x, y in zip(names, found, wanted, strict=True):
        error, peak = (x - y).abs().max().item(), y.abs().max().item()
        assert error <= TOLERANCE * peak, name


@pytest.fixture(params=["compat", *KERNELS])
def attend(request):
    if request.param == "compat":
        return flex_attention
    return functools.partial(attnx.scaled_dot_product_attention, backend=request.param)


@pytest.mark.parametrize("name", MASKS)
def test_mask(name, attend, device):
    mask_mod, heads = MASKS[name](), HEADS if ON_GPU or "vsa" in name else 1  # no other reads the head
    options = {"mask_mod": mask_mod}
    if attend is flex_attention:
        options = {"block_mask": create_block_mask(mask_mod, BATCH, heads, LENGTH, LENGTH, device, BLOCK)}
    assert_same_step(
        functools.partial(attend, **options), functools.partial(formula, mask_mod=mask_mod), heads=heads
    )


@pytest.mark.parametrize("name", BLOCK_MASKS)
def test_block_mask(name, attend):
    block_mask, mask_mod = BLOCK_MASKS[name]()
    assert_same_step(
        functools.partial(attend, block_mask=block_mask), functools.partial(formula, mask_mod=mask_mod)
    )


@pytest.mark.parametrize("name", SCORES)
def test_score(name, attend):
    generate, learned = SCORES[name]

    def with_function(run):
        return lambda query, key, value, *tensors: run(query, key, value, score_mod=generate(*tensors))

    assert_same_step(with_function(attend), with_function(formula), learned)


def test_none_is_left_out():
    modules = [
        pkgutil.resolve_name(module.name)
        for package in (masks, mods)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    offered = {
        name
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__
        and (name.startswith("generate_") or name.endswith(("_mask", "_mask_mod", "_mask_fast")))
    }
    assert offered - {*MASKS, *BLOCK_MASKS, *SCORES} == {"generate_random_lengths"}
