"""Hooks, modes, threads, tensor subclasses, streams and CUDA graphs."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import attnx
from attnx import scaled_dot_product_attention as sdpa
from tests.calls import (
    CALLS,
    HEADS,
    TRITON_ROUTES,
    Recorder,
    dense,
    inputs,
    packed,
    paged,
    registered,
    results,
    routes,
)

HALF_TOLERANCE = {"atol": 0.03, "rtol": 0.03}


@pytest.mark.parametrize("call", [dense, packed])
def test_the_backward_reads_only_what_the_hooks_give_back(call):
    arguments = inputs(call, trains=True)
    expected = results(call, *arguments)[1:]

    def then_overwritten(*arguments):
        copies = [x.clone() for x in arguments]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            out = call(*copies)
        result = out.clone()
        for x in (*copies, out):
            x.data.zero_()
        return result

    assert_close(results(then_overwritten, *arguments)[1:], expected)


@pytest.mark.parametrize("call", CALLS)
def test_autocast_takes_mixed_dtypes_and_leaves_the_backward_alone(call):
    """huggingface/diffusers#14104"""
    q, k, v, *indices = inputs(call, trains=True)
    expected = results(lambda *x: call(*(each.bfloat16() for each in x), *indices), q, k, v)
    with torch.autocast("cpu"):
        found = results(lambda q, k, v: call(q, k, v.bfloat16(), *indices), q, k, v)
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("call", CALLS)
def test_inference_mode_leaves_nothing_behind_that_training_cannot_use(call):
    arguments = inputs(call, 6, 9, trains=True)
    with torch.inference_mode():
        out = call(*(x.clone() for x in arguments))
    assert out.is_inference()
    assert_close(out, call(*arguments))
    assert_close(results(call, *arguments), results(call, *arguments, backend="math"))


def test_threads_keep_their_own_blocks_and_results():
    def work(job):
        backend, call, arguments = job
        with attnx.use_backend(backend):
            return results(call, *arguments)

    jobs = [
        (backend, call, inputs(call, rows, trains=True))
        for rows in range(2, 6)
        for call in CALLS
        for backend in ("math", "chunked")
    ]
    with routes() as seen, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, jobs))
    assert sorted(seen) == sorted(job[0] for job in jobs)
    assert_close(found, list(map(work, jobs)))


@pytest.mark.parametrize("call", [packed, paged])
def test_a_repeated_call_skips_the_checks_and_reaches_the_backend_unchanged(call, monkeypatch):
    arguments = inputs(call)
    options = {"alibi_slopes": torch.rand(1, HEADS), "softcap": 30, "window": (2**40, 0), "return_lse": True}
    with registered(Recorder()) as backend:
        expected = call(*arguments, **options)
        monkeypatch.delattr("attnx._runtime.checks.check_operands")
        assert_close(call(*arguments, **options), expected)
    assert repr(backend.calls[0]) == repr(backend.calls[1])


@pytest.mark.parametrize(("call", "message"), [(packed, "cu_seqlens_q is"), (paged, "cache_seqlens holds")])
def test_a_repeated_call_still_has_its_values_checked(call, message):
    arguments = inputs(call)
    call(*arguments)
    arguments[3][-1] += 2**32
    with pytest.raises(attnx.InvalidInputError, match=message):
        call(*arguments)


def test_a_cached_call_never_has_a_gradient():
    arguments, sinks = inputs(paged), torch.nn.Parameter(torch.zeros(HEADS))
    assert not any(paged(*arguments, sinks=sinks).requires_grad for _ in range(2))


@pytest.mark.parametrize("call", CALLS)
def test_a_wrapper_subclass_sees_one_operator(call):
    from torch.testing._internal.two_tensor import TwoTensor

    (q, *others), twin = inputs(call), inputs(call)[0]
    out = call(TwoTensor(q, twin), *others)
    assert_close((out.a, out.b), (call(q, *others), call(twin, *others)))


