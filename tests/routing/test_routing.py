"""Forcing, fallbacks, explain, plug-ins and the device probe. Most of it uses backends made for the test."""

import asyncio
import json
import logging
import threading
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attnx
from attnx._core import device
from attnx._core.capabilities import Fault
from attnx._core.device import find_device
from attnx._core.options import TRANSFORM_FEATURES
from attnx._routing import registry, router
from attnx._runtime import prepared
from attnx.backends.chunked import ChunkedBackend
from attnx.plugin import Feature, Installation, Limit
from tests.calls import Recorder, routes

X = torch.ones(1, 2, 4, 8)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """A registry that holds math alone, and a router that remembers nothing."""
    for variable in ("ATTNX_BACKEND", "ATTNX_STRICT"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(registry, "_backends", {"math": registry.backends()["math"]})
    monkeypatch.setattr(registry, "_plug_ins", [])
    monkeypatch.setattr(router, "_warned", set())
    monkeypatch.setattr(router, "_built_shapes", defaultdict(set))
    registry.forget_choices()
    yield
    registry.forget_choices()


def add(name, *, before=None, probe=None, without=(), **capabilities):
    """Register a fused backend that does all that math does, less the features in `without`."""
    backend = Recorder()
    backend.name, backend.ranks_before = name, before
    fused = {"fused": True, "linear_memory": True, "features": frozenset(Feature) - set(without)}
    backend.capabilities = replace(backend.capabilities, **fused | capabilities)
    if probe:
        backend.probe = probe
    attnx.register_backend(backend)
    return backend


def route(query=X, passes=1, **options):
    """The backend that runs the call. A repeat, which takes the cached path, and explain must agree."""
    seen = []
    router.observers.append(seen.append)
    try:
        for _ in range(2):
            attnx.scaled_dot_product_attention(query, query, query, **options)
    finally:
        router.observers.remove(seen.append)
    explained = attnx.explain(query, query, query, **options).backend
    assert [each.backend.name for each in seen] == [explained] * 2 * passes
    return explained


def test_the_argument_beats_the_block_which_beats_the_environment(monkeypatch):
    for name in ("env", "block", "argument", "default"):
        add(name)
    assert route() == "default"
    monkeypatch.setenv("ATTNX_BACKEND", "env")
    assert route() == "env"
    with attnx.use_backend("block"):
        assert (route(), route(backend="argument"), route(backend="auto")) == ("block", "argument", "default")
        with attnx.use_backend(None):
            assert route() == "default"
        assert route() == "block"
    assert route() == "env"
    monkeypatch.setenv("ATTNX_BACKEND", "")
    assert route() == "default"


@pytest.mark.parametrize("choice", ["kin,math", " KIN , Math ", ["kin", "math"], ("Kin.A", "kin.b", "math")])
def test_families_and_lists_in_any_case(choice):
    add("kin.b", without=[Feature.SOFTCAP])
    add("kin.a", without=[Feature.SOFTCAP, Feature.CAUSAL])
    add("other")
    assert route(backend=choice) == "kin.a"
    assert route(backend=choice, is_causal=True) == "kin.b"
    assert route(backend=choice, softcap=1.0) == "math"


def test_a_block_ends_with_an_exception_and_stays_in_its_thread():
    add("first")
    seen = []
    with attnx.use_backend("math"):
        thread = threading.Thread(target=lambda: seen.append(route()))
        thread.start()
        thread.join()
    with pytest.raises(KeyError), attnx.use_backend("math"):
        raise KeyError
    assert [*seen, route()] == ["first", "first"]


def test_tasks_whose_blocks_overlap_each_keep_their_own():
    for name in ("first", "second", "default"):
        add(name)

    async def request(backend, turns):
        with attnx.use_backend(backend):
            late = asyncio.create_task(after(turns + 3))
            inside = await after(turns)
        return inside, await late

    async def after(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return route()

    async def serve():
        return await asyncio.gather(request("first", 2), request("second", 9), after(1))

    assert asyncio.run(serve()) == [("first", "default"), ("second", "default"), "default"]
    assert route() == "default"


def test_generators_may_end_their_blocks_in_any_order_and_thread():
    for name in ("first", "second", "default"):
        add(name)

    def holding(backend):
        with attnx.use_backend(backend):
            yield

    first, second = holding("first"), holding("second")
    next(first), next(second)
    first.close()
    assert route() == "second"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(second.close).result()
    assert route() == "default"


def test_forward_mode_changes_the_route_of_dual_tensors_alone():
    add("plain", without=TRANSFORM_FEATURES)
    with forward_ad.dual_level(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(route).result() == route() == "plain"
        # The forward and its tangent are each routed.
        assert route(forward_ad.make_dual(X, X), passes=2) == "math"
        assert route(sinks=forward_ad.make_dual(torch.ones(2), torch.ones(2)), passes=2) == "math"


def second_derivative(is_traced, **options):
    def attend(x):
        return attnx.scaled_dot_product_attention(x, x, x, **options)

    x = X.clone().requires_grad_()
    out = (make_fx(attend)(x) if is_traced else attend)(x)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with routes() as seen:
        torch.autograd.grad(first.square().sum(), x)
    return seen


@pytest.mark.usefixtures("_seeming_gpu")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_second_derivative_obeys_forcing_and_strict_mode(is_traced, monkeypatch):
    kernel = ChunkedBackend()
    features = kernel.capabilities.features - {Feature.SECOND_DERIVATIVE}
    kernel.name, kernel.capabilities = "kernel", replace(kernel.capabilities, fused=True, features=features)
    attnx.register_backend(kernel)
    with pytest.raises(attnx.UnsupportedError, match=r"(?s)forced to kernel.*derivative of a gradient"):
        second_derivative(is_traced, backend="kernel")
    with pytest.warns(attnx.SlowPathWarning, match="quadratic"):
        assert second_derivative(is_traced) == ["math"]
    monkeypatch.setenv("ATTNX_STRICT", "1")
    with pytest.raises(attnx.UnsupportedError, match="ATTNX_STRICT"):
        second_derivative(is_traced)
    assert second_derivative(is_traced, backend="kernel,math") == ["math"]


def test_a_plug_in_that_takes_transforms_gets_every_derivative():
    add("own", features={Feature.BACKWARD, Feature.TRANSFORMS})
    with routes() as seen:
        torch.func.hessian(lambda x: attnx.scaled_dot_product_attention(x, x, x).square().sum())(X)
    assert set(seen) == {"own"}


@pytest.mark.parametrize(
    ("derivative", "feature"),
    [
        ("vmap", "vmap"),
        ("tangent", "tangent"),
        (" Second", "second_derivative"),
        ("higher", "higher_derivatives"),
    ],
)
def test_explain_answers_for_a_derivative(derivative, feature):
    add("able")
    add("unable", before="able", without=[Feature(feature), Feature.TRANSFORMS])
    decision = attnx.explain(X, X, X, derivative=derivative)
    assert (attnx.explain(X, X, X).backend, decision.backend) == ("unable", "able")
    assert Feature(feature).meaning in decision.rejected["unable"][0].problem
    with pytest.raises(attnx.InvalidInputError, match=r"'third'.*'higher'"):
        attnx.explain(X, X, X, derivative="third")


def test_a_device_that_attnx_does_not_know_has_slow_paths(monkeypatch):
    monkeypatch.setattr("attnx._runtime.routes.probe", lambda _: device.Device("xpu", "xpu"))
    add("slow", fused=False)
    with pytest.warns(attnx.SlowPathWarning, match="Call torch's own function"):
        route()


def test_unknown_names_are_errors_that_list_the_known_ones(monkeypatch):
    with pytest.raises(attnx.InvalidInputError, match=r"'maths'.*math"), attnx.use_backend("maths"):
        pass
    monkeypatch.setenv("ATTNX_BACKEND", "maths")
    with pytest.raises(attnx.InvalidInputError, match=r"'maths'.*math"):
        route()


def test_a_forced_backend_that_does_not_fit_gives_every_reason():
    add("narrow", max_head_size=4, dtypes=(torch.float16,))
    add("plain", without=[Feature.CAUSAL])
    with pytest.raises(attnx.UnsupportedError) as raised:
        route(backend="narrow,plain", is_causal=True)
    for part in (
        "narrow: takes float16, not float32; cast",
        "head size 8 is over its limit of 4",
        "plain: does not",
    ):
        assert part in str(raised.value)
    assert attnx.explain(X, X, X, backend="narrow").backend is None


def test_the_backward_is_checked_at_the_forward():
    add("inference", without=[Feature.BACKWARD])
    add("frozen", without=[Feature.BIAS_GRAD, Feature.DETERMINISTIC])
    learned = X.clone().requires_grad_()
    assert route(learned, bias=torch.zeros(4, 4)) == "frozen"
    assert route(bias=torch.zeros(4, 4, requires_grad=True)) == "math"
    assert route(learned, deterministic=True) == "math"
    with torch.no_grad():
        assert route(learned, backend="inference") == "inference"
    with pytest.raises(attnx.UnsupportedError, match="a backward pass"):
        route(learned, backend="inference")


def test_determinism_follows_torch():
    add("loose", without=[Feature.DETERMINISTIC])
    learned = X.clone().requires_grad_()
    assert route(learned) == "loose"
    torch._C._set_deterministic_algorithms(True)  # the public switch imports all of Inductor
    try:
        assert (route(learned), route(learned, deterministic=False)) == ("math", "loose")
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 30, "scale": 1, "dropout_p": 0},
        {"window": (None, None)},
        {"window": (2**40, 0)},
        {"window": [1, 0]},
        {"is_causal": True, "q_offset": 3},
    ],
)
def test_a_cached_call_reaches_the_backend_just_as_the_first_did(options):
    backend = add("recorder")
    route(X[:, :, :1], **options)
    first, second = ([(type(x), x) for x in call[3:]] for call in backend.calls)
    assert first == second


