// A product of 8-bit floats as separate ops, for where BLAS has none. bf16 holds each of their
// values exactly, so only the order of the sums differs.
#pragma once

#include <array>
#include <span>

#include "core/op.hpp"
#include "kernels/formulas.hpp"
#include "kernels/numeric.hpp"

namespace troupe::detail {

class WidenedProduct {
 public:
  WidenedProduct(const op::ScaledMatmul& product, std::span<const View> views)
      : adds_(product.adds), views_(named(product, views)) {}

  std::size_t spare_bytes() const {
    return room_for(views_.a, DType::bf16) + room_for(views_.b, DType::bf16) +
           (2 * room_for(views_.out, DType::f32));
  }

  /// Calls `run` with each op and its views.
  template <class Run>
  void for_each_op(std::byte* spare, const Run& run) const {
    const auto take = [&](View like, DType type) {
      like.data = spare;
      like.type = type;
      spare += room_for(like, type);
      return like;
    };
    View packed = views_.out;
    packed.layout = Layout::row_major(packed.layout.shape);
    const View a = take(views_.a, DType::bf16), b = take(views_.b, DType::bf16),
               sums = take(packed, DType::f32), term = take(packed, DType::f32);
    const auto spread = [&](View view, Index stride) {
      view.layout = {.shape = sums.layout.shape, .strides = {0, 0, stride}};
      return view;
    };
    const auto apply = [&]<class Formula>(Formula, const View& to, const View& other) {
      run(op::Map{.formula = kernels::Formulas::id<Formula>(), .type = DType::f32},
          std::array{to, to, other});
    };
    const auto add = [&](const View& other) {
      run(op::Copy{}, std::array{term, other});
      apply(kernels::formula::Add{}, sums, term);
    };

    run(op::Float8Cast{}, std::array{a, views_.a});
    run(op::Float8Cast{}, std::array{b, views_.b});
    run(op::Matmul{}, std::array{sums, a, b});
    // With one scale at a time, a huge one could overflow.
    run(op::Copy{}, std::array{term, spread(views_.scale_a, 0)});
    apply(kernels::formula::Mul{}, term, spread(views_.scale_b, 0));
    apply(kernels::formula::Mul{}, sums, term);
    if (views_.bias != nullptr) add(spread(*views_.bias, 1));
    if (adds_) add(views_.out);
    run(op::Copy{}, std::array{views_.out, sums});
  }

 private:
  static std::size_t room_for(const View& view, DType type) {
    constexpr std::size_t alignment = 256;
    return ((view.layout.count() * size_of(type)) + alignment - 1) / alignment * alignment;
  }

  bool adds_;
  op::ViewsOf<op::ScaledMatmul> views_;
};

}  // namespace troupe::detail