def test_a_gradient_may_be_a_wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    q, k, v = inputs(dense, trains=True)
    out, d_outs = dense(q, k, v), [torch.randn(q.shape) for _ in range(2)]
    expected = [torch.autograd.grad(out, q, d_out, retain_graph=True)[0] for d_out in d_outs]
    (found,) = torch.autograd.grad(out, q, TwoTensor(*d_outs))
    assert_close([found.a, found.b], expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_records_the_formula():
    def attend(x):
        return sdpa(x, x, x, is_causal=True)

    x, other = torch.randn(2, 1, 2, 4, 8)
    expected = attend(other)
    assert_close(torch.jit.trace(attend, x)(other), expected)


def check_sharded_calls(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def attend(q, k, v, bias, sinks):
        return dense(q, k, v, attn_mask=padding, bias=bias, sinks=sinks, return_lse=True)

    def spread(tensors, placement):
        return [distribute_tensor(x.detach(), mesh, [placement]).requires_grad_() for x in tensors]

    padding = torch.rand(2, 1, 1, 7) > 0.2
    whole = *inputs(dense, trains=True), *(torch.randn(s, requires_grad=True) for s in ((5, 7), (HEADS,)))
    traced = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for function, placement in (
        (attend, Shard(0)),
        (attend, Shard(1)),
        (attend, Replicate()),
        (traced, Shard(1)),
    ):
        parts = *spread(whole[:3], placement), *spread(whole[3:], Replicate())
        assert function(*parts)[0].placements == (placement,)
        found = results(lambda *x, function=function: [y.full_tensor() for y in function(*x)], *parts)
        assert_close([*found[:2], *(x.full_tensor() for x in found[2:])], results(attend, *whole))

    refusals = {
        "sharded by batch or heads": lambda: dense(*spread(whole[:3], Shard(2))),
        "cannot share dimension 1 evenly": lambda: sdpa(*spread([whole[0][:, :3]] * 3, Shard(1))),
        "its own dropout mask": lambda: dense(*spread(whole[:3], Replicate()), dropout_p=0.5),
        "sinks must be a DTensor": lambda: dense(*spread(whole[:3], Shard(1)), sinks=whole[4]),
        "key is a DTensor": lambda: dense(whole[0], *spread(whole[1:3], Shard(1))),
        "query is a DTensor": lambda: paged(*spread(whole[:3], Shard(1)), *inputs(paged)[3:]),
    }
    for message, refused in refusals.items():
        with pytest.raises(attnx.UnsupportedError, match=message):
            refused()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_dtensors_run_on_their_shards_or_are_refused(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_sharded_calls, (str(tmp_path / "store"),), nprocs=2)


def test_the_import_registers_the_operators_without_the_compiler():
    script = (
        "import sys, torch, attnx; x = torch.ones(1, 1, 2, 8); torch.ops.attnx.attention\n"
        "with attnx.use_backend('chunked'): attnx.scaled_dot_product_attention(x, x, x)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def gpu_inputs(call, device="cuda", trains=True):
    return inputs(
        call, 96, 128, size=64, trains=trains and call is not paged, device=device, dtype=torch.bfloat16
    )


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(function):
    """A graph of the function, and the tensors that each replay fills."""
    with side_stream():
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()
    return graph, outputs


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, *TRITON_ROUTES])
@pytest.mark.parametrize("call", CALLS)
def test_a_replay_reads_the_current_tensors_and_lengths(call, backend, monkeypatch):
    monkeypatch.setenv("ATTNX_CHECK", "1")
    arguments = gpu_inputs(call)
    graph, found = captured(lambda: results(call, *arguments, backend=backend))
    for _ in range(2):
        arguments[0].detach().normal_()
        if call is not dense:
            arguments[3][1] -= 9
        graph.replay()
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
        assert_close(found, results(call, *copies, backend="math"), **HALF_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "backend"), [(dense, None), (packed, None), (dense, "sdpa.flash")])
def test_each_replay_draws_a_new_dropout_mask(call, backend):
    """Dao-AILab/flash-attention#165"""
    q, k, d_out = torch.randn(3, 64, 64, device="cuda", dtype=torch.bfloat16)
    v = torch.eye(64, device="cuda", dtype=torch.bfloat16).requires_grad_()
    offsets = torch.tensor([0, 64], device="cuda")

    def step():
        options = {"dropout_p": 0.5, "backend": backend}
        if call is dense:
            out = sdpa(q, k, v, **options)
        else:
            out = attnx.varlen_attention(
                *(x[:, None] for x in (q, k, v)), offsets, offsets, 64, 64, **options
            )[:, 0]
        return out.detach(), *torch.autograd.grad(out, v, d_out)

    graph, (out, d_v) = captured(step)
    masks = []
    for _ in range(3):
        graph.replay()
        masks.append(out == 0)
        assert_close(d_v, out.T @ d_out, **HALF_TOLERANCE)
    assert len(torch.stack(masks).unique(dim=0)) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, *TRITON_ROUTES])
@pytest.mark.parametrize("call", CALLS)
def test_kernels_queue_on_the_current_stream(call, backend):
    query, *others = gpu_inputs(call)
    expected = [x.detach() for x in results(call, query, *others, backend=backend)]
    with side_stream():
        late = torch.zeros_like(query)
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        late.copy_(query.detach()).requires_grad_(query.requires_grad)
        found = results(call, late, *others, backend=backend)
    assert_close(found, expected, **HALF_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", [None, *TRITON_ROUTES])
@pytest.mark.parametrize("call", CALLS)
def test_a_device_that_is_not_the_current_one(call, backend):
    """triton-lang/triton#2441"""
    arguments = gpu_inputs(call, "cuda:1")
    with torch.cuda.device(0):
        found = results(call, *arguments, backend=backend)
        assert torch.cuda.current_device() == 0
    assert_close(found, results(call, *arguments, backend="math"), **HALF_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("call", [packed, paged])
def test_gpu_values_are_read_only_under_attnx_check(call, monkeypatch):
    arguments = gpu_inputs(call, trains=False)
    monkeypatch.delenv("ATTNX_CHECK", raising=False)
    call(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    arguments[3][-1] = 10**6
    monkeypatch.setenv("ATTNX_CHECK", "1")
    with pytest.raises(attnx.InvalidInputError, match="1000000"):
        call(*arguments)
