"""Text in, embeddings out: serves all-MiniLM-L6-v2, and shows how alike the sentences are.

It needs `pip install 'tokenizers>=1' huggingface_hub`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import troupe
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from troupe import Tensor

MODEL, LAYERS, HEADS, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 128
TEXTS = ["A man is playing the guitar.", "Someone makes music.", "The price of oil fell."]


def encode(w: troupe.Weights, tokens: Tensor, packing: troupe.Packing) -> Tensor:
    def apply(op: Callable[..., Tensor], x: Tensor, name: str, *more: float) -> Tensor:
        return op(x, w[name + ".weight"], w[name + ".bias"], *more)

    def add_and_norm(x: Tensor, y: Tensor, name: str) -> Tensor:
        x = x + apply(troupe.linear, y, name + "output.dense")
        return apply(troupe.layer_norm, x, name + "output.LayerNorm", 1e-12)

    x = troupe.gather_rows(w["embeddings.word_embeddings.weight"], tokens)
    x += troupe.gather_rows(w["embeddings.position_embeddings.weight"], packing.positions)
    x += w["embeddings.token_type_embeddings.weight"][0]
    x = apply(troupe.layer_norm, x, "embeddings.LayerNorm", 1e-12)
    for at in (f"encoder.layer.{layer}." for layer in range(LAYERS)):
        q, k, v = (
            troupe.reshape(
                apply(troupe.linear, x, at + "attention.self." + part), (len(x), HEADS, -1)
            )
            for part in ("query", "key", "value")
        )
        attended = troupe.attention(q, k, v, starts=packing.starts)
        x = add_and_norm(x, troupe.reshape(attended, x.shape), at + "attention.")
        x = add_and_norm(
            x, troupe.exact_gelu(apply(troupe.linear, x, at + "intermediate.dense")), at
        )
    means = troupe.pool_sequences(x, packing.starts)
    return means / troupe.norm(means, 1, keep=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument("--folder", type=Path, help="the model's files, in place of a download")
    options = parser.parse_args()
    model, vocabulary = (
        str(options.folder / name) if options.folder else hf_hub_download(MODEL, name)
        for name in ("model.safetensors", "tokenizer.json")
    )
    # Its own settings cut a text at LONGEST tokens.
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    requests = [np.array(tokenizer.encode(text, padding=None).ids) for text in options.texts]

    with troupe.Runtime(workers=1) as runtime:
        file = troupe.SafetensorsFile(model)
        names = file.names()

        def forward(own: list[Tensor], inputs: list[Tensor], packing: troupe.Packing) -> Tensor:
            return encode(troupe.Weights(dict(zip(names, own, strict=True))), inputs[0], packing)

        weights = [file.read(name, runtime.worker(0)) for name in names]
        inputs = [troupe.ServerInput(dtype=troupe.i64)]
        with troupe.Server(
            runtime.workers(), inputs, weights, forward, max_length=LONGEST, max_tokens=1024
        ) as server:
            answers = [server.submit(request) for request in requests]
            embeddings = np.concatenate([answer.get()[0] for answer in answers])
    for text, likeness in zip(options.texts, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:6.3f}" for value in likeness), "", text)


if __name__ == "__main__":
    main()
