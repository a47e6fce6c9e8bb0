#!/usr/bin/env bash
# Checks the format of every source file, and runs clang-tidy on all that the build compiles,
# or on the units whose paths match the argument.
# It needs build/ as `./run test` leaves it, with CUDA.
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
source "$root/scripts/common.sh"
cd "$root"

tracked() { git ls-files --cached --others --exclude-standard "$@"; }
tracked '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs clang-format-19 --dry-run --Werror
tracked run .ci/run '*.sh' | xargs shellcheck --external-sources --source-path=.

install_python_packages 'ruff>=0.6,<1' 'mypy>=1.10,<2'
tracked '*.py' | xargs build/python-tools/bin/ruff format --no-cache --quiet --diff
tracked '*.py' | xargs build/python-tools/bin/ruff check --no-cache --quiet
# The built package has the stubs. The folder of its sources would hide it.
tracked '*.py' ':!tests' ':!python/troupe' | MYPYPATH=build/python xargs build/python-tools/bin/mypy --strict --ignore-missing-imports \
  --cache-dir build/python-tools/cache --no-error-summary
(cd build/python && ../python-tools/bin/mypy --strict --cache-dir ../python-tools/cache --no-error-summary --package troupe)

# clang cannot read nvcc's command lines, and looks for a header that CUDA 13 no longer has.
toolkit=$(dirname "$(dirname "$(sed -n 's/^CUDAToolkit_NVCC_EXECUTABLE:.*=//p' build/CMakeCache.txt)")")
mkdir -p build/lint
: >build/lint/texture_fetch_functions.h
jq --arg flags "-std=c++20 -x cuda --cuda-host-only --cuda-gpu-arch=sm_90 --cuda-path=$toolkit
    -Wno-unknown-cuda-version -isystem $PWD/build/lint -isystem $toolkit/include/cccl" '
  map(if .file | endswith(".cu") then
    .command = ([$flags | scan("\\S+")] + [.command | scan(" (-[ID]\\S+)")[]]
                + [.command | scan(" -isystem[= ](\\S+(?:cutlass\\S+|/generated))")[] | "-isystem" + .] + ["-c", .file]
                | "clang++ " + join(" "))
  else . end)' build/compile_commands.json >build/lint/compile_commands.json

# The static analyser spends minutes on the branches inside GoogleTest's macros, and in kernels.
# The stand-ins define NVIDIA's functions under our own parameter names. That is reported in
# NVIDIA's headers, where no NOLINT can go.
jq --raw-output --arg only "${1:-}" '[.[].file | select(test($only) and (test("/site-packages/") | not))] | unique[] |
  if test("/tests/stand_in/") then
    "--checks=-clang-analyzer-*,-readability-inconsistent-declaration-parameter-name " + .
  elif test("/tests/|\\.cu$") then "--checks=-clang-analyzer-* " + . else . end' build/lint/compile_commands.json |
  xargs -P "$(nproc)" -L 1 clang-tidy-22 -p build/lint --config-file=.clang-tidy --quiet 2>&1 |
  { grep -Ev '^[0-9]+ warnings? generated' || true; }
