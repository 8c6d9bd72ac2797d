"""Composes score and mask functions at random, from the operations that can be traced.

Each form keeps its result finite and of a moderate size. None jumps at a float that is rounded, where two
precisions could land on different sides.
"""

import re

import torch

# {i}, {f} and {c} stand for an integer, a float and a condition, and {x} for a float that holds the score.
# {n} is a number other than 0, {p} a positive one, and {r} a real one.
FORMS = {
    "i": (
        "{i} + {i}", "{i} - {i}", "{i} * {n}", "{n} - {i}", "-{i}", "abs({i})", "{i}.sign()", "~{i}",
        "{i} // {n}", "{i} % {n}", "(kv - q) // {n}", "(q - kv) % {n}", "{n} // (2 * {i} + 1)",
        "{i} // (2 * {i} + 1)", "{i} % (2 * {i} + 1)", "torch.fmod({i}, {n})",
        "torch.div({i}, {n}, rounding_mode='trunc')", "{i} & {i}", "{i} | {n}", "{i} ^ {i}", "{i} >> 2",
        "({i} % 9) << 3", "({i} % 7 - 3) ** 3", "{i}.clamp(-{p}, {p})", "torch.minimum({i}, {i})",
        "torch.maximum({i}, {i})", "torch.where({c}, {i}, {i})", "{c}.int()", "{i}.long()",
        "({i} / 4).floor().int()", "({i} / 4).ceil().long()", "({i} / 2).round().int()", "({i} / 8).int()",
        "document[b, {i} % document.shape[1] - document.shape[1]]", "bucket[b, q, kv]",
    ),
    "c": (
        "{i} < {i}", "{i} >= {i}", "{i} <= {n}", "{i} > {n}", "{i} % 3 == {i} % 2", "{i} % {n} != 0",
        "{c} & {c}", "{c} | {c}", "{c} ^ {c}", "~{c}", "torch.logical_or({c}, {i} % 2)", "({i} & 2).bool()",
        "torch.where({c}, {c}, {c})", "by_key[b, h, kv] > by_query[b, h, q]",
    ),
    "f": (
        "{f} + {f}", "{f} - {f}", "{f} * {f}.cos()", "{f} / (1 + {f}.square())", "({i} % {n}) * {r} / 4",
        "({i} % {n}) / {p}", "{c} * {r}", "torch.where({c}, {f}, {r})", "({i} % 9 / 4) % -0.75",
        "({i} % 9 / 4 - 1) // 0.5", "by_head[{i} % by_head.shape[0] - by_head.shape[0]]",
        "table[h, {i} % 18 - 9, {i} % -13]", "by_bucket[h, {i} % 10 - 5]", "by_key[b, h, -1 - kv]",
    ),
    "x": (
        "{x} + {f}", "{f} - {x}", "{x} * (1 + {f}.sigmoid())", "{x} / (1 + {f}.abs())", "{x} + {x}.sin()",
        "2 * {x}.tanh()", "{x}.erf()", "{x}.sigmoid() * 3", "{x}.tanh().exp()", "{x}.cos().exp2()",
        "{x}.sin().expm1()", "({x}.square() + 1).log()", "({x}.square() + 2).log2()", "{x}.square().log1p()",
        "({x}.square() + 1).sqrt()", "({x}.square() + 1).rsqrt()", "({x}.square() + 1) ** 0.3",
        "1.5 ** {x}.tanh()", "F.gelu({x})", "F.gelu({x}, approximate='tanh')", "F.silu({x})",
        "F.softplus({x})", "F.logsigmoid({x})", "F.elu({x})", "F.relu({x}).square().tanh()",
        "torch.where({c}, {x}, {x})", "{x}.masked_fill({c}, {r})", "-{x}",
    ),
}  # fmt: skip
LEAVES = {
    "i": ("q", "kv", "q - kv", "kv - q", "q + b", "kv - h", "h - b - 1"),
    "c": ("q >= kv", "(q + kv) % 2 == 0", "kv % 5 < h + 2", "document[b, q] == document[b, kv]"),
    "f": (
        "scalar", "by_head[h]", "by_query[b, h, q]", "by_key[b, h, kv]", "by_token[b, h, q]",
        "by_token[b, h, kv]", "by_distance[h, kv - q]", "by_pair[h, q, kv]",
    ),
    "x": ("score",),
}  # fmt: skip
CAPTURED = re.compile(r"\b(?:by_\w+|scalar|table|bucket|document)\b")


def expression(rng, kind, depth):
    if kind in "npr":
        size = round(rng.uniform(0.2, 1.5), 2) if kind == "r" else rng.randint(2, 9)
        return f"({size if kind == 'p' else rng.choice([size, -size])})"
    form = rng.choice(FORMS[kind] if depth > 0 else LEAVES[kind])
    return "(" + re.sub(r"{(\w)}", lambda hole: expression(rng, hole[1], depth - 1), form) + ")"


def function_of(parameters, body):
    """A function as a case takes it, whose repr shows its source."""
    captured = sorted(set(CAPTURED.findall(body)))
    source = f"lambda {', '.join([parameters, *(['*', *captured] if captured else [])])}: {body}"
    function = eval(source, {"torch": torch, "F": torch.nn.functional})
    function.__qualname__ = source
    return function


def draw_score_mod(rng):
    return function_of("score, b, h, q, kv", f"{expression(rng, 'x', 3)} + {expression(rng, 'f', 3)}.sin()")


def draw_mask_mod(rng):
    # The second part keeps a condition that is always false from hiding everything.
    return function_of("b, h, q, kv", f"{expression(rng, 'c', 3)} ^ ((q - kv) // 5 % 3 == 0)")
