// Conversions to and from the 8-bit floats, with a thread for each element.
#pragma once

#include "core/float8.hpp"
#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

struct CastFloat8 {
  std::byte* out;
  const std::byte* in;
  DType out_type, in_type;

  TROUPE_SHARED void operator()(Index at) const {
    const float value = is_float8(in_type)
                            ? Float8Format(in_type).decode(static_cast<std::uint8_t>(in[at]))
                            : load<float>(in, in_type, at);
    if (!is_float8(out_type)) return store(out, out_type, at, value);
    out[at] = static_cast<std::byte>(Float8Format(out_type).encode(value));
  }
};

template <class Machine>
void run(Machine& machine, const op::Float8Cast& cast, Views views, Flag* /*flag*/) {
  const auto [out, in] = named(cast, views);
  machine.each(out.layout.count(), CastFloat8{out.data, in.data, out.type, in.type});
}

struct QuantizeJob {
  explicit QuantizeJob(const op::ViewsOf<op::Quantize>& views)
      : scale(views.scale.as<float>()),
        values(views.values != nullptr ? views.values->as<std::uint8_t>() : nullptr),
        transposed(views.transposed != nullptr ? views.transposed->as<std::uint8_t>() : nullptr),
        in(views.in.data),
        largest(views.largest.data),
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): there is at least one.
        type((views.values != nullptr ? views.values : views.transposed)->type),
        in_type(views.in.type),
        rows(views.in.size(0)),
        padded_rows(views.transposed != nullptr ? views.transposed->size(1) : rows),
        columns(views.in.size(1)),
        stride(views.in.stride(0)) {}

  /// Its reciprocal is finite however small the values are. If one is not finite, nor is it.
  TROUPE_SHARED float own_scale() const {
    constexpr float least_normal = std::numeric_limits<float>::min();
    const float ratio = load<float>(largest, in_type, 0) / Float8Format(type).largest();
    return ratio < least_normal ? least_normal : ratio;
  }

  TROUPE_SHARED void operator()(Index at) const {
    const Index row = at / columns, column = at % columns;
    const float divisor = own_scale();
    if (at == 0) *scale = divisor;
    std::uint8_t bits = 0;
    if (row < rows) {
      bits = Float8Format(type).encode(load<float>(in, in_type, (row * stride) + column) *
                                       (1 / divisor));
      if (values != nullptr) values[at] = bits;
    }
    if (transposed != nullptr) transposed[(column * padded_rows) + row] = bits;
  }

  float* scale;
  std::uint8_t *values, *transposed;
  const std::byte *in, *largest;
  DType type, in_type;
  Index rows, padded_rows, columns, stride;
};

template <class Machine>
void run(Machine& machine, const op::Quantize& quantize, Views views, Flag* /*flag*/) {
  const QuantizeJob job(named(quantize, views));
  machine.each(job.padded_rows * job.columns, job);
}

}  // namespace troupe::detail::kernels
