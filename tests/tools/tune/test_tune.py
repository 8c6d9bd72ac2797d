"""attnx.tune and its command: what is recorded, checked and followed."""

import json
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnx
from attnx import scaled_dot_product_attention as sdpa
from attnx._routing import registry, router
from attnx._runtime import prepared
from attnx._tools.bench.timing import samples_ms
from attnx._tools.cli import main
from attnx._tools.tune import trial
from attnx.backends.math import MathBackend
from attnx.plugin import Feature, Limit
from tests.calls import CALLS, dense, inputs, results, routes
from tests.tools.tune.support import X, add, of_length, ran, restart, route, tune

REAL_BACKENDS = dict(registry.backends())

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Guards may run slower")


@pytest.fixture
def _real_backends(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(REAL_BACKENDS))
    monkeypatch.setattr(registry, "_plug_ins", [])
    monkeypatch.setattr(trial, "samples_ms", lambda function, device, budget: samples_ms(function, device, 1))
    restart()


def test_this_process_and_later_ones_follow_the_winner(file):
    assert route() == "usual"
    assert len(ran) == 2, "nothing is timed unasked"
    assert not file.parent.exists()
    (found,) = tune().to_dict()["calls"]
    assert (found["default"], found["winner"]) == ("usual", "quick")
    assert found["milliseconds"] == {"quick": 1, "usual": 2}, "math's memory rules it out"
    assert route() == "quick"
    assert prepared.by_sizes, "the cached path is open again"
    restart()
    assert route() == "quick"
    assert f"-> quick: tuned on this device ({file})" in str(attnx.explain(X, X, X))
    assert "tuned" not in attnx.explain(X, X, X, device="sm_80").why


def test_a_win_within_the_noise_keeps_the_default():
    registry.backends()["quick"].ms = 1.99
    tune()
    assert route() == "usual"


def test_nearby_sizes_share_an_entry_and_the_largest_is_timed():
    with attnx.tune() as report:
        for length in (30, 36, 33):
            route(of_length(length))
    assert [call["call"] for call in report.to_dict()["calls"]] == ["cpu float32 B=1 H=2 L=36 S=36 D=8"]
    assert [route(of_length(length)) for length in (22, 23, 45, 46)] == ["usual", "quick", "quick", "usual"]
    others = route(is_causal=True), route(X.double()), route(X[:, :1]), route(X.clone().requires_grad_())
    assert set(others) == {"usual"}


@pytest.mark.parametrize("call", CALLS)
def test_each_call_is_timed_on_a_copy_of_its_layout_and_indices(call):
    arguments = inputs(call, trains=True)
    with attnx.tune():
        results(call, *arguments)
    (_, original), (_, timed) = ran[0], ran[-1]
    for mine, copy in zip(original, timed, strict=True):
        if isinstance(mine, torch.Tensor):
            assert (copy.shape, copy.stride(), copy.dtype) == (mine.shape, mine.stride(), mine.dtype)
            assert (copy.requires_grad, copy.data_ptr() == mine.data_ptr()) == (mine.requires_grad, False)
            assert mine.is_floating_point() or torch.equal(mine, copy)
        else:
            assert mine == copy
    with routes() as names:
        call(*arguments)
    assert names == ["quick"]


def test_forcing_beats_tuning_and_forced_calls_are_left_out(monkeypatch):
    report = tune(backend="usual")
    assert report.to_dict()["calls"] == []
    assert "forced: 1" in str(report)
    tune()
    assert (route(backend="usual,quick"), route(backend="auto")) == ("usual", "quick")
    monkeypatch.setenv("ATTNX_BACKEND", "usual")
    assert route() == "usual"


def test_a_winner_that_does_not_fit_or_is_gone_yields_to_the_next():
    add("quickest", 0.5, limits=(Limit("takes even lengths", when=lambda spec: spec.q_len % 2),))
    tune()
    assert (route(), route(of_length(33))) == ("quickest", "quick")
    assert attnx.explain(X, X, X, assume={"quickest": None}).backend == "quick"
    registry.unregister_backend("quickest")
    restart()
    assert route() == "quick"


def test_a_winner_that_builds_for_each_shape_gets_the_timed_one_and_only_so_many_more():
    add("builder", 0.5, builds_per_shape=True)
    tune()
    restart()
    builds = router.MAX_SHAPE_BUILDS
    assert [route(of_length(33 + i)) for i in range(builds + 2)] == ["builder"] * builds + ["quick"] * 2
    assert route() == route(of_length(33)) == "builder"


def altered(change):
    """The formula, with its call or its results changed."""

    def attend(call):
        return change(call, lambda **fields: MathBackend().attend(call._replace(**fields)))

    return attend


def with_doubled_gradient(x):
    return 2 * x - x.detach()


def without_last_row(call, run):
    out, lse = run()
    return out * (torch.arange(out.shape[2]) < out.shape[2] - 1)[:, None], lse


