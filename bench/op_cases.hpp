// Every op's cases, for ops.cpp. torch_ops.py has the same ops under the same names.
#pragma once

#include "op_inputs.hpp"

namespace bench {

/// `n` is the case's own number: an axis, a k, a count.
using Op = std::function<troupe::Tensors(const troupe::Tensors& x, int n)>;

struct OpCase {
  /// A public function. What follows a space tells its uses apart.
  std::string op;
  Op run;
  std::string label;
  std::vector<Input> inputs;
  int n = 0;
  /// It is held to a share of a copy's bandwidth.
  bool streams = false;
};

/// The long axes are divided by `smaller`.
std::vector<OpCase> op_cases(std::int64_t smaller);

}  // namespace bench
