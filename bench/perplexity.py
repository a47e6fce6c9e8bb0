"""What 8-bit weights cost SmolLM2: its perplexity on real text, from a server on the host.

A server gives the probabilities only of tokens that it draws. So it gets a wrapped model, whose ids
are places in the text. That always draws the next place, and a second logit carries the real loss.
"""

from pathlib import Path

import numpy as np
import troupe
from from_python import require
from huggingface_hub import snapshot_download
from reporting import report
from tokenizers import Tokenizer
from troupe import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/games/fortunes/literature")
PIECES, LENGTH = 64, 128
TOKENS = PIECES * LENGTH
# It keeps the second logit near the first, so that a tiny probability is not rounded away.
DIVISOR = 16


def served_losses(model: troupe.LanguageModel, text: Tensor, fp8: bool) -> list[float]:
    """The mean of each piece."""
    worker = text.worker

    def wrapped(weights: troupe.Weights, places: Tensor, context: troupe.TokenContext) -> Tensor:
        logits = model(weights, troupe.gather_rows(text, places), context).float()
        following = context.needed(places).long() + 1
        loss = troupe.cross_entropy(logits, troupe.gather_rows(text, following)).loss[..., None]
        offsets = (worker.arange(0, TOKENS + 1) - following[..., None]) % (TOKENS + 1)
        return troupe.where(offsets == 0, 0, troupe.where(offsets == 1, -loss / DIVISOR, -np.inf))

    weights, means = model.weights(worker), []
    with troupe.GenerationServer(
        [worker], wrapped, weights=weights, max_length=LENGTH + 1, cache_tokens=2 * TOKENS, fp8=fp8
    ) as server:
        streams = {
            first: server.submit([first], temperature=0, log_probabilities=True)
            for first in range(0, TOKENS, LENGTH)
        }
        for first, stream in streams.items():
            require(stream.get() == list(range(first + 1, first + LENGTH + 1)), "the places drawn")
            means.append(-DIVISOR * np.log(np.expm1(-np.array(stream.log_probabilities()))).mean())
    return means


def main() -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    ids = list(tokenizer.encode(TEXT.read_text("utf-8")).ids)[: TOKENS + 2]
    model = troupe.LanguageModel(folder)
    with troupe.Runtime(1, backend=troupe.Backend.host) as runtime:
        text = runtime.worker(0).upload(np.array(ids))
        logits = model(model.weights(text.worker), text[None, :LENGTH]).float()
        one_pass = troupe.cross_entropy(logits, text[None, 1 : LENGTH + 1]).loss.mean().item()
        losses = {peer: served_losses(model, text, fp8=peer == "fp8") for peer in ("bf16", "fp8")}
    require(abs(losses["bf16"][0] / one_pass - 1) < 0.005, "the first piece's loss")
    for peer, own in losses.items():
        report("smol135m perplexity", peer, "", [float(np.exp(np.mean(own)))])


if __name__ == "__main__":
    main()
