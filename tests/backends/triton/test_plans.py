"""Launch plans: written from slots, valid under their conditions, and run on other tensors and lengths."""

import gc
import itertools
import operator
import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnx
from attnx._core.call import OPERAND_FIELDS, Call
from attnx._core.device import find_device
from attnx._core.dropout import with_dropout_seeds
from attnx._routing import registry
from attnx._runtime import shortcuts
from attnx._tools.conformance import CASES, build, check_problem
from tests.conformance.support import DEVICE, OWN_KERNELS, case_parameters, skip_if_refused

pytest.importorskip("triton")

from attnx.backends.triton.backend import HopperBackend, PortableBackend, ShortBackend
from attnx.backends.triton.host.ahead_of_time import sample_call
from attnx.backends.triton.kernels.arguments import Operand
from attnx.backends.triton.runtime import private
from attnx.backends.triton.runtime.compiler import kernel_key
from attnx.backends.triton.runtime.launch import Launcher, launcher_for
from attnx.backends.triton.runtime.plan import LaunchPlan
from attnx.backends.triton.runtime.runner import PlanCache

H100 = replace(find_device("sm_90"), processors=132)


class Listener(Launcher):
    """Stands in for an H100, and keeps what it is asked to launch."""

    def __init__(self, is_direct=True):
        super().__init__(H100)
        self.loaded, self.launched, self.is_direct = [], [], is_direct

    def allocator(self, like):
        return torch._C._dynamo.guards._empty_strided_cpu if self.is_direct else super().allocator(like)

    def start_compiling(self, launches):
        return False

    def load(self, launch):
        self.loaded.append(launch)
        return lambda *arguments: self.launched.append((launch.kernel, launch.constants, *arguments))


def test_a_slot_refuses_to_be_tested():
    (x,) = LaunchPlan(["x"], [torch.empty(3)], []).inputs
    for test in (bool, lambda size: size == 3, lambda size: size != 3, lambda size: size < 4):
        with pytest.raises(TypeError):
            test(x.shape[0])


def test_a_gpus_launch_gets_the_addresses_and_sizes_of_each_run():
    def write(plan, _device):
        x, factor = plan.inputs
        is_long = plan.decide(operator.gt, x.shape[0], 4)
        scratch = plan.allocate("scratch", (x.shape[0],), torch.float32, zeroed=True)
        programs = plan.compute("programs", operator.mul, x.shape[0], factor)
        plan.launch("kernel", programs, None, (Operand(x, 0, 0, x.strides[0]), scratch, None), (is_long,))
        plan.results = (scratch,)

    plans, listener = PlanCache(write), Listener()
    for rows, factor in ((2, 1), (4, 3), (9, 2), (3, 5), (5, 1)):
        x = torch.empty(rows, rows + 1)
        (scratch,) = plans.bind(listener, ("x", "factor"), (), [x], [factor])(x)
        operand = (x.data_ptr(), 0, 0, rows + 1)
        assert listener.launched[-1] == (
            "kernel",
            (rows > 4,),
            rows * factor,
            operand,
            scratch.data_ptr(),
            None,
        )
        assert scratch.tolist() == [0] * rows
    assert len(listener.loaded) == 2


def test_a_plan_prints_its_conditions_buffers_and_launches():
    call = sample_call(torch.bfloat16, 128, is_causal=True)
    lines = str(HopperBackend().passes.backward_plan(call, frozenset(OPERAND_FIELDS), H100)).splitlines()
    assert lines[0].startswith("given query: bfloat16, key: bfloat16")
    assert "require as_tuple(query.shape[3], value.shape[3]) == (128, 128)" in lines
    shape, strides = "query.shape[0], query.shape[1], query.shape[2]", "records.stride[0], records.stride[1]"
    assert f"records = allocate(({shape}, 4), ({strides}, 4, 1), float32)" in lines
    kernels = [line.split()[1] for line in lines if line.startswith("launch")]
    assert kernels == ["prepare_sum", "hopper_gradients", "join_halves"]
    assert lines[-1].startswith("return d_query, d_key, d_value, None")


