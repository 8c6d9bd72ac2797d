"""Fine-tune T5 in bf16 on long inputs. One line, `attnx.enable(model)`, keeps memory linear in their length.

    python -m examples.finetune_t5                                  # pretrained t5-small, 4096 tokens
    python -m examples.finetune_t5 --length 32768 --checkpointing
    python -m examples.finetune_t5 --random-model --length 256      # no download; quick on a CPU

Each input is a made-up log of deliveries, and the target names the one parcel in it that was lost.
"""

import argparse
import logging
import random
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import attnx

GOODS = ("books", "chairs", "apples", "lamps", "shoes", "clocks", "tools", "coats")
CITIES = ("Paris", "Berlin", "Madrid", "Rome", "Vienna", "London", "Dublin", "Prague")
REPORTS = 10


def load(name: str | None) -> tuple[Any, Any]:
    """The named model and its tokenizer, or for None a tiny random model that reads bytes."""
    if name is not None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), tokenizer
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=64, d_ff=128, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), tokenizer


def make_log(tokenizer: Any, length: int, rng: random.Random) -> tuple[str, str]:
    """A log of a little under `length` tokens, and the answer to it."""
    longest = max(len(tokenizer(f"The {goods} for Vienna were delivered. ").input_ids) for goods in GOODS)
    parcels = [(rng.choice(GOODS), rng.choice(CITIES)) for _ in range(max(length // longest - 1, 1))]
    lost = rng.randrange(len(parcels))
    lines = (
        f"The {goods} for {city} were {'lost' if index == lost else 'delivered'}."
        for index, (goods, city) in enumerate(parcels)
    )
    return "What was lost? " + " ".join(lines), " for ".join(parcels[lost])


def make_batch(tokenizer: Any, size: int, length: int, rng: random.Random) -> Any:
    logs, answers = zip(*(make_log(tokenizer, length, rng) for _ in range(size)), strict=True)
    batch = tokenizer(logs, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    targets = tokenizer(answers, padding=True, return_tensors="pt")
    batch["labels"] = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    return batch


def train(options: argparse.Namespace) -> list[float]:
    """Fine-tune, show one answer, and return each step's loss."""
    torch.manual_seed(0)
    rng = random.Random(0)
    device = torch.device(options.device)
    model, tokenizer = load(None if options.random_model else options.model)
    attnx.enable(model).to(device).train()
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    # The weights stay in float32, since bf16 would round away most of AdamW's small updates.
    in_bf16 = torch.autocast(device.type, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3 if options.random_model else 3e-4)

    losses = []
    interval = max(options.steps // REPORTS, 1)
    for step in range(1, options.steps + 1):
        batch = make_batch(tokenizer, options.batch, options.length, rng).to(device)
        with in_bf16:
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % interval == 0:
            print(f"step {step:4}  loss {statistics.fmean(losses[-interval:]):.3f}")

    log, answer = make_log(tokenizer, options.length, rng)
    with in_bf16:
        tokens = model.eval().generate(**tokenizer(log, return_tensors="pt").to(device), max_new_tokens=20)
    print(f"lost: {answer!r}; the model says {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    return losses


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune T5 in bf16 on long inputs.")
    parser.add_argument("--model", default="google-t5/t5-small", help="a T5, mT5 or UMT5, by name or folder")
    parser.add_argument("--random-model", action="store_true", help="a tiny random T5; needs no network")
    parser.add_argument("--length", type=int, default=4096, help="input tokens")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer in the backward")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", metavar="FOLDER", help="save the result, which loads without attnx")
    parser.add_argument("--routes", action="store_true", help="log the backend of each new kind of call")
    return parser.parse_args(arguments)


def main() -> int:
    options = parse()
    if options.routes:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("attnx").setLevel(logging.INFO)
    train(options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
