"""The ratios that troupe is held to, each between two measurements of one run."""

from collections.abc import Iterator
from dataclasses import dataclass

Key = tuple[str, str]
Results = dict[Key, dict[str, float]]

# The most that troupe's time may be, over raw's. A workload's name goes on with its GPUs.
BETWEEN_GPUS = {
    "all-reduce of ": 1.2,
    "recorded all-reduce of ": 0.5,
    "joined all-reduce,": 2.5,
    "joined recorded all-reduce,": 1.15,
    "16 MiB ": 1.05,
    "ring copy,": 1.5,
    "fill and barrier,": 1.5,
    "data-parallel small,": 1.1,
    "split MLP of 1 row,": 0.9,
    "split MLP of 4,096 rows,": 1.05,
}


# Likewise, over that of torch.compile with a CUDA graph.
LARGE_MODELS = {"gpt2": 0.85, "vit": 0.9, "bert": 0.88, "llama1b": 0.9, "qwen06b": 0.92}
RECORDED_MODELS = {
    **LARGE_MODELS,
    **{f"{name} memory": 1 for name in LARGE_MODELS},
    **{f"{name} first step": 0.2 for name in LARGE_MODELS},
    "llama1b muon": 0.95,
    "llama1b lora": 0.9,
    "llama1b lora memory": 0.7,
    "tiny": 0.6,
    "llama": 1,
    "resnet50": 0.95,
    "resnet50 memory": 1.1,
    "resnet50 first step": 0.25,
    "resnet50 serving 1": 0.9,
    "resnet50 serving 64": 0.9,
}


@dataclass(frozen=True)
class Target:
    above: Key
    below: Key
    at_least: float | None = None
    at_most: float | None = None
    statistic: str = "median"

    def ratio(self, results: Results) -> float | None:
        if self.above not in results or self.below not in results:
            return None
        return results[self.above][self.statistic] / results[self.below][self.statistic]

    def met_by(self, ratio: float) -> bool:
        return (self.at_least or 0) <= ratio <= (self.at_most or float("inf"))

    def label(self) -> str:
        below = self.below[1] if self.below[0] == self.above[0] else self.below[0]
        return f"{self.above[0]}: {self.above[1]} / {below}"

    def bound(self) -> str:
        if self.at_least is not None:
            return f">= {self.at_least}"
        return "" if self.at_most is None else f"<= {self.at_most}"


