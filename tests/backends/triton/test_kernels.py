"""What the conformance suite cannot see of the Triton kernels, such as their resources and compilations."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnx
from attnx._core.call import Call
from attnx._core.device import find_device
from attnx._tools.conformance import CASES

pytest.importorskip("triton")

from attnx.backends.triton.backend import PortableBackend
from attnx.backends.triton.host.ahead_of_time import sample_call
from attnx.backends.triton.host.passes import Passes
from attnx.backends.triton.host.split_sum import SplitSum
from attnx.backends.triton.host.tiles import table_for
from attnx.backends.triton.runtime import compiler, descriptors, launch
from benchmarks.resources import ARCHITECTURES, rows_of
from tests.backends.triton.compiling import compiling_environment, compiling_process, report_resources
from tests.conformance.support import OWN_KERNELS, check_with_fresh_plans


def run_compiler(*arguments):
    """In a process of its own, since Triton either interprets or compiles."""
    root, environment = Path(__file__).parents[3], compiling_environment()
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def process():
    with compiling_process() as started:
        yield started


def cases_by_architecture():
    """Of the cards that share a table, the one with the least shared memory takes all rows, under load.

    One row, with every kind of kernel and option, goes all the way to machine code. The others stop where
    their memory is known, which takes a fraction of the time.
    """
    for name in ARCHITECTURES:
        device = find_device(name)
        sharers = [other for other in ARCHITECTURES if table_for(find_device(other)) is table_for(device)]
        if name == min(sharers, key=lambda other: find_device(other).shared_memory):
            on_hopper = ["float16:64:packed", "float16:128:packed", "float16:64:gate", "float16:576:serving"]
            on_hopper *= name == "sm_90"
            serving = ["float16:128:serving"] * (name in ("sm_86", "sm_90", "gfx90a"))
            functions = ["float16:64:functions"] * (name in ("sm_90", "gfx1100"))
            yield pytest.param(name, ["float16:64:everything", *functions], [], id=name)
            cases = [f"{row}:biased" for row in rows_of(device) if row != "float16:64"] + on_hopper + serving
            # Derivatives have two tables, and these are the largest tiles of each for the card's memory.
            cases += {"sm_90": ["float16:128:derivatives"], "sm_75": ["float32:128:derivatives"]}.get(
                name, []
            )
            for dtype in ("float16", "float32"):  # apart, so that more cores can share the work
                if alike := [x for x in cases if x.startswith(dtype)]:
                    yield pytest.param(name, alike, ["--memory-only"], id=f"{name}-{dtype}")
        else:
            yield pytest.param(name, ["float16:64:plain"], [], id=name)


def compilations():
    """All take ten minutes of one core. By default each table has one card, and two tables all rows."""
    usual = ("sm_86", "sm_86-float16", "sm_86-float32", "sm_90", "gfx90a", "gfx90a-float16", "gfx90a-float32")
    for x in cases_by_architecture():
        yield x if x.id in usual else pytest.param(*x.values, id=x.id, marks=pytest.mark.thorough)
    for name in ("sm_75", "sm_100", "gfx1100"):
        yield pytest.param(name, ["float16:64:plain"], [], id=f"{name}-plain")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU, so it runs on machines without one")
@pytest.mark.parametrize(("architecture", "cases", "flags"), list(compilations()))
def test_the_kernels_compile_and_fit_in_shared_memory(architecture, cases, flags, process):
    status, report = process.submit(report_resources, architecture, *flags, "--only", *cases).result()
    print(report)  # with -rP, the registers and spills
    assert status == 0
    assert report.count("key_gradients") + report.count("sum_stored") >= sum(
        "serving" not in x for x in cases
    )
    assert all(kernel in report for kernel in ("short_attend", "short_gradients", "merge_partials"))
    for kernel in ("hopper_attend", "hopper_gradients", "hopper_term_gradient"):
        assert (kernel in report) == (architecture == "sm_90" and "float16" in cases[0])


@pytest.mark.parametrize("flags", [[], ["--memory-only"]])
def test_tiles_that_exceed_shared_memory_fail_the_check(flags):
    script = """
import sys
from attnx._core.device import find_device
from attnx.backends.triton.host.tiles import table_for
from benchmarks import resources

table = table_for(find_device("sm_86"))
row = table["half", 256]
table["half", 256] = row._replace(forward=row.forward._replace(queries=128, keys=128, warps=8, stages=1))
launches_of = resources.launches_of
resources.launches_of = lambda *case: launches_of(*case)[:1]
raise SystemExit(resources.main(["sm_86", "--only", "float16:256:plain", *sys.argv[1:]]))
"""
    done = run_compiler("-c", script, *flags)
    assert (done.returncode, "TOO MUCH" in done.stdout) == (1, True), done.stderr


def test_no_kernel_for_hopper_keeps_the_sums_that_ptxas_gets_wrong():
    script = """