def test_the_caches_of_routes_are_bounded(monkeypatch):
    caches = (prepared.by_form, prepared.by_kind, router._routes, router._shortlists)
    for cache in caches:
        monkeypatch.setattr(cache, "limit", 4)
    for size in range(1, 10):
        route(torch.ones(1, size, size, 2), scale=size)
    assert list(map(len, caches)) == [4] * len(caches)


def test_a_backend_that_builds_for_each_shape_gets_only_so_many():
    add("steady")
    add("builder", builds_per_shape=True)
    queries = [torch.ones(1, 1, length, 2) for length in range(2, router.MAX_SHAPE_BUILDS + 4)]
    assert [route(query) for query in queries] == ["builder"] * router.MAX_SHAPE_BUILDS + ["steady"] * 2
    assert route(queries[0]) == route(queries[-1], backend="builder") == "builder"


def test_a_growing_cache_leaves_builds_for_other_calls():
    add("steady")
    add("builder", builds_per_shape=True)
    token = torch.ones(1, 1, 1, 2)
    with routes() as seen:
        for length in range(1, router.MAX_SHAPE_BUILDS + 2):
            attnx.scaled_dot_product_attention(token, *torch.ones(2, 1, 1, length, 2))
    assert seen[-2:] == ["builder", "steady"]
    assert route(torch.ones(1, 1, 5, 2)) == "builder"


