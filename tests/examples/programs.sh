#!/usr/bin/env bash
# Runs the example programs as a user would. Takes the folder that holds them.
# TROUPE_TEST_DATA says where Fashion-MNIST is, if not where Debian puts it.
set -euo pipefail
programs=$1
data=${TROUPE_TEST_DATA:-/usr/share/datasets/fashion-mnist}

# expect STATUS PATTERN COMMAND...: STATUS is "succeeds" or "fails". Leaves the text in $output.
expect() {
  local wanted=$1 pattern=$2 status=succeeds
  shift 2
  output=$("$programs/$1" "${@:2}" 2>&1) || status=fails
  if [[ $status != "$wanted" ]] || ! grep -Eq -- "$pattern" <<<"$output"; then
    printf 'FAILED: %s\nexpected: it %s, with /%s/\ngot: it %s, with\n%s\n' \
      "$*" "$wanted" "$pattern" "$status" "$output"
    exit 1
  fi
  echo "ok: $*"
}

# reaches LEAST: the last line of $output ends in at least this number.
reaches() {
  tail -n 1 <<<"$output" | awk -v least="$1" '{ print "    " $0; exit !($NF >= least) }'
}

expect succeeds '^34 79$' hello
expect succeeds 'GB/s' device_info --workers 2
expect succeeds '^All values are right$' device_info --check --backend host --workers 3
# Six ordered pairs with and without peer access, and six collectives.
[[ $(grep -Ec '^copy . to ., peer access .* ok$' <<<"$output") == 6 ]]
[[ $(grep -Ec '^copy . to ., through the host .* ok$' <<<"$output") == 6 ]]
[[ $(grep -Ec '^[a-z_]+ +[0-9.]+ +[0-9.]+ +ok$' <<<"$output") == 6 ]]
expect succeeds '^all_to_all .* ok$' device_info --check --workers 1
expect succeeds '^frame accuracy 0\.[0-9]{4}$' speech_frames --layers 2 --width 128 --states 40 --frames 20000
grep -q generated <<<"$output"
reaches 0.9

for schedule in --gpipe --split-sms; do
  expect succeeds 'bubble' pipeline $schedule
  reaches 0.9
done

# The table has 49 MiB, and the server makes a copy.
expect succeeds '^near row 199999: 199999 ' nearest_neighbours --backend host --workers 8 --rows 200000 --memory 40
grep -q '^near row 100000: 100000 ' <<<"$output"
expect fails 'memory' nearest_neighbours --backend host --workers 1 --rows 200000 --memory 40
expect succeeds 'right to (9|1[0-9]) digits' conjugate_gradients --workers 3 --size 500
expect succeeds '^Every layout agrees' check_layouts --workers 4 --steps 1 --batch 6 --context 8
[[ $(grep -c ' ok$' <<<"$output") == 13 ]]

expect succeeds '--epochs' train_mlp --help
expect fails '--batch' train_mlp --batch 0
expect fails 'tpu' train_mlp --backend tpu
expect fails 'no-such-folder: cannot open' train_mlp --data no-such-folder

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
expect fails 'no/model: cannot write it' train_mlp --data "$data" --backend host --save "$scratch/no/model"
[[ $output != *epoch* ]]
expect succeeds '^test accuracy 0\.[0-9]{4}$' train_mlp --data "$data" --backend host --epochs 1 \
  --save "$scratch/model"
grep -q 'host back end.*2 workers' <<<"$output"
reaches 0.83
expect succeeds '^step 60/60' train_cnn --data "$data" --backend host --steps 60 --batch 64 --channels 8
reaches 0.7
expect succeeds 'images/s, latency' serve --data "$data" --weights "$scratch/model"
reaches 0.83
expect succeeds '^troupe_server_accepted_total.* 10000$' serve --data "$data" --weights "$scratch/model" --clients 3 --metrics

expect succeeds '^mean loss 0\.[0-6]' train_by_hand --data "$data" --backend host

