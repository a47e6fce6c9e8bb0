"""What 8-bit products cost `gpt2`: its validation loss after 1,000 steps on a text.

It trains once on GPT-2's own tokens, and once on the text's bytes.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import troupe
from from_python import require
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from python_gpt import GPT2, TINY, Gpt
from reporting import report
from tokenizers import Tokenizer

BATCH, HELD_OUT_BATCHES = 8, 32


def validation_loss(gpt: Gpt, rows: NDArray[np.int32], steps: int, fp8: bool) -> float:
    with troupe.Runtime(1) as runtime:
        trainer = gpt.trainer(runtime.world(), fp8=fp8)
        held_out, seen = np.split(rows, [HELD_OUT_BATCHES * BATCH])
        loader = troupe.Loader(trainer.group, [seen], batch=BATCH, seed=1)
        for done in np.linspace(1 / steps, 1, steps):
            share = min(1, 10 * done) * (0.55 + 0.45 * math.cos(math.pi * done))
            trainer.step(loader.next(), 3e-4 * share)
        require(trainer.stats().get().skipped_steps == 0, "a step was skipped")
        choices = {each.in_8_bits for each in trainer.fp8_products()}
        require(not fp8 or choices == {True}, "a product has stayed in bf16")
        means = trainer.evaluate(troupe.Loader(trainer.group, [held_out], batch=BATCH)).get()
        return float(means["loss"])


def tokens_of(texts: list[bytes]) -> NDArray[np.int32]:
    file = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer = Tokenizer.from_file(file).compile()
    each = (tokenizer.encode(text.decode(), padding=None, truncation=None) for text in texts)
    return np.concatenate([np.array(encoded.ids, np.int32) for encoded in each])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    manual = Path("/usr/share/doc/python3/html/_sources")
    parser.add_argument("--texts", type=Path, default=manual, help="a folder of .txt files")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can train")
    options = parser.parse_args()
    texts = [file.read_bytes() for file in sorted(options.texts.rglob("*.txt"))]
    if sum(map(len, texts)) < 10**7:
        parser.error(f"the .txt files in {options.texts} have less than 10 MB")

    name, gpt = ("tiny", TINY) if options.tiny else ("gpt2", GPT2)
    length = gpt.positions + 1
    forms = {"a byte": np.frombuffer(b"".join(texts), np.uint8).astype(np.int32)}
    if not options.tiny:
        forms["a token"] = tokens_of(texts)
    for form, ids in forms.items():
        rows = np.random.default_rng(0).permutation(
            ids[: len(ids) // length * length].reshape(-1, length)
        )
        for peer in ("bf16", "fp8"):
            loss = validation_loss(gpt, rows, 1000, fp8=peer == "fp8")
            report(f"{name} validation loss, {form}", peer, "nats", [loss])


if __name__ == "__main__":
    main()
