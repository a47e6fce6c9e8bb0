#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and runs it. Takes a Python that has PyTorch.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")/../..
wheel=$("$root/scripts/build_wheel.sh")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH LD_LIBRARY_PATH

/usr/bin/python3 -m venv .
bin/pip install --quiet --disable-pip-version-check "$wheel"
bin/python - <<'END'
import os, re, troupe
with troupe.Runtime(workers=2) as runtime:
    x = runtime.worker(0).full((2, 3), 2)
    assert (x @ x.T).to(runtime.worker(1)).tolist() == [[12, 12], [12, 12]]
loaded = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
own = [each for each in loaded if re.search("troupe|caf|blas|zip|fmt|mpi|cudart|cudnn|nccl|nvrtc", each)]
assert any("caf" in each for each in own)
assert not (outside := [each for each in own if not each.startswith(os.getcwd())]), outside
END

packages=$(echo "$folder"/lib/python*/site-packages)
for order in "troupe, torch" "torch, troupe"; do
  "$1" -c "
import sys
sys.path.append('$packages')
import $order
model = troupe.from_torch(torch.nn.ReLU(), torch.zeros(2))
with troupe.Runtime(workers=1) as runtime:
    assert model({}, runtime.worker(0).upload([-1.0, 2.0, 3.0]))[0].tolist() == [0, 2, 3]"
done
