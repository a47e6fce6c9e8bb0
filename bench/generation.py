"""The threads of generation.cpp, from Python. It reads that program's output."""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import troupe
from from_python import require
from reporting import report


def open_model(case: dict[str, Any]) -> troupe.LanguageModel:
    """The file's values are a hole, which takes no room on the disk, and is never read."""
    header = json.dumps(case["header"]).encode()
    size = max(entry["data_offsets"][1] for entry in case["header"].values())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case["config"]))
        with Path(folder, "model.safetensors").open("wb") as file:
            file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)
        return troupe.LanguageModel(folder)


def measure(case: dict[str, Any], worker: troupe.Worker) -> None:
    weights = {
        name: worker.random(
            entry["shape"], troupe.Normal(len(entry["shape"]) % 2, 0.02), troupe.bf16
        )
        for name, entry in case["header"].items()
    }
    threads, (prompt, answer) = len(case["lengths"]), case["lengths"][0]
    with troupe.GenerationServer(
        [worker], open_model(case), weights=weights, max_length=1024, cache_tokens=1024 * threads
    ) as server:

        def count_tokens(ids: list[int]) -> int:
            return sum(1 for _ in server.submit(ids, max_tokens=answer))

        rates = []
        for prompts in np.random.default_rng(1).integers(1000, size=(5, threads, prompt)).tolist():
            start = time.perf_counter()
            with ThreadPoolExecutor(threads) as clients:
                tokens = sum(clients.map(count_tokens, prompts))
            rates.append(tokens / (time.perf_counter() - start))
            require(tokens == threads * answer, "the number of tokens")
    report(case["case"], "from Python", "tokens a second", rates)


def main() -> None:
    with troupe.Runtime(1, compile=troupe.Compilation.at_once) as runtime:
        for line in sys.stdin:
            if line.startswith('{"case": "generating'):
                measure(json.loads(line), runtime.worker(0))


if __name__ == "__main__":
    main()
