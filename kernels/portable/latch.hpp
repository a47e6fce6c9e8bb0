// Lets later kernels know that an earlier one has failed.
#pragma once

#include <algorithm>

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// A thread for each flag, since each read goes to the host's memory.
struct LatchElement {
  float* latch;
  op::LatchFailure list;

  TROUPE_SHARED void operator()(Index i) const {
    if (i < list.count && list.flags[i]->raised != 0) *latch = 1;
  }
};

template <class Machine>
void run(Machine& machine, const op::LatchFailure& list, Views views, Flag* /*flag*/) {
  // A graph needs the kernel even if its first run has no flags.
  machine.each(std::max<Index>(list.count, 1), LatchElement{views[0].as<float>(), list});
}

}  // namespace troupe::detail::kernels
