#!/usr/bin/env bash
# Runs the cases of endings.cpp that need one process. Takes the folder of the tests, and "host" or "cuda".
set -euo pipefail
program=$1/endings backend=$2

if [[ $backend == cuda ]]; then
  # With no GPU, its status ends this script as skipped.
  "$1/troupe_tests" --need-gpu --gtest_filter=none --gtest_brief=1
fi

# expect STATUS LINES PATTERN CASE [NUMBER]: that many lines match.
expect() {
  local status=0 output
  output=$(timeout 60 "$program" "$4" "$backend" "${@:5}" 2>&1) || status=$?
  if [[ $status != "$1" || $(grep -Ec "$3" <<<"$output") != "$2" ]]; then
    printf 'FAILED: %s ended with %s, and said\n%s\n' "${*:4}" "$status" "$output"
    exit 1
  fi
}

for status in 3 0 3; do expect $status 1 '^still buffered$' exit $status; done
expect 0 5 'not survive fork|^child ended with 0, and x is 7$' fork
if [[ $backend == host ]]; then
  for threads in 0 2 4 6; do expect 0 3 'cannot start a thread' threads $threads; done
fi

log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$program" stop "$backend" >"$log" 2>&1 &
until [[ $(cut -d ' ' -f 3 "/proc/$!/stat") == T ]]; do sleep 0.05; done
sleep 3
kill -CONT $!
wait $!
diff - "$log" <<<'no error'