@pytest.fixture
def _seeming_gpu(monkeypatch):
    for module in ("_runtime.routes", "backends.derivatives"):
        monkeypatch.setattr(f"attnx.{module}.probe", lambda device: find_device("sm_80"))


@pytest.mark.usefixtures("_seeming_gpu")
def test_a_slow_path_warns_once_at_the_callers_line():
    add("fast", without=[Feature.SOFTCAP])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        route()
        route(softcap=1.0, backend="math")
        assert not caught
        route(softcap=1.0)
        route(X[:, :, :2], softcap=2.0)
    assert [(each.category, each.filename) for each in caught] == [(attnx.SlowPathWarning, __file__)]
    assert "quadratic" in str(caught[0].message)
    assert "fast: does not support softcap" in str(caught[0].message)


@pytest.mark.usefixtures("_seeming_gpu")
def test_strict_mode_refuses_a_slow_path_even_after_it_was_cached(monkeypatch):
    add("slow", fused=False)
    with pytest.warns(attnx.SlowPathWarning, match="much slower"):
        route()
    monkeypatch.setenv("ATTNX_STRICT", "1")
    with pytest.raises(attnx.UnsupportedError, match=r"ATTNX_STRICT.*falls back to slow"):
        route()
    assert route(backend="slow") == "slow"
    monkeypatch.setenv("ATTNX_STRICT", "0")
    assert route() == "slow"


