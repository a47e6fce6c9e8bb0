#!/usr/bin/env bash
# Builds host-only, with no MPI, and runs the host tests under "address" (with UBSan) or "thread".
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
source "$root/scripts/common.sh"
build=$root/build-$1
sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
# ThreadSanitizer does not follow fences, and GCC warns of the queue's.
[[ $1 == address ]] || sanitizers="-fsanitize=thread -Wno-tsan"

configure "$build" -DTROUPE_CUDA=OFF -DTROUPE_MPI=OFF -DTROUPE_BENCH=OFF -DTROUPE_WERROR=ON \
  -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_CXX_FLAGS_SANITIZED="$sanitizers -Og -g1"
cmake --build "$build" --target troupe_tests planted_race static_runtime

export TROUPE_TEST_REPEATS=50 TROUPE_TEST_REQUESTS=3200 OPENBLAS_NUM_THREADS=1
# Some tests capture stderr, and would swallow a report.
export ASAN_OPTIONS=log_path=stdout UBSAN_OPTIONS=log_path=stdout
export TSAN_OPTIONS="log_path=stdout suppressions=$root/tests/tsan.supp halt_on_error=1"
# The sanitizers of older compilers need the address space laid out as they expect.
run() { if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi; }
filter='-*/cuda*'
# These only check kernels' arithmetic, which one thread does, and take minutes here.
[[ $1 == address ]] || filter+=':On/Reductions.*:On/Softmax.*:On/Products.*:On/Elementwise.*'
[[ $1 == address ]] || filter+=':On/Expressions.*:On/Loss.*:On/Regions.*:On/Random.EachDistribution*:On/Copies.Transpose*:On/ManyShapes.*'
# These spend minutes on large tensors, and smaller tests take the same paths between threads.
[[ $1 == address ]] || filter+=':On/Training.AnyNumberOfWorkers*:On/Layouts.OneForwardOneBackwardHolds*'
# Many shards, so that no core is idle while the last ones run. Some tests mostly wait.
export GTEST_TOTAL_SHARDS=24
# A shard that fails shows all of its output, whose last test is the one that a crash was in.
run_shard() {
  local output status=0
  output=$(run "$@" 2>&1) || status=$?
  if ((status == 0)); then grep -E '^\[  (PASSED|SKIPPED) +\] [0-9]' <<<"$output" && return; fi
  printf '%s\nShard %s has failed, with status %s.\n' "$output" "$GTEST_SHARD_INDEX" $status
  return 1
}
export -f run run_shard
# shellcheck disable=SC2016
seq 0 $((GTEST_TOTAL_SHARDS - 1)) | xargs -P $(($(nproc) + 1)) -I{} env GTEST_SHARD_INDEX={} \
  bash -c 'run_shard "$@"' shard "$build/tests/troupe_tests" --gtest_filter="$filter"
unset GTEST_TOTAL_SHARDS
run "$build/tests/static_runtime"

# expect_race PATTERN [argument]
expect_race() {
  local report
  report=$(run "$build/tests/planted_race" "${@:2}" 2>&1) || true
  grep "SUMMARY.*data race.*$1" <<<"$report" && return
  printf 'ThreadSanitizer has missed a planted race. It printed:\n%s\n' "$report" >&2
  return 1
}
if [[ $1 == thread ]]; then
  expect_race planted_race.cpp
  expect_race ' in .*free' delete
fi