def between(
    workload: str,
    above: str,
    below: str,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Target:
    return Target((workload, above), (workload, below), at_least, at_most)


def op_targets(results: Results, workload: str) -> Iterator[Target]:
    is_timed = results.get((workload, "torch"), {}).get("median", 0) > 20
    yield between(workload, "torch", "troupe", at_least=0.95 if is_timed else None)
    yield between(workload, "copy", "troupe", at_least=0.75)


def attention_targets(workload: str) -> Iterator[Target]:
    yield between(workload, "troupe", "cudnn", at_most=1.05)
    most = 1.1 if workload.endswith("forward") else 1.25
    most = 1 if "one query" in workload else 2 if "f32" in workload else most
    yield between(workload, "troupe", "torch", at_most=most)
    if "8,192 with a window" in workload:
        whole = workload.replace(" with a window", "")
        yield Target((workload, "troupe"), (whole, "troupe"), at_most=0.25)


def targets(results: Results) -> Iterator[Target]:
    yield Target(("send", "troupe"), ("send", "raw"), at_most=0.125, statistic="mean")
    yield between("op and wait, awake", "troupe", "raw", at_most=1.5)
    yield between("two cores", "8 host workers", "2 host workers")
    yield between("chain", "raw", "troupe", at_least=5)
    yield between("chain", "raw graph", "troupe")
    yield between("mixed", "troupe", "raw", at_most=1.1)
    yield between("mixed", "troupe recorded", "raw graph", at_most=1.05)
    yield between("train small", "torch", "troupe", at_least=8)
    for network, share in (("train small", 0.8), ("train speech", 0.95)):
        yield between(network, "troupe recorded", "torch compiled graph", at_most=share)
        yield between(network, "troupe recorded", "raw graph", at_most=1.05)

    yield between("train small", "troupe differentiated", "troupe recorded", at_most=1.05)
    for workload, share in RECORDED_MODELS.items():
        yield between(workload, "troupe recorded", "torch compiled graph", at_most=share)
    for workload, eager_share in (("gpt2", 0.75), ("tiny", 0.12), ("llama", None)):
        yield between(workload, "troupe", "torch", at_most=eager_share)

    for workload, share in (("llama1b", 0.8), ("llama8b layers", 0.72), ("gpt2", 1)):
        yield between(workload, "troupe fp8", "troupe recorded", at_most=share)
    yield Target(("llama1b", "troupe fp8"), ("llama1b fp8", "torchao compiled graph"), at_most=0.9)
    for form in ("a token", "a byte"):
        yield between(f"gpt2 validation loss, {form}", "fp8", "bf16", at_most=1.01)
    yield between("smol135m perplexity", "fp8", "bf16", at_most=1.02)
    yield between("decoding llama8b, 1 clients", "troupe fp8", "troupe", at_most=0.62)

    yield between("a frozen bf16 weight", "kept", "limit", at_most=1)
    yield between("large loss memory", "in pieces", "limit", at_most=1)
    yield between("large loss", "in pieces", "all logits", at_most=1.05)
    yield between("gpt2's schedules", "the best new one", "1F1B", at_most=0.9)

    imported, module = "troupe imported", "torch compiled module"
    for workload in ("llama1b", "bert", "resnet50"):
        yield between(workload, imported, "troupe recorded", at_most=1.05)
        yield between(workload, imported, module, at_most=0.95)
        yield between(f"{workload} first step", imported, module, at_most=0.2)
        yield between(f"{workload} host memory", imported, "the file", at_most=0.5)
    for rows in (1, 64):
        yield between(f"minilm serving {rows}", imported, module, at_most=0.95)

    yield between("python send", "troupe", "torch", at_most=0.25)
    yield between("python train small", "troupe", "torch", at_most=0.15)
    yield between("gpt2", "troupe from Python", "troupe recorded", at_most=1.02)

    yield between("serve 1 p50", "troupe", "libtorch", at_most=0.6)
    yield between("serve 12", "troupe", "libtorch", at_least=3)
    yield between("serve 64", "troupe", "libtorch", at_least=5)
    yield between("serve 64 p99", "troupe", "libtorch", at_most=0.25)
    yield between("serve 64", "troupe from one core", "troupe", at_least=0.8)
    yield between("serve 8 x 128", "troupe", "raw graph of 256", at_least=0.3)
    for batcher in ("batcher, sleeping", "batcher, yielding"):
        yield between("serve 64", "troupe", batcher, at_least=1)
        yield between("serve 64 p99", "troupe", batcher, at_most=1)
    yield between("encoder 512", "troupe", "torch compiled graph", at_least=0.9)
    yield between("encoder 64", "troupe", "torch compiled graph", at_least=0.7)
    yield between("encoder 1 p50", "troupe", "torch graph", at_most=0.9)
    yield between("encoder 1 p50", "troupe", "torch compiled graph")
    yield between("encoder start", "troupe", "limit", at_most=1)
    yield between("sequences memory", "1M requests", "100,000 requests", at_most=1.05)
    for case, least in (("llama1b, 1", 0.65), ("llama8b, 1", 0.85), ("llama1b, 64", 0.7)):
        yield between(f"decoding {case} clients", "its bytes, copied", "troupe", at_least=least)
    yield between("offline", "its limit", "troupe", at_least=0.7)
    yield between("offline", "transformers", "troupe", at_least=3)
    yield between("decoding smol135m, 1 clients", "troupe", "torch compiled graph", at_most=0.5)
    yield between("generating for 64 threads", "from Python", "from C++", at_least=0.9)
    yield between("a client's gap", "beside a long prompt", "usual", at_most=5)
    yield between("a long prompt", "to its first token", "one pass", at_most=1.5)
    yield between("first token", "after a shared prefix", "cold", at_most=0.2)
    for later in ("10M ops", "5,000 threads"):
        yield between("soak", later, "1M ops", at_most=1.25)
        yield between("soak memory", later, "1M ops", at_most=1.05)
    yield between("checkpoint, host memory", "saving and loading", "the state", at_most=0.5)
    yield between("overload memory", "3 s", "1 s", at_most=1.05)
    for workload, peer in results:
        if peer.endswith(("replicas", "1 bucket")):
            yield between(workload, "independent", peer, at_least=0.9)
        elif peer.startswith("ideal, "):
            yield between(workload, peer, "troupe recorded", at_least=0.85)
        elif peer == "spelled out":
            yield between(workload, peer, "troupe's op", at_most=1.1)
        elif peer == "one by one":
            yield between(workload, "recorded", peer, at_most=1.1)
        elif peer == "on a group":
            yield between(workload, peer, "plain", at_most=1.5)
        elif peer in ("shard_weights", "tensor_workers"):
            most = 1.15 if workload.endswith("step") else None if workload.endswith("peak") else 0.3
            yield between(workload, peer, "a plain replica", at_most=most)
        elif peer == "op by op":
            yield between(workload, peer, "troupe recorded", at_least=2)
        elif peer == "sharded":
            is_all = "gradients" in workload
            yield between(workload, peer, "whole", at_most=None if is_all else 0.27)
        elif peer == "data-parallel":
            yield between(workload, "independent", peer, at_least=0.85)
        elif peer == "called":
            yield between(workload, peer, "frozen", at_most=1.03)
        elif peer == "with checksums":
            yield between(workload, peer, "without", at_most=1.1)
        elif peer == "ten times":
            yield between(workload, peer, "once", at_most=15)
        elif peer == "workspace":
            yield between(workload, peer, "limit", at_most=1)
            half = f"attention memory, {int(workload.split()[-1]) // 2}"
            yield Target((workload, "peak"), (half, "peak"), at_most=2.2)
        elif peer == "ideal":
            yield between(workload, peer, "troupe", at_least=0.9)

    copy = ("device copy", "raw")
    for workload in (workload for workload, peer in results if peer == "troupe"):
        ours = (workload, "troupe")
        for start, most in BETWEEN_GPUS.items():
            if workload.startswith(start):
                yield between(workload, "troupe", "raw", at_most=most)
        if workload.startswith("expression"):
            yield Target(ours, copy, at_least=0.8)
        elif workload.startswith("op ") and not workload.startswith("op and wait"):
            yield from op_targets(results, workload)
        elif workload.startswith("attention "):
            yield from attention_targets(workload)
        elif workload.startswith("kernel"):
            # Softmax has to read a row twice if no block can hold it.
            twice = "softmax" in workload and workload.endswith("x4194304")
            yield Target(ours, copy, at_least=0.55 if twice else 0.8)
            yield between(workload, "troupe", "torch", at_least=0.95)
        elif workload.startswith("thin product"):
            yield between(workload, "raw", "troupe")
        elif workload.startswith(("product", "transfer")):
            least = 0.98 if workload.startswith("product") else 0.95
            yield between(workload, "raw", "troupe", at_least=least)
