"""Published packages that import flash-attn, unedited on the stand-in. Each is skipped if it is missing."""

import importlib.util
import sys

import pytest
import torch
from packaging.version import Version


@pytest.fixture
def load(provide):
    """Imports a package's module on the stand-in, and forgets the package when the test ends."""
    packages = set()

    def load(module):
        package = module.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
        packages.add(package)
        provide()
        return importlib.import_module(module)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def test_esm_matches_its_plain_path(load, device):
    esmc = load("esm.models.esmc")
    is_recent = Version(load("esm").__version__) >= Version("3.4")
    if is_recent and torch.device(device).type != "cuda":
        pytest.skip("esm 3.4 and later call flash-attn only on a GPU")
    with torch.device(device):
        plain, flash = (esmc.ESMC(64, 4, 2, None, use_flash_attn=x) for x in (False, True))
    flash.load_state_dict(plain.state_dict())
    expected = "EsmcFlashMultiHeadAttention" if is_recent else "FlashMultiHeadAttention"
    assert type(flash.transformer.blocks[0].attn).__name__ == expected
    tokens = torch.randint(4, 24, (3, 11), device=device)
    is_kept = (torch.arange(11) < torch.tensor([[11], [4], [7]])).to(device)
    results = []
    for model in (flash, plain):
        logits = model(tokens, is_kept).sequence_logits[is_kept]
        results.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"proj_groups": 2}, {"use_interpolated_rotary_pos_emb": True, "rotary_emb_scaling_factor": 4}],
)
def test_stripedhyenas_attention_block_trains_and_generates(settings, load, device):
    blocks, config = load("stripedhyena.model"), load("stripedhyena.utils").dotdict
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "eps": 1e-6, "inner_size_multiple_of": 16}
    sizes["model_parallel_size"] = 1
    dtypes = dict.fromkeys(["attn_block_dtype", "mlp_dtype", "params_dtype"], torch.float32)
    plain, flash = (
        blocks.AttentionBlock(config(sizes | dtypes | settings, use_flash_attn=x), 0).to(device)
        for x in (False, True)
    )
    flash.load_state_dict(plain.state_dict())
    x = torch.randn(2, 9, 64, device=device)
    out = flash(x)[0]
    torch.testing.assert_close(out, plain(x)[0])
    out.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in flash.parameters())
    state, steps = load("stripedhyena.cache").InferenceParams(16, 2), []
    with torch.inference_mode():
        for tokens in x.split([7, 1, 1], 1):
            steps.append(flash(tokens, inference_params=state)[0])
            state.seqlen_offset += tokens.shape[1]
    torch.testing.assert_close(torch.cat(steps, 1), out, atol=1e-4, rtol=1e-4)
