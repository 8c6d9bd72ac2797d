"""The ALiBi and T5 helpers, against transformers' own code where it is installed."""

import pytest
import torch

import attnx


def test_slopes_of_the_paper():
    assert attnx.alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    assert attnx.alibi_slopes(3).tolist() == [2.0**-4, 2.0**-8, 2.0**-2]
    assert attnx.alibi_slopes(2, device="meta").is_meta


@pytest.mark.parametrize("heads", [1, 2, 6, 12, 16, 40, 112])
def test_slopes_are_blooms(heads):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    at_distance_one = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(attnx.alibi_slopes(heads), at_distance_one, atol=0, rtol=1e-5)


@pytest.mark.parametrize("is_decoder", [False, True])
@pytest.mark.parametrize(
    ("buckets", "max_distance"), [(32, 128), (32, 64), (64, 256), (8, 20), (9, 21), (32, 17)]
)
def test_relative_bias_and_its_gradient_are_t5s(buckets, max_distance, is_decoder):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    table = torch.randn(buckets, 2, dtype=torch.float64, requires_grad=True)
    length = max_distance + 20
    distance = torch.arange(length) - torch.arange(length)[:, None]
    bucket = t5.T5Attention._relative_position_bucket(distance, not is_decoder, buckets, max_distance)
    relative = attnx.t5_relative_bias(table, bidirectional=not is_decoder, max_distance=max_distance)

    tensors = torch.randn(3, 1, 2, length, 4, dtype=torch.float64)
    found = attnx.scaled_dot_product_attention(*tensors, scale=1.0, relative_bias=relative)
    expected = (tensors[0] @ tensors[1].mT + table[bucket].permute(2, 0, 1)).softmax(-1) @ tensors[2]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), table) for out in (found, expected)))


def test_near_distances_have_a_bucket_each():
    table = torch.arange(32.0)[:, None]
    encoder, decoder = (attnx.t5_relative_bias(table, bidirectional=flag)[0] for flag in (True, False))
    assert encoder[[0, 126, 127, 128, 129, 130, 256]].tolist() == [15, 2, 1, 0, 17, 18, 31]
    assert decoder[[0, 126, 127, 128, 129, 256]].tolist() == [31, 2, 1, 0, 0, 0]


def test_a_low_precision_table_sums_its_gradient_in_float32():
    table = torch.zeros(32, 3, dtype=torch.bfloat16, requires_grad=True)
    relative = attnx.t5_relative_bias(table, bidirectional=False, max_distance=1023)
    assert (relative.shape, relative.dtype) == ((3, 2047), torch.float32)
    relative.sum().backward()
    assert table.grad[0].tolist() == [1024] * 3  # a sum in bfloat16 would stop at 256


@pytest.mark.parametrize("heads", [0, -1, 2.0, True])
def test_bad_head_counts(heads):
    with pytest.raises(attnx.InvalidInputError, match=f"heads is {heads}"):
        attnx.alibi_slopes(heads)


@pytest.mark.parametrize(
    ("table", "max_distance", "message"),
    [
        (torch.nn.Embedding(32, 2), 128, r"table is Embedding.*\.weight"),
        (torch.zeros(32), 128, r"\[buckets, H\]"),
        (torch.zeros(32, 2, dtype=torch.int64), 128, "torch.int64"),
        (torch.zeros(2, 2), 128, "2 buckets"),
        (torch.zeros(32, 2), 8, "max_distance is 8.*above 8"),
        (torch.zeros(32, 2), 128.0, "max_distance is 128.0"),
    ],
)
def test_bad_tables(table, max_distance, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        attnx.t5_relative_bias(table, max_distance=max_distance)


@pytest.mark.parametrize("flag", ["False", 0, None])
def test_bidirectional_is_a_bool(flag):
    with pytest.raises(TypeError, match="bidirectional must be a bool"):
        attnx.t5_relative_bias(torch.zeros(32, 2), bidirectional=flag)
