"""Text in, embeddings out: serves an encoder of Hugging Face's, and shows how alike the texts are.

It needs `pip install torch transformers`.
"""

import argparse
from typing import Any

import numpy as np
import transformers
import troupe
from numpy.typing import NDArray

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A man is playing the guitar.", "Someone makes music.", "The price of oil fell."]


def embed(name: str, texts: list[str]) -> NDArray[Any]:
    """The mean of each text's hidden states, with a length of 1."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # A server's requests all have one length, and an export needs an example with two rows.
    given = tokenizer([*texts, texts[0]], padding=True, truncation=True, return_tensors="pt")
    inputs = {key: given[key] for key in ("input_ids", "attention_mask")}
    encoder = transformers.AutoModel.from_pretrained(name).eval()
    model = troupe.from_torch(encoder, {key: each[:2] for key, each in inputs.items()})
    ids, mask = (each[:-1].numpy() for each in inputs.values())
    with (
        troupe.Runtime(workers=1) as runtime,
        model.serve(runtime.workers(), model.weights(runtime.worker(0)), max_batch=16) as server,
    ):
        answers = [server.submit([ids[[row]], mask[[row]]]) for row in range(len(texts))]
        hidden = np.concatenate([answer.get()[0] for answer in answers]).astype(np.float32)
    sums = np.where(mask[..., None], hidden, 0).sum(1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    options = parser.parse_args()
    embeddings = embed(options.model, options.texts)
    for text, likeness in zip(options.texts, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:6.3f}" for value in likeness), "", text)


if __name__ == "__main__":
    main()
