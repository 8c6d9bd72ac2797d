import json
import os
import pkgutil
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

import attnx
from attnx._tools import cli
from attnx._tools.cli import main

COMMANDS = [module.name for module in pkgutil.iter_modules(cli.__path__) if not module.name.startswith("_")]


@pytest.fixture
def run(capsys):
    """The exit code, the output and the errors of a command line."""

    def run(line):
        try:
            code = main(shlex.split(line))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def test_python_dash_m_prints_the_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["attnx", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("attnx", run_name="__main__")
    assert capsys.readouterr().out == f"attnx {attnx.__version__}\n"


def test_a_closed_pipe_ends_a_command_quietly():
    command = [sys.executable, "-m", "attnx", "table", "--device", "sm_90"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 1)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, run):
    assert f"    {command} " in run("--help")[1]
    code, out, _ = run(f"{command} --help")
    assert (code, out.split()[:3]) == (0, ["usage:", "attnx", command])


def test_table_prints_the_feature_table_in_three_forms(run):
    table = attnx.feature_table("gfx90a", assume={"math": None, "chunked": "9.1"})
    line = "table --device gfx90a --assume math=none --assume chunked=9.1"
    assert run(line) == (0, f"{table}\n", "")
    assert run(f"{line} --markdown")[1] == f"{table.to_markdown()}\n"
    assert json.loads(run(f"{line} --json")[1]) == table.to_dict()


@pytest.mark.parametrize(
    ("flags", "described"),
    [
        ("--dtype fp16 --forward-only --causal --q-offset 32", "causal, bottom_right"),
        ("--dtype fp16 --window 8,none --softcap 30 --dropout 0.1", "window, top_left, dropout, softcap"),
        ("--dtype fp16 --alibi --offset-per-entry --padding", "q_offset, alibi, key_padding"),
        ("--dtype fp16 --learned-slopes --sinks", "top_left, alibi, alibi_grad, sinks, sinks_grad"),
        ("--dtype fp16 --bias --mask bool", "bool_mask, bias, bias_grad"),
        ("--dtype fp16 --relative-bias 4", "top_left, relative_bias, relative_bias_grad"),
        ("--dtype fp16 --relative-bias 4 --frozen --mask float", "top_left, bias, relative_bias"),
        ("--dtype fp16 --return-lse --deterministic --scale 1", "lse, lse_grad, deterministic"),
    ],
)
def test_each_flag_of_explain_reaches_the_call(flags, described, run):
    code, out, _ = run(f"explain --shape 2,4,32/64,16 --device cpu --json {flags}")
    backward = "" if "--forward-only" in flags else "backward, "
    assert (code, json.loads(out)["call"]) == (
        0,
        f"cpu float16 B=2 H=4 L=32 S=64 D=16, {backward}{described}",
    )


@pytest.mark.parametrize(
    ("flags", "described"),
    [
        ("--packed", "S=60 D=16, backward, packed"),
        ("--packed --causal --forward-only", "S=60 D=16, causal, bottom_right, packed"),
        ("--packed --dropout 0.1", "S=60 D=16, backward, dropout, packed"),
        ("--packed --sinks --frozen", "S=60 D=16, backward, sinks, packed"),
        ("--cache", "S=60 D=16, causal, bottom_right, kv_cache"),
        ("--cache --no-causal --sinks --return-lse", "S=60 D=16, sinks, lse, kv_cache"),
        ("--no-causal --page-size 16", "S=64 D=16, kv_cache, paged"),
        ("--no-causal --cache-dtype torch.float8_e5m2", "S=60 D=16, kv_cache, fp8_cache"),
        ("--no-causal --cache --packed", "S=60 D=16, packed, kv_cache, packed_queries"),
    ],
)
def test_explain_describes_packed_and_cached_calls(flags, described, run):
    code, out, _ = run(f"explain --shape 2,4,32/60,16 --device sm_80 --json {flags}")
    assert (code, json.loads(out)["call"]) == (0, f"sm_80 bfloat16 B=2 H=4 L=32 {described}")


@pytest.mark.parametrize(("cache", "query"), [("fp8", "bfloat16"), ("fp16", "float16")])
def test_the_querys_default_dtype_suits_the_cache(cache, query, run):
    assert run(f"explain --shape 2,4,1/64,16 --device cpu --cache-dtype {cache}")[1].startswith(
        f"cpu {query}"
    )


