#!/usr/bin/env bash
# Runs the rules' own tests and the CUDA suite on 2 and on 4 stand-in GPUs. Takes the test program.
set -euo pipefail
tests=$1
stand_in=$(dirname "$(readlink -f "$0")")/../../scripts/stand_in.sh

# With no GPU this ends the script with status 77, before anything is downloaded.
"$tests" --need-gpu --gtest_brief=1 --gtest_filter=-*

export TROUPE_STAND_IN_BRANCHES=1
status=0
# on GPUS FILTER
on() {
  echo "== $2 on $1 stand-in GPUs"
  "$stand_in" "$1" "$tests" --gtest_brief=1 --gtest_filter="$2" || status=1
}
on 2 'StandIn*'
on 2 '*/cuda*'
on 4 '*/cuda0'
exit $status
