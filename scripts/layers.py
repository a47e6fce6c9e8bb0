#!/usr/bin/env python3
"""Fails if a file includes one from a layer above its own. It takes the project's folder.

docs/architecture.md says what each layer is for.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From top to bottom. A file belongs to the longest of these that its path starts with.
LAYERS = [
    "src/api/",
    "src/api/programs/",
    "src/api/distributed/",
    "src/api/groups/",
    "src/api/ops/",
    "src/api/grad/",
    "src/api/send/",
    "include/troupe/",
    "src/actors/",
    "src/actors/collectives/",
    "src/actors/commands/",
    "src/actors/execution/",
    "src/actors/shared/",
    "src/job/",
    "src/compiler/",
    "src/compiler/passes/",
    "src/compiler/memory/",
    "src/compiler/lower/",
    "src/compiler/graph/",
    "src/schedule/",
    "src/device/",
    "kernels/",
    "src/core/",
    "include/troupe/core/",
]
# These are above all of those, and see only their own folder and the public headers.
ON_THE_PUBLIC_API = ["src/train/", "src/serve/", "src/pipeline/", "src/io/", "examples/", "bench/"]
ON_THE_PUBLIC_API += ["src/generate/", "src/models/", "src/import/", "python/"]
# The library's own uses may also have these, which know nothing of troupe.
HELPERS = ("digest", "lru_cache", "prefetch", "scope_exit", "start_thread", "warning")
UTILITIES = [f"src/core/{name}.hpp" for name in HELPERS]
# And the few calls that are not public.
UTILITIES += ["src/api/internal.hpp", "src/api/grad/pullback.hpp"]
UTILITIES += ["src/api/programs/held_call.hpp", "src/api/send/model_watch.hpp"]
UTILITIES += ["src/api/programs/batch_trace.hpp", "src/api/groups/agreement.hpp"]
UTILITIES += ["src/api/distributed/shares.hpp", "src/api/ops/generation.hpp"]
UTILITIES += ["src/api/programs/pure_call.hpp", "src/api/ops/narrowed.hpp"]
UTILITIES += ["src/api/ops/float8_copy.hpp"]
# `device_info --check` measures with the benchmarks' code, and they time the examples' models.
# A trainer's stages take their turns as a pipeline's do, and its checkpoints are safetensors.
SHARED = {
    "python/": ["src/core/scope_exit.hpp"],
    "src/train/": [
        "src/pipeline/order.hpp",
        "src/pipeline/drawing.hpp",
        "src/io/safetensors_writer.hpp",
    ],
    "src/generate/": [
        f"src/serve/{name}.hpp" for name in ("latency_histogram", "request", "weights")
    ],
    "src/models/": ["src/io/file.hpp", "src/io/json.hpp"],
    "src/import/": ["src/io/file.hpp", "src/io/identify.hpp", "src/io/json.hpp"],
    "examples/": ["bench/collective_case.hpp", "bench/raw_nccl.hpp"],
    "bench/": ["examples/encoder.hpp", "examples/gpt.hpp"],
}
# The only places in the library that may include another library's headers.
OWNERS = {
    r"caf/|concurrentqueue/": ("src/actors/",),
    r"cuda|cublas|cudnn|nccl|nvrtc|nvtx": (
        "src/device/cuda/",
        "kernels/",
        "include/troupe/cuda.hpp",
    ),
    r"mpi\.h": ("src/device/mpi.cpp",),
}
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def layer_of(path: str) -> str | None:
    matches = [layer for layer in LAYERS + ON_THE_PUBLIC_API if path.startswith(layer)]
    return max(matches, key=len, default=None)


def resolve(root: Path, source: Path, name: str) -> str | None:
    """The project's file that an include names, or None for another library's."""
    for folder in (source.parent, root / "src", root / "include", root):
        if (folder / name).is_file():
            return (folder / name).resolve().relative_to(root).as_posix()
    return None


def may_include(layer: str, target: str) -> bool:
    other = layer_of(target)
    if layer in ON_THE_PUBLIC_API:
        is_utility = layer.startswith("src/") and target in UTILITIES
        is_shared = target in SHARED.get(layer, [])
        return other == layer or target.startswith("include/") or is_utility or is_shared
    return other in LAYERS[LAYERS.index(layer) :]


def faults(root: Path, source: Path) -> Iterator[str]:
    path = source.relative_to(root).as_posix()
    layer = layer_of(path)
    if layer is None:
        yield f"{path}: its folder is in no layer; add it to scripts/layers.py"
        return
    for number, line in enumerate(source.read_text("utf-8").splitlines(), 1):
        if not (found := INCLUDE.match(line)):
            continue
        if target := resolve(root, source, found[1]):
            if not may_include(layer, target):
                yield f"{path}:{number}: {layer} must not include {target}"
        elif not path.startswith(("examples/", "bench/")):
            for library, owners in OWNERS.items():
                if re.match(library, found[1]) and not path.startswith(owners):
                    yield f"{path}:{number}: only {', '.join(owners)} may include {found[1]}"


def main() -> None:
    root = Path(sys.argv[1]).resolve()
    sources = [
        path
        for folder in ("include", "src", "kernels", "examples", "bench", "python")
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh")
    ]
    if found := [fault for source in sources for fault in faults(root, source)]:
        sys.exit("\n".join(found))
    print(f"The includes of {len(sources)} files point down the layers")


if __name__ == "__main__":
    main()
