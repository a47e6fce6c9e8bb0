#!/usr/bin/env bash
# Runs pretrained.py with the packages that `./run test` installs. Takes the build folder.
set -euo pipefail
python=$1/python-tools/bin/python
[[ -x $python ]] || python=python3
if ! "$python" -c 'import huggingface_hub, numpy, safetensors' 2>/dev/null; then
  echo "Skipping: this needs the Python packages huggingface_hub, numpy and safetensors"
  exit 77
fi
"$python" -B "$(dirname "$0")/pretrained.py" "$1"