FAULTS = {
    "the output is off": without_last_row,
    "the output is off by nan": lambda call, run: run(scale=torch.nan),
    "the lse is off": lambda call, run: (run()[0], run()[1] + 0.2),
    "the gradient of key is off": lambda call, run: run(key=with_doubled_gradient(call.key)),
    "the gradient of sinks is off": lambda call, run: run(sinks=with_doubled_gradient(call.sinks)),
    "raised ZeroDivisionError": lambda call, run: 1 / 0,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("problem", FAULTS)
def test_a_wrong_backend_never_wins(problem, dtype):
    add("cheat", 0.1, attend=altered(FAULTS[problem]))
    x = of_length(256).to(dtype).requires_grad_()
    options = {"is_causal": True, "return_lse": True, "sinks": torch.ones(2, requires_grad=True)}
    with pytest.warns(RuntimeWarning, match=f"cheat on .*{problem}") as caught:
        report = tune(x, **options)
    assert caught[0].filename == tune.__code__.co_filename
    assert list(report.to_dict()["calls"][0]["failed"]) == ["cheat"]
    assert route(x, **options) == "quick"
    assert "cheat failed its check" in attnx.explain(x, x, x, **options).why


def test_a_wrong_default_is_avoided_even_with_no_winner():
    registry.unregister_backend("quick")
    registry.backends()["usual"].compute = altered(without_last_row)
    with pytest.warns(RuntimeWarning, match="usual"):
        assert "FAILED: the output is off" in str(tune())
    assert route() == "math"


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.full((1, 1, 32, 32), -1e4).triu().expand(1, 2, -1, -1)},
        {"attn_mask": torch.full((32, 32), -1e9).triu()},
        {"alibi_slopes": torch.tensor([0.5, 0.3]), "q_offset": 50_000},
    ],
)
def test_the_rounding_of_large_scores_is_no_fault_and_hides_none(options):
    add("cheat", 0.1, attend=altered(without_last_row))
    with pytest.warns(RuntimeWarning, match="cheat"):
        report = tune(X.clone().requires_grad_(), **options)
    assert list(report.to_dict()["calls"][0]["failed"]) == ["cheat"]
    assert all(x.isfinite().all() for x in options.values() if torch.is_tensor(x))


def test_dropout_is_checked_with_a_shared_mask_or_with_a_librarys_own():
    own = [Feature.DROPOUT_KEYS]
    add("fair", without=own)
    add("deaf", without=own, attend=altered(lambda call, run: run(dropout_p=0.0)))
    add("acausal", without=own, attend=altered(lambda call, run: run(is_causal=False)))
    add("redraws", attend=altered(lambda call, run: run(dropout_keys=None)))
    with pytest.warns(RuntimeWarning, match="deaf on .*dropout moves"):
        report = tune(of_length(128), dropout_p=0.2, is_causal=True)
    assert list(report.to_dict()["calls"][0]["failed"]) == ["deaf", "acausal", "redraws"]


@pytest.mark.parametrize("on_gpu", [True, False])
def test_running_out_of_memory_saves_nothing_for_that_call(on_gpu):
    def hungry(call):
        if call.is_causal and on_gpu:
            raise torch.OutOfMemoryError
        if call.is_causal:
            torch.empty(2**60, dtype=torch.uint8)
        return MathBackend().attend(call)

    add("hungry", 3.0, attend=hungry)
    with attnx.tune() as report:
        route(is_causal=True), route()
    assert "memory ran out" in str(report)
    restart()
    assert (route(is_causal=True), route()) == ("usual", "quick")


def test_tuning_leaves_the_generator_tensors_and_gradients_alone():
    def step():
        torch.manual_seed(0)
        leaves = [*inputs(dense, trains=True), torch.randn(4, requires_grad=True)]
        dense(*leaves[:3], sinks=leaves[3], dropout_p=0.3).sum().backward()
        return leaves

    expected, state = step(), torch.get_rng_state()
    with attnx.tune() as report:
        found = step()
    assert report.to_dict()["calls"][0]["winner"] == "quick"
    assert torch.equal(torch.get_rng_state(), state)
    assert_close([(x, x.grad) for x in found], [(x, x.grad) for x in expected], rtol=0, atol=0)


def test_the_block_keeps_no_tensor_alive():
    with attnx.tune():
        tensors = [X.clone(), torch.ones(1, 1, 32, 32, dtype=torch.bool)]
        sdpa(tensors[0], X, X, tensors[1])
        alive = [weakref.ref(x.untyped_storage()) for x in tensors]
        tensors.clear(), ran.clear()
        assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_trials(mode):
    with mode():
        report = tune(dropout_p=0.1)
    assert report.to_dict()["calls"][0]["winner"] == "quick"
    assert ran[-1][1].query.requires_grad


def test_a_dropout_route_stays_for_the_life_of_the_process():
    learned = X.clone().requires_grad_()
    assert "next process" in str(tune(dropout_p=0.1))
    tune()
    assert (route(dropout_p=0.1), route()) == ("usual", "quick")
    restart()
    with torch.no_grad():  # as in a reentrant checkpoint's first run
        assert route(learned, dropout_p=0.1) == "quick"
    assert route(learned, dropout_p=0.1) == "quick"


