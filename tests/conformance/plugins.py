"""Plug-in backends with known flaws, and one whose only flaws are a flash kernel's roundings."""

import os
import signal
import time
from dataclasses import replace

import torch

from attnx._core.call import accumulator_dtype
from attnx.backends.math import MathBackend, formula
from attnx.plugin import Feature


class AlibiForwardOnly(MathBackend):
    name = "alibi_forward_only"

    def attend(self, call):
        out, lse = super().attend(call)
        without, _ = super().attend(call._replace(alibi_slopes=None))
        return out.detach() + (without - without.detach()), lse


class Unstable(MathBackend):
    """Dies on a causal call, raises on a softcap, and prints as it goes."""

    name = "unstable"

    def attend(self, call):
        print("noise from a library", flush=True)
        if call.softcap:
            raise RuntimeError("an illegal memory access was encountered")
        if call.is_causal:
            os.kill(os.getpid(), signal.SIGKILL)  # unlike an abort, this leaves no core file
        return super().attend(call)


class Hanging(MathBackend):
    name = "hanging"

    def attend(self, call):
        while call.is_causal:
            time.sleep(1)
        return super().attend(call)


class RoundsLikeFlash(MathBackend):
    """Rounds the weights before the second product, and takes sum(d_out * out) from the rounded output."""

    name = "rounds_like_flash"
    capabilities = replace(MathBackend.capabilities, features=frozenset(Feature) - {Feature.DROPOUT})

    def attend(self, call):
        dtype, wide = call.query.dtype, accumulator_dtype(call.query.dtype)
        call = call._replace(query=call.query.to(wide), key=call.key.to(wide), value=call.value.to(wide))
        out, lse = formula(call, wide)
        jitter = (torch.rand_like(out) - 0.5) * torch.finfo(dtype).eps / 2
        rounded = (out * (1 + jitter)).to(dtype).detach()
        # An error in that sum moves the scores' gradient just as a gradient of the lse does.
        finite_lse = lse.masked_fill(lse.isinf(), 0)[..., None]
        out = out + (out - rounded).detach() * finite_lse
        return rounded + (out - out.detach()).to(dtype), lse
