"""PyTorch's side of gpt.cpp. It reads that program's output, and trains the same models.

Each runs with two numerics, and the better figure of the two counts. *Autocast* keeps the residual
stream and the norms in f32. *bf16* casts every weight, and so computes all in bf16 as troupe does.

It fails if its losses are more than 1% from troupe's. In 8 bits that is 2%, and it is 10% for BERT,
whose dropout draws other masks. Its compiler starts with empty caches.
"""

import gc
import importlib.util
import os
import statistics
import sys
import tempfile
import time

import torch
from reporting import report
from torch_inputs import Case, read_cases, scrambled
from torch_models import MODELS
from torch_peer import Work, as_graph, wall_seconds

STEPS_IN_A_MEAN = 10
# By workload and unit.
Figures = dict[tuple[str, str], list[float]]


def batches_for(case: Case, vocabulary: int) -> torch.Tensor:
    draws = (scrambled(0, torch.Size(case["batches"]).numel(), "cuda") >> 40) & 0xFFF
    tokens = (draws**3 * vocabulary) >> 36
    tokens[1::2] = (7 * tokens[:-1:2] + 1) % vocabulary
    return tokens.view(case["batches"])


class Run:
    def __init__(self, case: Case, compiled: bool, autocast: bool) -> None:
        model = MODELS[case["case"]](case, autocast)
        self.parameters = model.parameters
        self.batches = batches_for(case, model.vocabulary)
        self.batch = self.batches[0].clone()
        self.rate, self.total = torch.zeros([], device="cuda"), torch.zeros([], device="cuda")
        # Muon takes every matrix but the first, which is the embedding.
        has_muon = case["case"].endswith("muon")
        vectors, matrices = ([w for w in self.parameters if w.dim() == rank] for rank in (1, 2))
        groups = [
            {"params": vectors, "weight_decay": 0},
            {"params": matrices[:1] if has_muon else matrices, "weight_decay": 0.1},
        ]
        adam = torch.optim.AdamW(groups, self.rate, (0.9, 0.95), fused=True, capturable=True)
        self.updates: list[Work] = [adam.step]
        if has_muon:
            self.updates.append(torch.compile(torch.optim.Muon(matrices[1:], self.rate).step))
        self.loss = model.compiled_loss() if compiled else model.loss
        self.work: Work = self.step
        self.steps = 0

    def step(self) -> None:
        loss = self.loss(self.batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1)
        for update in self.updates:
            update()
        for each in self.parameters:
            each.grad = None
        self.total += loss.detach()

    def capture(self) -> None:
        self.work = as_graph(self.step)

    def train(self, steps: int, first: Work | None = None) -> float:
        """Returns their mean loss."""
        self.total.zero_()
        for _ in range(steps):
            self.batch.copy_(self.batches[self.steps % len(self.batches)])
            self.steps += 1
            self.rate.fill_(1e-4 * min(1, self.steps / 50))
            (first or self.work)()
        return float(self.total) / steps


def measure(case: Case, compiled: bool, autocast: bool) -> Figures:
    """Raises unless the losses agree."""
    name = case["case"]
    start = time.perf_counter()
    run = Run(case, compiled, autocast)
    torch.cuda.reset_peak_memory_stats()
    losses = [run.train(1, run.capture if compiled else None)]
    first_step = time.perf_counter() - start
    troupes = case["losses"][0 if compiled else 1]
    losses += [run.train(STEPS_IN_A_MEAN) for _ in troupes[1:]]
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(troupes, losses, strict=True))

    if not gap < {"bert": 0.1, "llama1b fp8": 0.02}.get(name, 0.01):
        raise RuntimeError(f"wrong result: {name}, {autocast=}: {troupes} against {losses}")
    figures = {
        (name, "us a step"): [wall_seconds(run.work, 10) * 1e6 for _ in range(5)],
        (f"{name} memory", "GiB"): [torch.cuda.max_memory_allocated() / 2**30],
        (f"{name} losses", "% apart"): [100 * gap],
    }
    return figures | ({(f"{name} first step", "s"): [first_step]} if compiled else {})


def report_peer(peer: str, case: Case, compiled: bool) -> None:
    both = {}
    for numerics in ("autocast", "bf16"):
        both[numerics] = measure(case, compiled, numerics == "autocast")
        torch.compiler.reset()
        gc.collect()
    for workload, unit in both["bf16"]:
        samples = {numerics: figures[workload, unit] for numerics, figures in both.items()}
        for numerics, own in samples.items():
            report(workload, f"{peer}, {numerics}", unit, own)
        report(workload, peer, unit, min(samples.values(), key=statistics.median))


def main() -> None:
    if not torch.cuda.is_available():
        return
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        for case in read_cases():
            report_peer("torch compiled graph", case, compiled=True)
            if len(case["losses"]) > 1:
                report_peer("torch", case, compiled=False)
            if case["case"] != "llama1b":
                continue
            if importlib.util.find_spec("torchao") is None:
                print("gpt: no figures for torchao; is it installed?", file=sys.stderr)
            else:
                report_peer("torchao compiled graph", case | {"case": "llama1b fp8"}, compiled=True)


if __name__ == "__main__":
    main()
