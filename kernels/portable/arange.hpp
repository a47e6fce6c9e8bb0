// Evenly spaced values.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

struct ArangeElement {
  void* out;
  DType type;
  Index stride;
  op::Arange arange;
  bool floating;

  TROUPE_SHARED void operator()(Index i) const {
    if (floating) {
      store(out, type, i * stride, arange.start.real + (static_cast<double>(i) * arange.step.real));
    } else {
      store(out, type, i * stride, plus(arange.start.integer, times(i, arange.step.integer)));
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::Arange& arange, Views views, Flag* /*flag*/) {
  const View& out = views[0];
  machine.each(out.size(0),
               ArangeElement{out.data, out.type, out.stride(0), arange, is_floating(out.type)});
}

}  // namespace troupe::detail::kernels