def random_call(draw):
    batch, heads, rows, keys = (
        draw.choice((1, 3)),
        draw.choice((1, 4)),
        *draw.choices((1, 7, 16, 40, 200), k=2),
    )
    size = draw.choice((20, 64))
    query = torch.empty(batch, rows, heads, size, dtype=torch.float16).transpose(1, 2)
    key = torch.empty(batch, 1, keys, size + draw.choice((0, 1, 8)), dtype=torch.float16)[..., :size]
    options = draw.choice([
        {"is_causal": draw.random() < 0.5, "q_offset": draw.choice((0, keys - rows))},
        {"window": (draw.choice((3, None)), 0), "dropout_p": draw.choice((0.1, 0.5))},
        {"bias": query.new_empty(draw.choice((1, batch)), heads, rows, keys)},
        {"attn_mask": torch.rand(batch, 1, 1, keys) < 0.5, "relative_bias": torch.empty(heads, 9)},
    ])  # fmt: skip
    return with_dropout_seeds(Call(query, key, key, draw.choice((0.0, 0.3)), **options))


def numbers_of(x):
    """A launch's arguments, with each descriptor as its sizes."""
    if hasattr(x, "block_shape"):
        return tuple(x.shape), tuple(x.strides), x.block_shape
    if isinstance(x, tuple | list):
        return [numbers_of(item) for item in x]
    return x


@pytest.mark.parametrize("backend", [PortableBackend, HopperBackend])
def test_a_plan_that_is_reused_launches_what_a_fresh_one_would(backend):
    class Anonymous(Listener):
        def pointer_to(self, dtype):
            return lambda x: (dtype, x.shape.numel(), x.data_ptr() % 16)

    def step(passes, listener, call, trains):
        listener.launched.clear()
        forward = passes.forward(call, trains, listener)
        if trains:
            wanted = frozenset((*OPERAND_FIELDS, *filter(call.uses, ("bias", "relative_bias"))))
            passes.backward(call, forward, forward.out, None, wanted, listener)
        return numbers_of(listener.launched)

    draw, used, listener, launches = random.Random(0), backend().passes, Anonymous(), 0
    for _ in range(250):
        call, trains = random_call(draw), draw.random() < 0.5
        assert step(used, listener, call, trains) == step(backend().passes, Anonymous(False), call, trains)
        launches += len(listener.launched)
    assert len(listener.loaded) < 0.7 * launches, "few plans were reused"


def test_remembered_numbers_serve_only_inputs_of_the_same_layout_and_numbers():
    def write(plan, _device):
        x, factor = plan.inputs
        programs = plan.compute("programs", counted_product, x.shape[0], factor)
        plan.launch("kernel", programs, None, (x, x.strides[0], x.misalignment), ())

    def counted_product(rows, factor):
        products.append(rows * factor)
        return products[-1]

    plans, listener, products, store = PlanCache(write), Listener(), [], torch.empty(64)
    inputs = [(store[:4], 2), (store[:5], 2), (store[:4], 3), (store[:8:2], 2), (store[1:5], 2)]
    moved = [(x.as_strided(x.shape, x.stride(), x.storage_offset() + 16), factor) for x, factor in inputs]
    for x, factor in inputs + moved:
        plans.bind_remembering(listener, ("x", "factor"), (), [x], (factor,))(x)
        assert listener.launched[-1][2:] == (len(x) * factor, x.data_ptr(), x.stride(0), x.data_ptr() % 16)
    assert len(products) == 1 + len(inputs)  # the first is for writing the plan


@pytest.mark.gpu
def test_a_pass_allocates_directly_only_where_nothing_could_tell():
    launcher, x = launcher_for(torch.empty(1, device="cuda").device), torch.empty(1, device="cuda")
    direct = torch._C._dynamo.guards._empty_strided_cuda
    assert launcher.allocator(x) is direct
    assert launcher.allocator(x.as_subclass(type("Subclass", (torch.Tensor,), {}))) is not direct
    with FlopCounterMode(display=False):
        assert launcher.allocator(x) is not direct
    with torch.inference_mode():
        made = direct((2, 3), (1, 2), torch.int32)
    assert (made.shape, made.stride(), made.dtype, made.device) == ((2, 3), (1, 2), torch.int32, x.device)
    assert made.is_inference()


@pytest.mark.parametrize("backend", [PortableBackend, HopperBackend])
def test_a_growing_cache_needs_two_kernels(backend):
    passes, listener = backend().passes, Listener()
    query = torch.empty(2, 8, 1, 64, dtype=torch.float16)
    for keys in range(2, 3000, 37):
        key = query.new_empty(2, 2, keys, 64)
        passes.forward(Call(query, key, key, 0.1, window=(900, 0), q_offset=keys - 1), False, listener)
    assert list({kernel_key(x): x.kernel.__name__ for x in listener.loaded}.values()) == [
        "attend",
        "merge_partials",
    ]
    assert len(listener.loaded) == 4  # two plans without the merge, and one with it


