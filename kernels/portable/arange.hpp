// Evenly spaced values.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

template <class T>
struct ArangePack {
  op::Arange arange;

  TROUPE_SHARED Pack<T, pack_size<T>> operator()(Index number) const {
    const Index first = number * pack_size<T>;
    Pack<T, pack_size<T>> pack;
    TROUPE_UNROLL
    for (int j = 0; j < pack_size<T>; ++j) {
      if constexpr (std::is_integral_v<T>) {
        pack.at[j] = narrow<T>(plus(arange.start.integer, times(first + j, arange.step.integer)));
      } else {
        pack.at[j] =
            narrow<T>(arange.start.real + ((static_cast<double>(first) + j) * arange.step.real));
      }
    }
    return pack;
  }
};

template <class Machine>
void run(Machine& machine, const op::Arange& arange, Views views, Flag* /*flag*/) {
  with_type(views[0].type, [&]<class T>(T) {
    machine.generate(views[0].as<T>(), views[0].size(0), ArangePack<T>{arange});
  });
}

}  // namespace troupe::detail::kernels