import torch
from attnx._core.device import find_device
from attnx.backends.triton.backend import ShortBackend
from attnx.backends.triton.host.ahead_of_time import sample_call
from attnx.backends.triton.runtime import compiler, descriptors

call, h100 = sample_call(torch.float32, 64, 64, 64), find_device("sm_90")
call = call._replace(value=call.value[..., :32])
(launch,) = ShortBackend().passes.forward_plan(call, False, h100).launches
verdicts, is_at_risk = [], descriptors.is_at_risk
descriptors.is_at_risk = lambda ptx: verdicts.append(is_at_risk(ptx)) or verdicts[-1]
print(is_at_risk(compiler.compile_kernel(launch, h100).asm["ptx"]), *verdicts)
"""
    done = run_compiler("-c", script)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_no_product_of_a_function_is_left_for_the_compiler_to_fuse():
    script = """
import re, torch
from attnx._core.device import find_device
from attnx._mods.tracing import trace
from attnx.backends.triton.backend import ShortBackend
from attnx.backends.triton.host.ahead_of_time import sample_call
from attnx.backends.triton.runtime.compiler import compile_kernel

h100 = find_device("sm_90")
for step in (1, 0.1):
    mods = trace(torch.device("meta"), None, lambda b, h, i, j: i * step >= j * step)
    call = sample_call(torch.float16, 16, 16, 16, mods=mods)
    (launch,) = ShortBackend().passes.forward_plan(call, False, h100).launches
    print(bool(re.search(r"\\b(mul|add|sub)\\.f32", compile_kernel(launch, h100).asm["ptx"])))
"""
    done = run_compiler("-c", script)  # an instruction that may not be fused is spelled mul.rn.f32
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_a_descriptor_is_put_together_from_the_same_bits():
    ptx = """or.b64 %rd2, %rd1, 4611686293305294848;
add.s64 %rd3, %rd1, -9223371899415822334;
add.s64 %rd4, %rd1, 8;"""
    assert descriptors.is_at_risk(ptx)
    assert not descriptors.is_at_risk(ptx.replace("%rd3, %rd1", "%rd3, %rd9"))
    first, second, third = descriptors.with_32_bit_sums(ptx).splitlines()
    assert f"lower, lower, 0; mov.b64 %rd2, {{lower, {0x40000040}}};" in first
    assert f"lower, lower, 2; mov.b64 %rd3, {{lower, {0x80000020}}};" in second
    assert third == "add.s64 %rd4, %rd1, 8;"


@pytest.mark.parametrize(("size", "width"), [(40, 64), (64, 32), (72, 64), (128, 64), (192, 96)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_halves_of_a_split_sum_are_joined_in_place(size, width, is_transposed, device):
    sums = torch.randn(2, 3, 37, size, device=device)
    query = sums.half().transpose(1, 2).contiguous().transpose(1, 2) if is_transposed else sums.half()
    blocks = torch.nn.functional.pad(sums, (0, -size % 32), value=torch.nan).unflatten(-1, (-1, 4, 2, 4))
    stored = blocks.transpose(-3, -2).flatten(-4)  # the order of the columns in the sum

    def fill(left, gradient):
        left.copy_(stored[..., :width])
        gradient.view(torch.float32)[..., : stored.shape[-1] - width] = stored[..., width:]

    def plan_sum(planner, _trains):
        split = SplitSum(planner)
        planner.plan.apply("filled", fill, *split.halves, dtype=torch.float32)
        return split.finish(), None, None

    joined = Passes(plan_sum, None).forward(Call(query, query, query, 0.5), False).out
    assert torch.equal(joined, (sums * 0.5).half())


def test_a_pair_bias_and_its_five_dimensional_operands_reach_the_kernels_uncopied(device, monkeypatch):
    query, key, value = torch.randn(3, 2, 3, 11, 2, 16, device=device).half().transpose(3, 4)
    bias = torch.randn(2, 1, 2, 11, 11, device=device).half().requires_grad_()
    mask = torch.rand(2, 3, 1, 1, 11, device=device) < 0.8
    problems = []

    class Listener(launch.Interpreter):
        def load(self, step):
            is_main = step.kernel.__name__ in ("attend", "query_gradients")
            return lambda _programs, first, *_: problems.append(first) if is_main else None

    listener = Listener(find_device("sm_90"))
    monkeypatch.setattr("attnx.backends.triton.host.passes.launcher_for", lambda _: listener)
    out = attnx.scaled_dot_product_attention(query, key, value, mask, bias=bias, backend="triton.portable")
    out.sum().backward()
    assert len(problems) == 2
    for problem in problems:
        read = [x.pointer for x in (problem.query, problem.key, problem.value, problem.bias, problem.mask)]
        assert [x.data_ptr() for x in read] == [x.data_ptr() for x in (query, key, value, bias, mask)]


@pytest.mark.parametrize("backend", OWN_KERNELS)
def test_a_hook_may_give_back_saved_tensors_with_other_strides(backend, device):
    operands = torch.randn(3, 2, 2, 11, 40, device=device).half().requires_grad_()
    sinks = torch.randn(2, device=device, requires_grad=True)

    def gradients():
        torch.manual_seed(0)
        out = attnx.scaled_dot_product_attention(*operands, dropout_p=0.3, sinks=sinks, backend=backend)
        return torch.autograd.grad(out.square().sum(), (operands, sinks))

    expected = gradients()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x
    ):
        torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize(
    "name", ["padding-holes-nan", "mask-blocks", "long-float-mask", "long-dropout", "t5"]
)
def test_a_small_call_is_right_without_its_extra_launches(name, monkeypatch):
    monkeypatch.setattr(
        "attnx.backends.triton.host.planner._exceeds", lambda *_: False
    )  # on a CPU all are long
    check_with_fresh_plans(next(case for case in CASES if case.name == name), "triton.portable", monkeypatch)


def test_the_disk_cache_tells_apart_every_field_of_a_variant_and_the_kernels_files():
    plan = PortableBackend().passes.forward_plan(sample_call(torch.float16, 64), True, find_device("sm_90"))
    variant = plan.launches[0].constants[0]
    assert [name for name in vars(variant) if f"{name}=" not in str(variant)] == []
    script = """
