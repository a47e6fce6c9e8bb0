#!/usr/bin/env bash
# Runs jobs under mpirun, on loopback. Takes the build folder, and "host" or "cuda".
# On CUDA each process claims a host of its own, so that NCCL lets them share one card.
set -euo pipefail
build=$1 backend=$2
data=${TROUPE_TEST_DATA:-/usr/share/datasets/fashion-mnist}
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1

if [[ $backend == cuda ]]; then
  # With no GPU, its status ends this script as skipped.
  "$build/tests/troupe_tests" --need-gpu --gtest_filter=none --gtest_brief=1
fi

launch() {
  timeout 300 mpirun --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
    --mca oob_tcp_if_include lo --mca btl_vader_single_copy_mechanism none -n "$@"
}
# shellcheck disable=SC2016
job() { launch "$1" bash -c 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"' job "${@:2}"; }

echo "== A stage in each of 2 processes"
TROUPE_TEST_JOB_WORKERS=1 job 2 "$build/tests/troupe_tests" --gtest_brief=1 \
  --gtest_filter="*EachHaveAStageOfOneReplica/${backend/cuda/cuda0}"

for layout in "2 2" "4 1"; do
  read -r processes workers <<<"$layout"
  echo "== $processes processes of $workers workers"
  TROUPE_TEST_JOB_WORKERS=$workers job "$processes" "$build/tests/troupe_tests" --gtest_brief=1 \
    --gtest_filter="*UnderMpirun/${backend/cuda/cuda0}"
done

# train PROCESSES WORKERS EPOCHS LEAST_ACCURACY
train() {
  job "$1" "$build/examples/train_mlp" --data "$data" --backend "$backend" --workers "$2" --epochs "$3" |
    awk -v least="$4" 'NR == 1 { print } END { print; exit !(/^test accuracy/ && $NF >= least) }'
}

job 2 "$build/examples/train_gpt" --backend "$backend" --shard-weights --steps 2 --batch 3 --context 16 |
  grep -a '^validation loss [0-9]'
job 2 "$build/examples/train_gpt" --backend "$backend" --workers 1 --stages 2 --schedule interleaved \
  --steps 4 --batch 3 --context 16 | grep -a '^validation loss [0-9]'
if [[ $backend == cuda ]]; then
  train 2 2 10 0.885
  train 4 1 10 0.885
else
  train 2 2 1 0.83
  launch 2 "$build/tests/own_mpi" | grep -c '^sum 42$' | grep -x 2
  launch 2 "$build/tests/own_mpi" single | grep -c 'thread level is too low' | grep -x 2
  launch 2 "$build/tests/endings" slow host | grep -x saved
  launch 2 "$build/tests/endings" exit host 0 | grep 'has shut down without calling it'
  status=0
  launch 2 "$build/tests/endings" exit host 3 >/dev/null 2>&1 || status=$?
  [[ $status == 3 ]]
fi
