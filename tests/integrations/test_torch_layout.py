"""Under the patch, whatever a caller could do with the output of torch's function still works."""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import attnx
from attnx._integrations import patch
from tests.calls import routes


def stored_in(order, shape, **options):
    x = torch.randn([shape[axis] for axis in order], **options)
    return x.permute([order.index(axis) for axis in range(len(order))])


def attend(x, **options):
    return functional.scaled_dot_product_attention(x, x, x, **options)


def options_on(device):
    yield from ({}, {"dropout_p": 0.1}, {"is_causal": True})
    yield {"attn_mask": torch.ones(16, 16, dtype=torch.bool, device=device)}
    yield {"attn_mask": torch.ones(4, 16, 16, dtype=torch.bool, device=device)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_output_has_torchs_strides(dtype, device):
    for order, options in itertools.product(itertools.permutations(range(3)), options_on(device)):
        whole = stored_in((*order, 3), (2, 4, 16, 128), dtype=dtype, device=device)
        for x in (whole[..., :64], whole[..., :64].clone(), whole[0, ..., :64].clone()):
            expected = attend(x, **options).stride()
            with attnx.patch():
                assert attend(x, **options).stride() == expected, (order, options)


def test_the_output_has_torchs_strides_under_autocast(device):
    x = stored_in((0, 2, 1, 3), (2, 4, 16, 64), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        expected = functional.scaled_dot_product_attention(x, x, x.bfloat16()).stride()
        with attnx.patch():
            assert functional.scaled_dot_product_attention(x, x, x.bfloat16()).stride() == expected


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_the_output_of_a_compiled_function_has_torchs_strides(dropout_p):
    torch.compiler.reset()
    x = stored_in((2, 0, 1, 3), (2, 4, 16, 8)).requires_grad_()
    expected = attend(x, dropout_p=dropout_p).stride()
    with attnx.patch(), routes() as seen:
        assert (
            torch.compile(attend, fullgraph=True, backend="aot_eager")(x, dropout_p=dropout_p).stride()
            == expected
        )
    assert seen


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 20, 8), torch.float32), ((2, 2, 2, 20, 8), torch.float32), ((20, 8), torch.float64)],
)
def test_the_output_may_be_edited_in_place_where_torchs_may(shape, dtype, device):
    def gradient():
        out = attend(x)
        out += x
        return torch.autograd.grad(out.square().sum(), x)

    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    if x.dim() == 3 and "ScaledDotProduct" in str(attend(x).grad_fn.next_functions):
        pytest.skip("this torch runs a fused kernel here, whose output may not be edited")
    expected = gradient()
    with attnx.patch(), attnx.use_backend("chunked"):
        assert_close(gradient(), expected, atol=1e-4, rtol=1e-4)


def test_nested_tensors_that_torch_takes_still_work():
    x = torch.nested.nested_tensor([torch.randn(n, 8, 10) for n in (2, 3)], layout=torch.jagged)
    expected = attend(x).values()
    with attnx.patch(), routes() as seen:
        assert_close(attend(x).values(), expected)
    assert seen


def test_a_device_without_a_kernel_of_ours_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(patch, "_KNOWN_DEVICES", ())
    monkeypatch.setattr(patch, "left_to_torch", type(patch.left_to_torch)())
    with attnx.patch(), routes() as seen:
        attend(torch.ones(1, 1, 2, 8))
    assert (seen, list(patch.left_to_torch)) == ([], ["attnx has no fused kernel for cpu devices"])
