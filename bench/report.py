"""Runs each benchmark and its PyTorch peer in turn, and prints figures and ratios.

It also writes results.json and chart.svg. It fails if a result is wrong, and not if a
target is missed.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import chart
from targets import Results, targets

ON_GPU = [
    "overhead",
    "small_ops",
    "train",
    "gpt",
    "float8_loss",
    "fine_tuning",
    "resnet",
    "importing",
    "spelled",
    "python",
    "calling",
    "kernels",
    "ops",
    "attention",
    "libraries",
    "parallel",
    "layouts",
    "between",
    "serving",
    "encoder",
    "generation",
]
ANYWHERE = ["idle", "soak", "scaling", "checkpoints", "memory", "groups", "perplexity"]
ONLY_PYTHON = {
    "python": "from_python.py",
    "float8_loss": "float8_loss.py",
    "perplexity": "perplexity.py",
}
WITH_TORCH = ["small_ops", "train", "python", "kernels"]
# These have peers of their own, which can read what the C++ program has printed.
WITH_OWN_PEER = ["gpt", "resnet", "ops", "attention", "encoder", "generation"]
MORE_PEERS = {"generation": ["batching"]}
Row = dict[str, Any]


def find_gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.check_output(query, text=True).splitlines()
    except (OSError, subprocess.CalledProcessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names if visible is None else names[: len(visible.replace(",", " ").split())]


def commands(program: Path, gpu_count: int) -> list[list[str]]:
    """On one card, some run on stand-in GPUs, without the checks that would slow them."""
    build = program.parents[1]
    own = build / "python-tools" / "bin" / "python"
    python = [
        "env",
        f"PYTHONPATH={build / 'python'}",
        str(own) if own.exists() else sys.executable,
        "-B",
    ]
    script = Path(__file__).resolve().parents[1] / "scripts" / "stand_in.sh"
    start = ["env", "TROUPE_STAND_IN_STRICT=0"]
    if program.name in ONLY_PYTHON:
        return [[*python, str(Path(__file__).with_name(ONLY_PYTHON[program.name]))]]
    if program.name == "importing":
        script = Path(__file__).with_name("importing.py")
        has_torch = all(map(importlib.util.find_spec, ("torch", "transformers")))
        return [[*python[:2], sys.executable, "-B", str(script)]] if has_torch else []
    if program.name == "generation":
        return [[str(program)], [*python, str(Path(__file__).with_name("generation.py"))]]
    if program.name == "calling":
        both = [[str(program)], [*python, str(Path(__file__).with_name("calling.py"))]]
        other = ["env", "CUDA_VISIBLE_DEVICES=0"] if gpu_count > 1 else [*start, str(script), "8"]
        return both + [other + each for each in both]
    if program.name not in ("between", "layouts") or gpu_count > 1:
        return [[str(program)]]
    if program.name == "layouts":
        # Its gradients are large. Four ranks' kernels of this size still fit on the card together.
        start.append("NCCL_MAX_CTAS=24")
        return [[str(program)], *([*start, str(script), n, str(program)] for n in "24")]
    return [[*start, "TROUPE_STAND_IN_BRANCHES=1", str(script), n, str(program)] for n in "248"]


def measure(command: list[str], failed: list[str], cases: list[str]) -> list[Row]:
    """It gives the command the descriptions in `cases`, and adds those that it prints."""
    given = "\n".join(cases)
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        failed.append(" ".join(command))
    lines = done.stdout.splitlines()
    cases += [line for line in lines if line.startswith('{"case"')]
    rows = [json.loads(line) for line in lines if line.startswith('{"workload"')]
    for row in rows:
        spread = f"[{row['low']:.5g}, {row['high']:.5g}]"
        figure = f"{row['median']:9.5g} {spread:19} {row['unit']}"
        print(f"{row['workload']:44} {row['peer']:31}{figure}", flush=True)
    return rows


def judge(results: Results) -> list[Row]:
    rows = []
    for target in targets(results):
        ratio = target.ratio(results)
        if ratio is None:
            continue
        met = target.met_by(ratio)
        rows.append({"of": target.label(), "ratio": ratio, "target": target.bound(), "met": met})
        print(f"{target.label():60} {ratio:7.3f}  {target.bound():9}{'' if met else 'MISSED'}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the built benchmarks")
    parser.add_argument("--out", type=Path, help="a folder for the two files")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ANYWHERE + ON_GPU)}")
    options = parser.parse_args()
    for name in set(options.names) - {*ANYWHERE, *ON_GPU}:
        parser.error(f"there is no benchmark {name}")

    gpus = find_gpus() if (options.programs / ON_GPU[0]).exists() else []
    gpu = gpus[0] if gpus else None
    rows: list[Row] = []
    failed: list[str] = []
    print(f"{'workload':44} {'peer':31}{'median':>9} [10%, 90%]")
    for name in options.names or ANYWHERE + ON_GPU:
        if name in ON_GPU and gpu is None:
            print(f"{name}: skipped, since it needs a GPU and a build with CUDA")
            continue
        cases: list[str] = []
        for command in commands(options.programs.resolve() / name, len(gpus)):
            rows += measure(command, failed, cases)
        libtorch = options.programs.resolve() / f"{name}_libtorch"
        if libtorch.exists() and not options.no_torch:
            rows += measure([str(libtorch)], failed, cases)
        if name in WITH_TORCH + WITH_OWN_PEER and not options.no_torch:
            peers = ["peer" if name in WITH_TORCH else name, *MORE_PEERS.get(name, [])]
            theirs = []
            for peer in peers if importlib.util.find_spec("torch") else []:
                script = Path(__file__).with_name(f"torch_{peer}.py")
                theirs += measure([sys.executable, "-B", str(script), name], failed, cases)
            rows += theirs
            if not theirs:
                print(f"{name}: no figures for PyTorch; is it installed, with CUDA?")

    print()
    results = {(row["workload"], row["peer"]): row for row in rows}
    summary = {"gpu": gpu, "measurements": rows, "ratios": judge(results)}
    out = options.out or options.programs
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps(summary, indent=1) + "\n")
    (out / "chart.svg").write_text(chart.draw(results, gpu or "the host"), "utf-8")
    print(f"\nWrote results.json and chart.svg in {out}")
    if failed:
        sys.exit("Failed: " + "; ".join(failed))


if __name__ == "__main__":
    main()
