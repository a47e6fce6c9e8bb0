#!/usr/bin/env bash
# Runs a Python test with the packages that `./run test` installs, or skips it if any is missing.
#   with_python.sh BUILD_FOLDER PACKAGE,PACKAGE... SCRIPT [ARGUMENTS]
set -euo pipefail
python=$1/python-tools/bin/python
[[ -x $python ]] || python=python3
if ! "$python" -c "import $2" 2>/dev/null; then
  echo "Skipping: this needs the Python packages ${2//,/, }"
  exit 77
fi
"$python" -B "${@:3}"