def launched(backend, call, learned=()):
    """The names of the kernels of a step on an H100."""
    passes, listener = backend().passes, Listener()
    forward = passes.forward(call, True, listener)
    passes.backward(call, forward, forward.out, None, frozenset((*OPERAND_FIELDS, *learned)), listener)
    return [x[0].__name__ for x in listener.launched]


def test_a_short_step_takes_one_launch_each_way():
    x, mask = torch.empty(4, 2, 49, 32, dtype=torch.float16), torch.ones(4, 1, 49, 49, dtype=torch.bool)
    call = Call(x, x, x, 0.1, mask, x.new_empty(1, 2, 49, 49), is_causal=True, dropout_p=0.1)
    assert launched(ShortBackend, call, ["bias"]) == ["short_attend", "short_gradients"]


def test_only_a_long_call_has_launches_for_its_mask_and_its_seeds():
    def step(heads):
        x = torch.empty(1, 1, 500, 64, dtype=torch.float16).expand(4, heads, -1, -1)
        return launched(PortableBackend, Call(x, x, x, 0.1, torch.ones(1, 1, 500, 500).bool(), dropout_p=0.1))

    assert step(2) == ["attend", "query_gradients", "key_gradients"]
    assert step(40)[:5] == ["align_rows", "draw_all_seeds", "scan_blocks", "list_tiles", "attend"]