from attnx.backends.triton.kernels.split_sum import join_halves
from attnx.backends.triton.runtime import private

for private._digest_of_kernel_files in (private._digest_of_kernel_files, lambda: b"of another release"):
    print(private.kernel_source(join_halves, {}, {}, {}).hash())
"""
    done = run_compiler("-c", script)
    assert len(set(done.stdout.split())) == 2, done.stderr


def test_a_kernel_has_one_place_in_the_disk_cache_whatever_was_compiled_before_it():
    script = """
import sys
from attnx.backends.triton.kernels import backward, forward
from attnx.backends.triton.runtime import private

for kernel in (forward.attend, backward.key_gradients)[int(sys.argv[1]) :]:
    key = private.kernel_source(kernel, {}, {}, {}).hash()
print(key)
"""
    first, second = (run_compiler("-c", script, skipped) for skipped in "01")
    assert first.stdout == second.stdout != "", first.stderr


def test_the_disk_cache_tells_apart_the_code_that_was_imported_from_what_is_in_the_files():
    script = """
from attnx.backends.triton.kernels import forward, geometry
from attnx.backends.triton.runtime import private

print(private.kernel_source(forward.attend, {}, {}, {}).hash())
geometry.clamp._unsafe_update_src(geometry.clamp.src.replace("low), high", "high), low"))
private._loaded_code.cache_clear()
print(private.kernel_source(forward.attend, {}, {}, {}).hash())
"""
    done = run_compiler("-c", script)
    assert len(set(done.stdout.split())) == 2, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [name for name in OWN_KERNELS if name != "triton.short"])
def test_a_new_length_compiles_nothing(backend, monkeypatch):
    def step(batch, queries, keys, **options):
        query, key = (
            torch.randn(batch, 4, length, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            for length in (queries, keys)
        )
        attnx.scaled_dot_product_attention(query, key, key, backend=backend, **options).sum().backward()
        attnx.scaled_dot_product_attention(query, key, key, backend=backend).backward(query.detach())

    for length in (100, 4000):  # short and long calls may use different kernels
        step(2, length, length)
    compiled, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *x: compiled.append(x[0]) or compile_kernel(*x))
    for batch, queries, keys in ((1, 1, 1), (3, 16, 77), (2, 128, 128), (16, 1001, 17), (1, 5000, 5000)):
        step(batch, queries, keys, is_causal=queries == keys, window=(keys // 2, None))
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OWN_KERNELS)
def test_a_profilers_hook_hears_of_each_launch(backend):
    from triton import knobs

    x, heard = torch.randn(1, 2, 64, 64, device="cuda", dtype=torch.bfloat16), []
    expected = attnx.scaled_dot_product_attention(x, x, x, backend=backend)
    knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        found = attnx.scaled_dot_product_attention(x, x, x, backend=backend)
    finally:
        knobs.runtime.launch_enter_hook.remove(heard.append)
    assert len(heard) == 1
    assert torch.equal(found, expected)