expect succeeds '^validation loss [0-9]\.[0-9]{4}$' train_gpt --backend host --steps 40
grep -q 'step 40/40  loss .* tokens/s' <<<"$output"
# Guessing gives 5.5.
tail -n 1 <<<"$output" | awk '{ print "    " $0; exit !($NF < 3.5) }'
head -c 3000 "$programs/hello" >"$scratch/binary"
few=(--text "$scratch/binary" --steps 4 --batch 3 --context 16 --seed 2 --workers 2)
expect succeeds 'step 4/4' train_gpt "${few[@]}" --save "$scratch/unbroken"
expect succeeds 'step 2/4' train_gpt "${few[@]}" --save "$scratch/broken" --stop-after 2
expect succeeds 'step 4/4' train_gpt --workers 2 --resume "$scratch/broken" --save "$scratch/resumed"
cmp "$scratch/unbroken" "$scratch/resumed"
validation=$(tail -n 1 <<<"$output" | cut -c -21)
expect succeeds "^$validation" train_gpt --resume "$scratch/broken" --workers 4 --stages 2 --micro-batches 2 --shard-optimizer
expect succeeds "^$validation" train_gpt --resume "$scratch/broken" --backend host --stages 6
expect succeeds "^$validation" train_gpt --resume "$scratch/broken" --backend host --stages 2 --tensor-workers 3
expect succeeds "^$validation" train_gpt --resume "$scratch/broken" --workers 4 --tensor-workers 2 --shard-weights
# The model's weights, gradients and state are over 12 MiB.
limited=(train_gpt --memory-limit 10 --steps 4 --batch 4 --context 16)
expect fails 'out of device memory' "${limited[@]}" --workers 4
expect succeeds '^step 2/4' "${limited[@]}" --workers 4 --shard-weights --stop-after 2 --save "$scratch/limited"
expect succeeds '^step 4/4' "${limited[@]}" --tensor-workers 4 --resume "$scratch/limited"
expect fails 'at most 6 stages' train_gpt --stages 7
expect fails 'needs 2 workers, but the group has 3' train_gpt --stages 2 --workers 3
printf '\x01\x00\xe8\x03\x02\x00\x03\x00' >"$scratch/four tokens"
expect succeeds '^validation loss [0-9]' train_gpt --tokens "$scratch/four tokens" --steps 2
expect fails 'needs 1001 different tokens, but the model has 256' train_gpt --resume "$scratch/broken" --tokens "$scratch/four tokens"
expect fails 'not a checkpoint of train_gpt' train_gpt --resume "$scratch/model"
expect fails 'wte.weight' train_gpt --weights "$scratch/model"
expect fails 'at least 4 are needed' train_gpt --text /dev/null
expect fails 'cannot read it: Is a directory' train_gpt --text "$scratch"
expect fails 'which is an input' train_gpt --text "$scratch/binary" --save "$scratch/./binary"
expect fails 'context cannot change' train_gpt --resume "$scratch/broken" --context 4
expect fails 'model cannot change' train_gpt --resume "$scratch/broken" --model gpt2
expect fails 'at most 64' train_gpt --context 65

short=(--data "$data" --epochs 2 --batch 5000 --seed 3 --workers 2)
expect succeeds 'epoch 2/2' train_mlp "${short[@]}" --save "$scratch/unbroken"
expect succeeds 'epoch 1/2' train_mlp "${short[@]}" --save "$scratch/broken" --stop-after 1
expect succeeds 'epoch 2/2' train_mlp --data "$data" --workers 2 --resume "$scratch/broken" --save "$scratch/resumed"
cmp "$scratch/unbroken" "$scratch/resumed"
truncate --size=-1 "$scratch/broken"
expect fails 'broken: it is cut off' train_mlp --resume "$scratch/broken"

TROUPE_TRACE=$scratch/trace.json expect succeeds '^34 79$' hello
grep -q '"name":"all_reduce"' "$scratch/trace.json"
if [[ -f $programs/../tests/libnvtx_spy.so ]]; then
  NVTX_INJECTION64_PATH=$programs/../tests/libnvtx_spy.so expect succeeds '^range: softmax writes f32' hello
fi
for _ in $(seq "${TROUPE_TEST_REPEATS:-3}"); do "$programs/../tests/static_runtime"; done

expect succeeds 'back end' train_mlp --data "$data" --epochs 1 --batch 20000
if grep -q 'cuda back end' <<<"$output"; then
  expect succeeds 'matches' custom_kernel
  if [[ -x $programs/libtorch_module ]]; then
    expect succeeds 'replicas are identical' libtorch_module
    reaches 0.9
  fi
  for workers in 1 4; do
    expect succeeds 'cuda back end' train_mlp --data "$data" --workers $workers
    reaches 0.885
  done
else
  expect fails 'CUDA was asked for, but' train_mlp --data "$data" --backend cuda
  echo "skipped: custom_kernel and ten epochs, which need a GPU"
fi