def test_no_route_changes_between_a_checkpoints_two_runs():
    learned = X.clone().requires_grad_()
    with routes() as names:
        with attnx.tune():
            loss = checkpoint(sdpa, learned, X, X, use_reentrant=False).sum()
        ran.clear()
        loss.backward()
    assert names == ["usual", "usual"]
    with attnx.tune():
        loss = checkpoint(sdpa, learned, X, X, use_reentrant=False).sum()
        loss.backward()
        ran.clear()
    assert route(learned) == "quick"


def test_a_compiled_function_is_tuned_from_outside_and_never_while_traced():
    compiled = torch.compile(lambda x: sdpa(x, x, x), backend="eager", fullgraph=True)
    with routes() as names:
        with attnx.tune():
            compiled(X)
        compiled(X)
    assert names == ["usual", "quick"]
    add("cheat", 0.1, attend=altered(without_last_row))
    with pytest.warns(RuntimeWarning, match="cheat") as caught:
        tune(is_causal=True)
    assert caught[0].filename == tune.__code__.co_filename
    with torch._subclasses.FakeTensorMode(), pytest.raises(attnx.UnsupportedError, match="traced"):
        tune()


def test_nothing_is_timed_in_a_capture_or_after_an_error(monkeypatch):
    def start_capture():
        for name in ("is_initialized", "is_current_stream_capturing"):
            monkeypatch.setattr(torch.cuda, name, lambda: True)

    with pytest.raises(KeyError), attnx.tune():
        {}[route()]
    with pytest.raises(attnx.UnsupportedError, match="captured"), attnx.tune():
        route(), start_capture()
    assert [backend.name for backend, _ in ran] == ["usual"] * 4


def test_the_command_tunes_a_shape_which_explain_then_shows(capsys):
    shape = ["--shape", "2,4/2,40,8", "--causal", "--alibi", "--bias", "--device", "cpu"]
    assert main(["tune", *shape]) == 0
    assert "quick 1 winner usual 2 default" in " ".join(capsys.readouterr().out.split())
    restart()
    main(["explain", *shape])
    assert "-> quick: tuned" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("sys.exit()", 0), ("raise KeyboardInterrupt", 0), ("sys.exit(7)", 7), ("1 / 0", 1)],
)
@pytest.mark.usefixtures("exit_handlers")
def test_the_command_tunes_a_script_unless_it_fails(tmp_path, monkeypatch, capsys, ending, status):
    monkeypatch.setattr(
        "attnx._tools.cli._flags.default_torch_device", lambda: pytest.fail("this starts CUDA")
    )
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch\nprint(sys.argv[1:])\n"
        f"torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 2, 32, 8))\n{ending}"
    )
    try:
        found = main(["tune", "--json", str(script), "--shape", "round"])
    except SystemExit as stop:
        found = stop.code
    out, errors = capsys.readouterr()
    assert (found, "['--shape', 'round']" in errors) == (status, True)
    assert route() == ("usual" if status else "quick")
    assert out == "" if status else json.loads(out)["calls"][0]["winner"] == "quick"


@pytest.mark.parametrize(
    "line",
    ["", "--shape 1,1,8,8 train.py", "--causal train.py", "--shape 1,1,8,8 --device sm_90", "missing.py"],
)
@pytest.mark.usefixtures("exit_handlers")
def test_bad_command_lines(line, capsys):
    assert main(["tune", *line.split()]) == 2
    assert capsys.readouterr().err.startswith("attnx: error: ")


def winners(report):
    calls = report.to_dict()["calls"]
    assert [call["failed"] for call in calls] == [{}] * len(calls)
    return [call["winner"] for call in calls]


@pytest.mark.usefixtures("_real_backends")
def test_the_real_backends_of_a_cpu_pass_their_checks():
    for name in registry.members("triton"):  # its interpreter is slow
        del registry._backends[name]
    problems = [(call, inputs(call, 40, 70, trains=True, dtype=torch.bfloat16)) for call in CALLS]
    with attnx.tune() as report:
        for call, arguments in problems:
            call(*arguments)
    with routes() as names:
        for call, arguments in problems:
            call(*arguments)
    assert names == winners(report)


@pytest.mark.gpu
@pytest.mark.usefixtures("_real_backends")
def test_the_real_backends_of_a_gpu_pass_their_checks_and_a_capture_is_left_alone():
    options = {"size": 64, "trains": True, "device": "cuda", "dtype": torch.bfloat16}
    problems = [(call, inputs(call, 256, 256, **options)) for call in CALLS]
    frozen = [x.detach() for x in problems[0][1]]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a library sets up its state for a stream before the capture
        expected = dense(*frozen)
    with attnx.tune() as report:
        with torch.cuda.graph(graph, stream=stream):
            captured = dense(*frozen)
        for call, arguments in problems:
            call(*arguments)
        dense(*problems[0][1], dropout_p=0.1)
        state = torch.cuda.get_rng_state()
    assert torch.equal(torch.cuda.get_rng_state(), state)
    graph.replay()
    assert_close(captured, expected)
    restart()
    with routes() as names:
        for call, arguments in problems:
            call(*arguments)
        dense(*problems[0][1], dropout_p=0.1)
    assert names == winners(report)