def test_explain_answers_for_another_card_and_says_when_nothing_fits(run):
    line = "explain --shape 1,32/8,131072,192/128 --device sm_80 --backend math"
    code, out, _ = run(line)
    assert code == 0
    assert out.startswith(
        "sm_80 bfloat16 B=1 H=32/8 L=131072 S=131072 D=192/128, backward, gqa, value_head_size"
    )
    assert "-> math: forced to math" in out
    code, out, _ = run(f"{line} --assume math=none --json")
    assert (code, json.loads(out)["backend"]) == (1, None)
    assert json.loads(out)["rejected"]["math"][0]["problem"] == "assumed to be missing"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("table --device h1000", "Unknown device 'h1000'"),
        ("table --device RTX 6000", "could be several cards"),
        ("table --assume flash", "has no version"),
        ("table --assume math=new", "the version 'new'"),
        ("explain", "--shape"),
        ("explain --shape 1,2,3", "not four sizes"),
        ("explain --shape 1,2,0,8", "not four sizes"),
        ("explain --shape 1/2,2,8,8", "not four sizes"),
        ("explain --shape 1,2,4,096,0,8", "not four sizes"),
        ("explain --shape 1,2,99999999999999999999,8", "not four sizes"),
        ("explain --shape 99999999,99999,99999999,128", "smaller --shape"),
        ("explain --shape 1,99999,99999999,8 --bias", "smaller --shape"),
        ("explain --shape 99999,1,99999999,8 --mask float", "smaller --shape"),
        ("explain --shape 1,2,999999999,8", "the limit is"),
        ("explain --shape 1,2,8,8 --relative-bias 99999999999999999999", "not an integer"),
        ("tune --shape 9999,99,99999,128", "needs at least"),
        ("tune --shape 1,1,9999999,8 --bias", "needs at least"),
        ("bench --shape 9999,99,99999,128", "needs at least"),
        ("bench --shape 1,2,8,8 --timeout nan", "above 0"),
        ("bench --only ,", "names nothing"),
        ("explain --shape 1,2,8,8 --window 8,-1", "none for an open side"),
        ("explain --shape 1,2,8,8 --window 3", "not two sides"),
        ("explain --shape 1,2,8,8 --dropout 2", "dropout_p"),
        ("explain --shape 1,2,8,8 --backend flush", "Unknown backend 'flush'"),
        ("explain --shape 1,2,8,8 --mask bool --padding", "both set attn_mask"),
        ("explain --shape 1,2,8,8 --packed --bias", "packed call takes no --bias"),
        ("explain --shape 1,2,8,8 --cache --q-offset 0", "cached call takes no --q-offset"),
        ("explain --shape 1,2,8,8 --cache --dropout 0.1", "takes no --dropout"),
        ("explain --shape 1,2,8,8 --cache --derivative second", "no gradient"),
        ("explain --shape 1,2,8,8 --page-size 0", "not an integer"),
        ("explain --shape 99999999,99999,1,128 --page-size 99999999", "smaller --shape"),
        ("explain --shape 1,2,8,8 --cache-dtype fp8 --dtype fp32", "does not go with"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(line, message, run):
    code, out, err = run(line)
    assert (code, out, err.count("error:")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("--shape '(2, 4 / 2, 32, 16)'", ""),
        ("--shape 'torch.Size([2, 4/2, 32, 16])'", ""),
        ("--shape 2X4/2x32x16", ""),
        ("--shape '2 4/2 32 16'", ""),
        ("--dtype torch.BFloat16", "--dtype bf16"),
        ("--dtype half --mask Bool", "--dtype fp16 --mask bool"),
        ("--window '(8, None)'", "--window 8,none"),
        ("--assume 'SDPA == None'", "--assume sdpa=none"),
    ],
)
def test_values_are_taken_as_people_type_them(typed, plain, run):
    line = "explain --device cpu --shape 2,4/2,32,16"
    assert run(f"{line} {typed}") == (0, run(f"{line} {plain}")[1], "")


def test_explain_takes_no_step_for_each_sequence_or_head(run):
    assert "B=2000000000 " in run("explain --device cpu --shape 2000000000,1,1/9,8 --padding")[1]
    assert "H=2000000000 " in run("explain --device cpu --shape 1,2000000000,1,8 --alibi --learned-slopes")[1]
    assert "B=2000000000 " in run("explain --device cpu --shape 2000000000,1,1/9,8 --page-size 2")[1]


def test_memory_that_runs_out_later_is_a_refusal_too(run, monkeypatch):
    monkeypatch.setattr(attnx, "feature_table", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    code, _, err = run("table")
    assert (code, "Memory ran out" in err) == (2, True)


@pytest.mark.parametrize("line", ["--help", "--version", "explain --help", "doctor --device sm_90"])
def test_buffered_output_into_a_closed_pipe_leaves_nothing_to_fail_at_exit(line, run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:  # closing it flushes, as Python's exit does
        monkeypatch.setattr(sys, "stdout", pipe)
        assert run(line) == (1, "", "")
