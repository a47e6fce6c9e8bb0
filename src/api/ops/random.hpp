// Random draws, for ops that make one as part of their work.
#pragma once

#include <troupe/random.hpp>

#include "api/send/call.hpp"

namespace troupe::detail {

/// The generator for the next op that is sent, which fills `tensor` with draws.
Generator take_counters(const Call& call, const Tensor& tensor, Generator* generator);

}  // namespace troupe::detail
