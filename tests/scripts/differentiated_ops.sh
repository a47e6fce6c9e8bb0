#!/usr/bin/env bash
# Fails if a public op that can be differentiated is missing from the test of the gradient rules.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/../.."
source tests/scripts/public_ops.sh

# These give integers or bool, or depend on no floating tensor. An op that ends in _grad is itself a derivative.
# Those for 8-bit floats refuse to be differentiated.
constant='quantize|scaled_matmul|arg(max|min|sort)|any|all|isnan|(not_)?equal|(less|greater)(_equal)?|logical_.*|one_hot|arange_|.*_grad'
ops=$(declared include/troupe/ops/*.hpp | grep -Evx "$constant")
grep -qx softmax <<<"$ops"
if grep -vxF "$(grep -oP '\w+(?=\()' tests/grad/rules_test.cpp)" <<<"$ops"; then
  echo "These ops are missing from tests/grad/rules_test.cpp"
  exit 1
fi
