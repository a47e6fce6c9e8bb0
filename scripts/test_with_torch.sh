#!/usr/bin/env bash
# Runs the tests that need PyTorch, with conda-forge's build for the CPU, which is a small download.
# It needs micromamba, and build/ as `./run test` leaves it.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
folder=$root/build/torch-cpu

if [[ ! -x $folder/bin/python ]]; then
  version=$("$root/build/python-tools/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
    "python=$version" pytorch-cpu pip numpy ml_dtypes pytest hypothesis
fi
"$folder/bin/python" -m pip install --quiet --root-user-action ignore 'transformers>=5,<6' 'peft>=0.18,<1'
TROUPE_TEST_TORCH=1 PYTHONPATH=$root/build/python \
  "$folder/bin/python" -B -m pytest -q -rsfE -p no:cacheprovider \
  "$root"/tests/python/test_{fine_tuning,float8,habits,imported_ops,importing,interop,ops_beside_torch,transformers}.py
"$root/build/bench/resnet" --small | "$folder/bin/python" -B "$root/bench/torch_resnet.py" --small
PYTHONPATH=$root/build/python "$folder/bin/python" -B "$root/bench/importing.py" --small
bash "$root/tests/package/wheel.sh" "$folder/bin/python"