def test_a_cpu_has_no_slow_path(monkeypatch):
    monkeypatch.setenv("ATTNX_STRICT", "1")
    assert route() == "math"


def test_decisions_are_logged_once(caplog):
    with caplog.at_level(logging.INFO, "attnx"):
        route(is_causal=True)
    assert len(caplog.messages) == 1
    assert "L=4 S=4 D=8, causal -> math" in caplog.messages[0]


def test_explain_runs_nothing_and_gives_every_verdict():
    backend = add("fits")
    add(
        "picky",
        limits=(Limit("length {spec.q_len} is even", "add a token", when=lambda s: s.q_len % 2 == 0),),
    )
    decision = attnx.explain(*[X.to("meta")] * 3, None, 0.0, True, device="cpu")
    assert (decision.backend, decision.fitting, backend.calls) == ("fits", ["fits", "math"], [])
    assert list(map(str, decision.rejected["picky"])) == ["length 4 is even; add a token"]
    assert ["picky", "rejected", "length", "4", "is", "even"] in map(str.split, str(decision).splitlines())
    assert json.loads(json.dumps(decision.to_dict()))["rejected"]["picky"][0]["remedy"] == "add a token"


def test_explain_follows_the_call_into_its_special_cases():
    add("half", dtypes=(torch.bfloat16,))
    add("packer", before="math", dtypes=(torch.float32,), without=[Feature.BIAS])
    with torch.autocast("cpu"):
        assert route() == "half"
    assert route(torch.nested.nested_tensor([X[0, 0], X[0, 0, :2]], layout=torch.jagged)) == "packer"
    assert attnx.explain(X[:, :, :0], X, X, backend="half").backend == "math"
    assert attnx.explain(*[X.expand(2, 3, 2, 4, 8)] * 3, bias=torch.zeros(3, 1, 4, 4)).backend == "math"
    with pytest.raises(attnx.InvalidInputError, match="softcap is 0"):
        attnx.explain(X, X, X, softcap=0)


@pytest.mark.parametrize(
    ("device", "version", "expected"),
    [
        ("gfx942", "2.7.4.post1+rocm6", "math"),
        ("gfx942", "2.7.0b1", "math"),
        ("gfx942", "2.8.0", "lib.amd"),
        ("gfx1100", "2.7.4", "lib.amd"),
        ("gfx1100", None, "math"),
        ("sm_90", "2.8.0", "math"),
    ],
)
def test_assumed_versions_meet_the_known_faults(device, version, expected):
    fault = Fault(
        "is wrong", features={Feature.CAUSAL}, devices=("CDNA*",), versions="==2.7.*", source="a link"
    )
    cured = Fault("was wrong", source="a link", cure="the adapter pads")
    add("lib.amd", devices=("rocm",), faults=(fault, cured))
    assert attnx.explain(X, X, X, is_causal=True, device=device, assume={"LIB": version}).backend == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assume": {"nothing": "1.0"}}, "Unknown backend 'nothing'"),
        ({"assume": {"math": "new"}}, "version 'new'"),
        ({"assume": {"math": 2.8}}, "version 2.8"),
        ({"assume": ["math"]}, r"assume is \['math'\]"),
        ({"device": "gfx9999"}, "Unknown device 'gfx9999'"),
        ({"device": "cuda:99"}, "Name an architecture"),
    ],
)
def test_bad_questions(options, message):
    with pytest.raises(attnx.InvalidInputError, match=message):
        attnx.explain(X, X, X, **options)


