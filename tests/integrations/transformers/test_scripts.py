"""The fine-tuning example and the benchmark, at toy size."""

import json
import statistics

import torch
import transformers

from benchmarks import models
from examples import finetune_t5
from tests.integrations.transformers.families import features


def test_the_example_learns_in_bf16(tmp_path, calls):
    flags = f"--random-model --length 160 --batch 2 --steps 20 --device cpu --checkpointing --save {tmp_path}"
    losses = finetune_t5.train(finetune_t5.parse(flags.split()))
    assert statistics.fmean(losses[-3:]) < 0.6 * losses[0]
    assert {spec.dtype for spec in calls} == {torch.bfloat16}
    assert {"relative_bias_grad", "dropout", "key_padding"} <= features(calls)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).config._attn_implementation != "attnx"


def test_the_benchmark_compares_where_stock_fits(tmp_path, monkeypatch, capsys):
    step_ms = models.Run.step_ms

    def cramped(run, inputs):
        if run.model.config._attn_implementation == "eager" and inputs["input_ids"].shape[1] > 50:
            raise torch.OutOfMemoryError
        return step_ms(run, inputs)

    monkeypatch.setattr(models.Run, "step_ms", cramped)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert models.main(["--toy", "--steps", "1", "--json", str(tmp_path / "models.json")]) == 0
    results = json.loads((tmp_path / "models.json").read_text())["results"]
    assert [(r["workload"], r["attention"], r["tokens"], r["ms"] is not None) for r in results] == [
        ("t5", "eager", 64, False),
        ("t5", "eager", 56, False),
        ("t5", "eager", 48, True),
        ("t5", "sdpa", 64, True),
        ("t5", "attnx", 64, True),
        ("t5", "attnx", 48, True),
        ("t5, checkpointed", "attnx", 256, True),
        ("llama", "sdpa", 64, True),
        ("llama", "attnx", 64, True),
    ]
    assert all(bool(result["backends"]) == (result["attention"] == "attnx") for result in results)
    assert capsys.readouterr().out.count("as fast") == 3
