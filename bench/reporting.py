"""Printing a measurement for report.py."""

import json


def report(workload: str, peer: str, unit: str, samples: list[float]) -> None:
    ordered = sorted(samples)
    shares = {"low": 0.1, "median": 0.5, "high": 0.9}
    line = {key: ordered[int(at * (len(ordered) - 1))] for key, at in shares.items()}
    names = {"workload": workload, "peer": peer, "unit": unit}
    print(json.dumps(names | line | {"mean": sum(ordered) / len(ordered)}), flush=True)
