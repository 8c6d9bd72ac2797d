"""Works around wrong machine code for the descriptors of Hopper's matrix products.

Triton forms a descriptor by adding a 64-bit constant to an address in shared memory. If one address serves
constants with different upper halves, as when tiles of different widths reuse a buffer, ptxas 12.8 can add
the wrong register into the upper half. The product then reads other memory, and may not fault.
"""

import collections
import re

# Only a descriptor's constant is this large. Its address has 14 bits, so the lower half never carries.
_DESCRIPTOR = re.compile(r"\b(?:add\.s64|or\.b64)\s+(%rd\d+), (%rd\d+), (-?\d{18,});")


def _halves(constant: str) -> tuple[int, int]:
    return divmod(int(constant) % 2**64, 2**32)


def is_at_risk(ptx: str) -> bool:
    """Whether an address in this PTX serves descriptors with different upper halves."""
    upper_halves = collections.defaultdict(set)
    for _, address, constant in _DESCRIPTOR.findall(ptx):
        upper_halves[address].add(_halves(constant)[0])
    return any(len(halves) > 1 for halves in upper_halves.values())


def with_32_bit_sums(ptx: str) -> str:
    """The PTX with each descriptor put together from its halves."""

    def in_halves(found: re.Match[str]) -> str:
        (descriptor, address, _), (upper, lower) = found.groups(), _halves(found[3])
        add = f"cvt.u32.u64 lower, {address}; add.s32 lower, lower, {lower};"
        return f"{{ .reg .b32 lower; {add} mov.b64 {descriptor}, {{lower, {upper}}}; }}"

    return _DESCRIPTOR.sub(in_halves, ptx)
