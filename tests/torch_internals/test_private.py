"""torch's private names mean what attnx takes them to, and attnx gets by without any of them."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from attnx._torch import private


def test_this_torch_has_every_name():
    assert [name for name, is_there in private.found.items() if not is_there] == []
    assert private.checkpoint_state_type() is not None


def test_dispatch_modes():
    assert (private.count_dispatch_modes(), private.has_tracing_mode(), private.flop_counters()) == (
        0,
        False,
        [],
    )
    with FakeTensorMode():
        assert private.has_tracing_mode()
    with FlopCounterMode(display=False) as counter:
        assert private.count_dispatch_modes() == 1
        assert not private.has_tracing_mode()
        assert private.flop_counters() == [counter]


def test_transforms():
    def look(x):
        seen.append((private.is_transforming(), private.is_transformed(x), private.may_have_tangents()))
        return x

    seen, x = [], torch.ones(2)
    look(x), torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(x)
    assert seen == [(False, False, False), (True, True, False), (False, False, True)]


def test_autograds_state():
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["outside"] = private.is_outside_function()
            return x.clone()

        @staticmethod
        def backward(ctx, d_x):
            seen["backward"] = private.backward_pass_number() >= 0, private.running_node() is ctx
            seen["batched"] = private.is_batched_gradient(d_x)
            return d_x

    seen, x = {}, torch.ones(2, requires_grad=True)
    torch.autograd.grad(Looking.apply(x), x, torch.eye(2), is_grads_batched=True)
    assert seen == {"outside": False, "backward": (True, True), "batched": True}
    assert (private.is_outside_function(), private.backward_pass_number()) == (True, -1)
    assert private.saved_by(x.sin().grad_fn, "self") is x
    with pytest.raises(RuntimeError, match=r"_saved_other.*Upgrade attnx"):
        private.saved_by(x.sin().grad_fn, "other")


def test_a_function_applied_without_its_wrapper():
    class Doubling(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x, apply = torch.ones((), requires_grad=True), private.plain_apply(Doubling)
    assert inspect.isbuiltin(apply)
    assert (apply(x), *torch.autograd.grad(apply(x), x)) == (2, 2)


def test_saved_tensor_hooks():
    outer, inner = (torch.clone, torch.abs), (torch.neg, torch.sin)
    assert (private.has_saved_tensor_hooks(), private.saved_tensor_hooks()) == (False, [])
    with torch.autograd.graph.saved_tensors_hooks(*outer), torch.autograd.graph.saved_tensors_hooks(*inner):
        assert private.saved_tensor_hooks() == private.saved_tensor_hooks() == [inner, outer]
        assert private.has_saved_tensor_hooks()


def test_the_compilers_budget():
    import torch._functorch.config

    assert not private.has_recomputation_budget()
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert private.has_recomputation_budget()


def test_jagged_tensors():
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(5, 3)], layout=torch.jagged)
    assert (private.jagged_facts(x), private.jagged_facts(x.transpose(1, 2)).ragged_axis) == ((1, 2, 5), 2)


# torch itself needs most of these names, so each is hidden only while attnx is imported.
WITHOUT_EACH_NAME = """
import functools, os, sys, torch

x = torch.randn(1, 2, 4, 8, requires_grad=True)
(expected,) = torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(x, x, x).sum(), x)
for path in sys.argv[1:]:
    if not (child := os.fork()):
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, torch)
        thing = getattr(owner, name)
        setattr(owner, name, None)
        import attnx
        setattr(owner, name, thing)
        assert not attnx._torch.private.found[path]
        for _ in range(2):
            (found,) = torch.autograd.grad(attnx.scaled_dot_product_attention(x, x, x).sum(), x)
            assert torch.allclose(found, expected, atol=1e-5)
        try:
            with attnx.use_backend("math"):
                pass
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, path
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_missing_name_costs_a_feature_at_most():
    command = [sys.executable, "-W", "ignore", "-c", WITHOUT_EACH_NAME, *private.found]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    assert said.count("\n") == 1
    assert said.startswith("attnx needs torch._C._current_graph_task_id for use_backend")
