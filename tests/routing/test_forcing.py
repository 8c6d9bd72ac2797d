"""Forcing a backend by the argument, by use_backend and by ATTNX_BACKEND."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnx
from attnx.plugin import Feature
from tests.routing.support import X, add, route

pytestmark = pytest.mark.usefixtures("own_registry")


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
