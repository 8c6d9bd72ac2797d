"""Compiling side by side, and the seeds that kernels draw."""

import gc
import linecache
import logging
import threading

import pytest
import torch

from attnx._core.call import Call
from attnx._core.dropout import draw_seeds
from attnx._mods.tracing import trace
from attnx._routing import registry
from tests.conformance.support import DEVICE, OWN_KERNELS

pytest.importorskip("triton")

from attnx.backends.triton.backend import PortableBackend, ShortBackend
from attnx.backends.triton.host import mod_source, planner
from attnx.backends.triton.runtime import compiler, private
from attnx.backends.triton.runtime.launch import Launcher
from tests.backends.triton.test_plans import H100


class CompilesOnly(Launcher):
    def load(self, launch):
        self._compiler.wait_for(launch)
        return lambda *_: None


@pytest.fixture
def launcher(monkeypatch):
    monkeypatch.setattr(private, "build_driver", lambda: None)
    monkeypatch.setattr(compiler.os, "cpu_count", lambda: 16)
    return CompilesOnly(H100)


def small_call(trains):
    x = torch.empty(1, 2, 300, 64, dtype=torch.float16, requires_grad=trains)
    return Call(x, x, x, 0.1)


def test_a_steps_kernels_compile_side_by_side_and_once(launcher, monkeypatch, caplog):
    all_begun, names = threading.Barrier(3, timeout=30), []

    def compile_kernel(launch, _device):
        names.append(launch.kernel.__name__)
        all_begun.wait()

    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    passes, call = PortableBackend().passes, small_call(True)
    with caplog.at_level(logging.INFO, "attnx"):
        forward = passes.forward(call, True, launcher)
        passes.backward(call, forward, forward.out, None, frozenset({"query", "key", "value"}), launcher)
    assert sorted(names) == ["attend", "key_gradients", "query_gradients"]
    assert "compiling key_gradients for float16 at head size 64" in caplog.text


@pytest.mark.parametrize(("chosen", "in_our_threads"), [(None, True), ("0", False)])
def test_only_our_own_kernels_lose_their_line_numbers(launcher, monkeypatch, chosen, in_our_threads):
    switches, seen = compiler.triton.knobs.compilation, []
    monkeypatch.setitem(vars(switches), "disable_line_info", None)  # so that the test leaves no trace
    del vars(switches)["disable_line_info"]
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", chosen or "")
    if chosen is None:
        monkeypatch.delenv("TRITON_DISABLE_LINE_INFO")
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: seen.append(bool(switches.disable_line_info)))
    PortableBackend().passes.forward(small_call(False), False, launcher)
    assert (seen, bool(switches.disable_line_info)) == ([in_our_threads], False)


def test_inference_compiles_no_backward_and_a_failure_is_not_kept(launcher, monkeypatch):
    names = []

    def compile_kernel(launch, _device):
        names.append(launch.kernel.__name__)
        if len(names) == 1:
            raise OSError("No space left on device")

    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    passes = PortableBackend().passes
    with pytest.raises(OSError, match="No space"):
        passes.forward(small_call(False), False, launcher)
    passes.forward(small_call(False), False, launcher)
    assert names == ["attend", "attend"]


def test_a_thread_that_outlives_the_main_one_still_compiles(launcher, monkeypatch):
    names = []
    monkeypatch.setattr(compiler, "compile_kernel", lambda launch, _: names.append(launch.kernel.__name__))
    launcher._compiler._threads.shutdown()  # as Python does before it waits for the other threads
    PortableBackend().passes.forward(small_call(False), False, launcher)
    assert names == ["attend"]


def call_with_a_function_of(steps):
    def function(score, b, h, i, j):
        return sum([score] * steps)

    call = small_call(False)
    return call._replace(mods=trace(call.query.device, function, None))


def test_functions_of_ever_new_forms_leave_no_kernel_and_no_source_behind(launcher, monkeypatch):
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: None)
    launcher._compiler._kernels.limit, passes = 4, PortableBackend().passes
    passes.forward_plans.binders.limit = 4

    def sources():
        mod_source.score_function.cache_clear()  # which is bounded too
        gc.collect()
        return {name for name in linecache.cache if name.startswith("<attnx function")}

    before = sources()
    for steps in range(1, 13):
        passes.forward(call_with_a_function_of(steps), False, launcher)
    assert len(launcher._compiler._kernels) == len(sources() - before) == 4


def test_a_kernel_stays_loaded_for_cuda_graphs():
    unloaded = []

    class Kernel:
        def __del__(self):
            unloaded.append(self.name)

    kept, other = Kernel(), Kernel()
    kept.name, other.name = "kept", "other"
    private.never_unload(kept)
    del kept, other
    assert unloaded == ["other"]


def philox(key, counter):
    """The four words of Philox4x32-10, from a 64-bit key and a 128-bit counter."""
    words, keys = [counter >> 32 * i & 0xFFFFFFFF for i in range(4)], [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        first, second = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [second[0] ^ words[1] ^ keys[0], second[1], first[0] ^ words[3] ^ keys[1], first[1]]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


@pytest.mark.parametrize("backend", [ShortBackend, PortableBackend])
def test_a_kernel_draws_from_philox_in_torchs_order(backend, monkeypatch):
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's known answer
    seed, counter, threads = 2**64 - 3, 2**32 - 1, 16
    monkeypatch.setattr(planner, "reserve_draw", lambda _: (seed - 2**64, counter, threads))
    query, key = (torch.randn(2, 1, rows, 16, device=DEVICE) for rows in (37, 5))
    (found,) = backend().forward(Call(query, key, key, 0.1, dropout_p=0.5), False).extras
    expected = []
    for turn, thread in (divmod(index, threads) for index in range(found.numel())):
        high, low = philox(seed, (thread << 64) + counter + turn // 2)[turn % 2 * 2 :][:2]
        expected.append(((high << 32) + low) % (2**32 - 1) - 2**31 | 1)
    assert found.flatten().tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 9, 130])
@pytest.mark.parametrize("name", OWN_KERNELS)
def test_the_seeds_and_the_generators_state_are_those_of_torchs_own_draw(name, batch):
    query, key = (torch.randn(batch, 12, rows, 128, device=DEVICE).half() for rows in (1000, 30))
    results = []
    for draw in (
        lambda: registry.backends()[name].forward(Call(query, key, key, 0.1, dropout_p=0.5), False).extras[0],
        lambda: draw_seeds((batch, 12, 1030), DEVICE),
    ):
        torch.manual_seed(2**64 - 3)
        results.append((torch.rand(3, device=DEVICE), draw(), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
