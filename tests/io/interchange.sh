#!/usr/bin/env bash
# Runs interchange.py with the packages that `./run test` installs. Takes the build folder.
set -euo pipefail
python=$1/python-tools/bin/python
[[ -x $python ]] || python=python3
if ! "$python" -c 'import ml_dtypes, numpy, safetensors' 2>/dev/null; then
  echo "Skipping: this needs the Python packages numpy, ml_dtypes and safetensors"
  exit 77
fi
"$python" -B "$(dirname "$0")/interchange.py" "$1/tests/copy_file"