def test_a_broken_library_is_skipped_with_its_error():
    """Dao-AILab/flash-attention#867"""

    def probe(device):
        raise ImportError("undefined symbol: _ZN3c104cuda")

    add("broken", probe=probe)
    assert route() == "math"
    assert "undefined symbol" in attnx.explain(X, X, X).rejected["broken"][0].problem


def test_a_library_is_probed_once_and_only_for_a_call_that_it_could_take():
    probed = []
    add("lazy", probe=lambda device: probed.append(device) or Installation("1.0"), without=[Feature.SOFTCAP])
    attnx.scaled_dot_product_attention(X, X, X, softcap=1.0)
    assert not probed
    assert route() == route(is_causal=True) == "lazy"
    assert len(probed) == 1


def test_a_plug_in_goes_first_or_where_it_asks_and_cached_routes_give_way():
    assert route() == "math"
    add("kin.one")
    assert route() == "kin.one"
    add("late", before="math")
    add("early", before="kin")
    assert attnx.explain(X, X, X).fitting == ["early", "kin.one", "late", "math"]


@pytest.mark.parametrize(
    ("name", "before", "message"),
    [
        ("math", None, "taken"),
        ("kin", None, "taken"),
        ("auto", None, "taken"),
        ("Upper", None, "lower case"),
        ("a,b", None, "lower case"),
        ("math.mine", None, "'math' is a backend"),
        ("fine", "nothing", "Unknown backend 'nothing'"),
    ],
)
def test_bad_plug_ins(name, before, message):
    add("kin.one")
    with pytest.raises(attnx.InvalidInputError, match=message):
        add(name, before=before)
    assert list(registry.backends()) == ["math", "kin.one"]


def test_only_backends_can_be_registered():
    with pytest.raises(attnx.InvalidInputError, match="is not a backend"):
        attnx.register_backend(attnx.scaled_dot_product_attention)


def test_entry_points_are_loaded_and_a_broken_one_is_skipped(tmp_path, monkeypatch):
    package = tmp_path / "my_kernels-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my-kernels\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        f"[attnx.backends]\nbroken = no_such_module:Backend\nworking = {Recorder.__module__}:Recorder\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_is_loaded", False)
    with pytest.warns(UserWarning, match="skipped the plug-in no_such_module:Backend"):
        assert route() == "recorder"


def probed(monkeypatch, hip, **properties):
    card = SimpleNamespace(name="a card", multi_processor_count=100, **properties)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    return device.probe.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("name", "family", "wave_size", "kib"),
    [
        ("gfx90a:sramecc+:xnack-", "CDNA2", 64, 64),
        ("gfx942:sramecc+:xnack-", "CDNA3", 64, 64),
        ("gfx950", "CDNA4", 64, 160),
        ("gfx1100", "RDNA3", 32, 64),
        ("gfx1201", "RDNA4", 32, 64),
    ],
)
def test_rocm_cards_go_by_their_gfx_name_not_their_capability(name, family, wave_size, kib, monkeypatch):
    card = probed(monkeypatch, "6.4", gcnArchName=name, major=9, minor=0, warp_size=wave_size)
    assert (card.kind, card.family, card.wave_size, card.shared_memory) == (
        "rocm",
        family,
        wave_size,
        kib * 1024,
    )
    assert (card.sm, card.matches(("sm_90", "cuda", "Hopper"))) == (0, False)
    assert replace(card, processors=0) == find_device(name)


def test_nvidia_cards_report_their_own_shared_memory(monkeypatch):
    card = probed(
        monkeypatch, None, gcnArchName="a card", major=12, minor=0, shared_memory_per_block_optin=1234
    )
    assert (card.kind, card.arch, card.sm, card.shared_memory) == ("cuda", "sm_120", 120, 1234)


def test_a_card_newer_than_attnx_is_still_a_gpu(monkeypatch):
    card = probed(monkeypatch, None, major=15, minor=0)
    assert (card.is_gpu, card.family) == (True, device.UNKNOWN_FAMILY)
