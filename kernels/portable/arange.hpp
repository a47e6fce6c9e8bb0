// Evenly spaced values.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

template <class T, int N>
struct ArangePack {
  Strided<T> out;
  Index count;
  op::Arange arange;

  TROUPE_SHARED void operator()(Index number) const {
    Pack<T, N> pack;
    TROUPE_UNROLL
    for (int j = 0; j < N; ++j) {
      if constexpr (std::is_integral_v<T>) {
        pack.at[j] =
            narrow<T>(plus(arange.start.integer, times((number * N) + j, arange.step.integer)));
      } else {
        pack.at[j] = narrow<T>(arange.start.real +
                               ((static_cast<double>(number * N) + j) * arange.step.real));
      }
    }
    write_some(&out[number * N], pack, count - (number * N));
  }
};

template <class Machine>
void run(Machine& machine, const op::Arange& arange, Views views, Flag* /*flag*/) {
  with_type(views[0].type, [&]<class T>(T) {
    const Strided<T> out(views[0]);
    const Index count = views[0].size(0);
    if (out.stride != 1) return machine.each(count, ArangePack<T, 1>{out, count, arange});
    machine.each(divide_up(count, pack_size<T>), ArangePack<T, pack_size<T>>{out, count, arange});
  });
}

}  // namespace troupe::detail::kernels