@pytest.mark.parametrize("size", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(("rows", "keys"), [(8, 16), (8, 4000), (40, 4000), (500, 500)])
def test_the_kernels_of_a_float32_step_round_a_score_alike(size, rows, keys):
    query, key = (torch.empty(1, 2, n, size, device="meta") for n in (rows, keys))
    call = Call(
        query, key, key, 0.1, bias=query.new_empty(1, 1, rows, keys), relative_bias=query.new_empty(2, 9)
    )
    passes, wanted = (ShortBackend if keys == 16 else PortableBackend)().passes, {"bias", "relative_bias"}
    launches = passes.forward_plan(call, True, H100).launches
    launches += passes.backward_plan(call, frozenset((*OPERAND_FIELDS, *wanted)), H100).launches
    multiplying = [x for x in launches if x.kernel.__name__.endswith(("attend", "gradient", "gradients"))]
    assert len(multiplying) >= 4
    assert {x.constants[0].chunk for x in multiplying} == {32 if size > 128 and keys > 16 else 0}
    assert all(x.tiles.strips == 1 for x in multiplying if x.kernel.__name__.endswith("gradient"))


def contiguous_and_paged_tiles(batch, rows):
    query = torch.empty(batch, 32, rows, 128, dtype=torch.float16, device="meta")
    lengths, table = (query.new_empty(shape, dtype=torch.int32) for shape in ((batch,), (batch, 512)))
    cache, pages = query.new_empty(batch, 32, 8192, 128), query.new_empty(2048, 32, 16, 128)
    calls = (
        Call(query, cache, cache, 0.1, cache_seqlens=lengths),
        Call(query, pages, pages, 0.1, cache_seqlens=lengths, block_table=table),
    )
    return [PortableBackend().passes.forward_plan(call, False, H100).launches[0].tiles for call in calls]


def test_few_queries_get_the_same_tiles_from_a_paged_cache():
    contiguous, paged = contiguous_and_paged_tiles(batch=4, rows=32)
    assert paged == contiguous._replace(stages=5)  # the pages' numbers take two more
    assert paged.queries == 64


def test_a_large_batch_gets_fewer_warps_unless_it_is_paged():
    alone, _ = contiguous_and_paged_tiles(batch=1, rows=1)
    contiguous, paged = contiguous_and_paged_tiles(batch=64, rows=1)
    assert contiguous.warps < alone.warps
    assert paged == alone


def serving_kernels(tokens, sequences, size=128, page=16, **options):
    """The names of the kernels that triton.hopper runs for packed queries on a paged cache."""
    query = torch.empty(1, 32, tokens, size, dtype=torch.float16, device="meta")
    pages, integers = query.new_empty(999, 8, page, size), query.new_empty(0, dtype=torch.int32).new_empty
    options |= {"cache_seqlens": integers(sequences), "cu_seqlens_q": integers(sequences + 1)}
    call = Call(query, pages, pages, 0.1, q_offset=None, block_table=integers(sequences, 512), **options)
    return [x.kernel.__name__ for x in HopperBackend().passes.forward_plan(call, False, H100).launches]


def test_prefills_and_decoding_share_one_hopper_launch():
    assert serving_kernels(2100, 53, max_seqlen_q=2048) == ["hopper_attend"]
    assert serving_kernels(2100, 53, page=24, max_seqlen_q=2048) == ["attend"]
    assert serving_kernels(53, 53, max_seqlen_q=53) == ["attend", "merge_partials"]


def test_large_heads_share_out_their_keys_only_to_fill_the_gpu():
    assert serving_kernels(2, 2, 512, max_seqlen_q=1) == ["hopper_attend_wide", "merge_partials"]
    assert serving_kernels(2100, 53, 512, max_seqlen_q=2048) == ["hopper_attend_wide"]


def test_short_lengths_fall_into_a_few_classes():
    passes, wanted, kernels = ShortBackend().passes, frozenset(OPERAND_FIELDS), set()
    for rows, keys in itertools.product(
        (1, 5, 16, 17, 33, 64, 77, 128, 129, 200), (1, 9, 20, 31, 49, 64, 77, 128)
    ):
        query, key = (torch.empty(3, 2, n, 64, dtype=torch.float16, device="meta") for n in (rows, keys))
        call = Call(query, key, key, 0.1)
        plans = passes.forward_plan(call, True, H100), passes.backward_plan(call, wanted, H100)
        kernels |= {kernel_key(launch) for plan in plans for launch in plan.launches}
    assert len(kernels) == 8 + 11  # forward and backward, for four classes of keys


@pytest.mark.parametrize("backend", OWN_KERNELS)
@pytest.mark.parametrize("case", case_parameters(CASES[:: 2 if DEVICE.type == "cuda" else 11]))
def test_a_plan_is_right_for_other_values(case, backend, monkeypatch):
    problem, decoy = build(case, DEVICE), build(replace(case, seed=case.seed + 1), DEVICE)
    skip_if_refused(problem, backend)
    monkeypatch.setattr(shortcuts, "keep", lambda *_: None)  # a shortcut has plans of its own
    check_problem(decoy, backend)
    monkeypatch.delattr(PlanCache, "plan")
    check_problem(problem, backend)


def operands(length=20):
    return torch.randn(3, 1, 2, length, 64, device=DEVICE, dtype=torch.float16).unbind()


@pytest.mark.parametrize("backend", OWN_KERNELS)
def test_a_plan_that_was_written_for_self_attention_takes_three_tensors(backend):
    query, key, value = operands()
    expected = attnx.scaled_dot_product_attention(query, key, value, backend=backend)
    registry.backends()[backend].passes.forward_plans.binders.clear()
    attnx.scaled_dot_product_attention(value, value, value, backend=backend)
    assert torch.equal(attnx.scaled_dot_product_attention(query, key, value, backend=backend), expected)


@pytest.mark.parametrize("backend", [PortableBackend, HopperBackend])
def test_a_plan_holds_no_tensor_and_leaves_none_to_the_garbage_collector(backend):
    class Silent(Listener):
        def load(self, launch):
            return lambda *_: None

    passes, launcher = backend().passes, Silent()
    gc.disable()
    try:
        for _ in range(2):
            tensors = torch.empty(3, 1, 2, 20, 64, dtype=torch.float16).unbind()
            call = Call(*tensors, 0.1)
            forward = passes.forward(call, True, launcher)
            gradients = passes.backward(call, forward, forward.out, None, frozenset(OPERAND_FIELDS), launcher)
            results = *forward[:3], *gradients[:3]
            storages = [weakref.ref(x.untyped_storage()) for x in (*tensors, *results)]
            del tensors, call, forward, gradients, results
            assert [storage() for storage in storages] == [None] * 9
    finally:
        gc.enable()


def test_the_installed_triton_has_every_private_name():
    assert private.missing_name(*private.NEEDED) is None


def test_a_triton_without_a_private_name_costs_its_backend_alone(monkeypatch):
    for part, names in private.NEEDED.items():
        monkeypatch.setitem(private.NEEDED, part, (*names, "triton.compiler:Renamed"))
    registry.forget_choices()
    try:
        decision = attnx.explain(*operands(), softcap=1.0, assume={"flash": None})
    finally:
        registry.forget_choices()
    assert "needs triton.compiler:Renamed" in decision.rejected["triton.portable"][0].problem
    assert decision.backend == "chunked"
