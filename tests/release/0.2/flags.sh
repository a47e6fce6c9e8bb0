#!/usr/bin/env bash
# The flags that release 0.2 added to the installed programs. Takes the folder that holds them.
set -euo pipefail
programs=$(readlink -f "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# expect STATUS PATTERN PROGRAM FLAGS...
expect() {
  local status=0 output
  output=$("$programs/$3" "${@:4}" --backend host 2>&1) || status=$?
  ((status == $1)) && grep -Eq -- "$2" <<<"$output" && return
  printf '%s\nFAILED: %s, with status %s, for /%s/\n' "$output" "${*:3}" $status "$2"
  exit 1
}

expect 0 'All values are right' device_info --check

seq 1000 >text
expect 0 '4 layers of width 128; batches of 16 x 64' train_gpt --text text --steps 0
expect 0 'step 1/2' train_gpt --text text --model tiny --steps 2 --batch 2 --context 8 --seed 2 \
  --save half --stop-after 1
expect 0 'step 2/2' train_gpt --resume half --workers 4 --stages 2 --micro-batches 1 --shard-optimizer
printf '\1\0\2\0\3\0\4\0' >ids
expect 0 '^4 tokens' train_gpt --tokens ids --steps 0

# These two need a download to go further.
expect 1 'absent-model' train_gpt --text text --weights absent-model
expect 1 'absent-model' embed --weights absent-model --workers 1 --heads 6 --tokens ids --requests 2 \
  --max-length 9 --clients 2 --save out.npy

echo "Every flag works"
