"""Files that NumPy and safetensors write pass through troupe, and those packages read them back.

It takes the path of the program copy_file.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

CODES = ["b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
SHAPES = [(), (0,), (5,), (3, 0, 2), (2, 3, 4)]
random = np.random.default_rng(1)


def sample(shape, dtype):
    values = np.asarray(random.uniform(0, 100, shape))
    return np.asarray(values > 50 if dtype == "b1" else values).astype(dtype)


def require_same(got, wanted, what):
    same_type = got.dtype == wanted.dtype.newbyteorder("=")
    if not (same_type and got.shape == wanted.shape and np.array_equal(got, wanted)):
        sys.exit(f"{what} came back as {got!r}, not {wanted!r}")


def check_npy(program, folder):
    arrays = {}
    cases = itertools.product(CODES, SHAPES, "<>", "CF", [1, 2, 3])
    large = [("f4", (3, 700, 1100), ">", "F", 1)]
    for number, (code, shape, byte_order, order, version) in enumerate([*cases, *large]):
        path = folder / f"données {number}.npy"
        arrays[path] = sample(shape, code).astype(byte_order + code, order=order)
        with path.open("wb") as file:
            np.lib.format.write_array(file, arrays[path], version=(version, 0))
    subprocess.run([program, *arrays], check=True)
    for (path, array), side in itertools.product(arrays.items(), ["host", "worker"]):
        require_same(np.load(f"{path}.{side}"), array, path.name)
    print(f"ok: {len(arrays)} .npy files")


def check_safetensors(program, folder):
    cases = itertools.product([*CODES, ml_dtypes.bfloat16], SHAPES)
    tensors = {f'層."{i}"': sample(shape, code) for i, (code, shape) in enumerate(cases)}
    files = {"full": (tensors, {"naïve": "a\n\\b"}), "bare": ({"x": sample((1,), "u1")}, None)}
    for name, (wanted, metadata) in files.items():
        save_file(wanted, folder / name, metadata)
        subprocess.run([program, folder / name], check=True)
        for side in ["host", "worker"]:
            with safe_open(folder / f"{name}.{side}", "numpy") as file:
                if file.metadata() != metadata or sorted(file.keys()) != sorted(wanted):
                    sys.exit(f"{name} came back with other names or metadata")
                for key, array in wanted.items():
                    require_same(file.get_tensor(key), array, key)
    print(f"ok: {len(tensors) + 1} tensors in safetensors files")


with tempfile.TemporaryDirectory() as scratch:
    check_npy(sys.argv[1], Path(scratch))
    check_safetensors(sys.argv[1], Path(scratch))
