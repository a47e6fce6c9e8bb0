// Products with 8-bit floats as separate ops, for where no kernel takes those. bf16 holds each of
// their values exactly, so only the order of the sums differs.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/op.hpp"
#include "kernels/formulas.hpp"
#include "kernels/numeric.hpp"

namespace troupe::detail {

/// The bytes that a part of spare memory takes, so that the next is aligned.
inline std::size_t spare_room(Index count, DType type) {
  constexpr std::size_t alignment = 256;
  return ((count * size_of(type)) + alignment - 1) / alignment * alignment;
}

/// For a `Matmul`, or an op made from some, whose b may be e4m3.
class WidenedWeights {
 public:
  explicit WidenedWeights(std::span<const View> views) : views_(views) {}

  /// 0 if there are none.
  std::size_t spare_bytes() const {
    std::size_t total = 0;
    for (const View& view : views_) {
      if (is_float8(view.type)) total += spare_room(span_of(view), type_of_a());
    }
    return total;
  }

  /// Calls `run` to convert each, and returns the views with those in their place.
  template <class Run>
  std::vector<View> convert(std::byte* spare, const Run& run) const {
    std::vector wide(views_.begin(), views_.end());
    for (View& view : wide) {
      if (!is_float8(view.type)) continue;
      std::array flat{view, view};
      view.data = flat[0].data = spare;
      view.type = flat[0].type = type_of_a();
      flat[0].layout = flat[1].layout = Layout::row_major({span_of(view)});
      run(op::Float8Cast{}, flat);
      spare += spare_room(span_of(view), view.type);
    }
    return wide;
  }

 private:
  static Index span_of(const View& view) {
    const Range elements = view.layout.range(DType::u8);
    return static_cast<Index>(elements.end - elements.begin);
  }
  /// It comes just before the first b.
  DType type_of_a() const {
    return std::prev(std::ranges::find(views_, DType::e4m3, &View::type))->type;
  }

  std::span<const View> views_;
};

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
    return spare_room(view.layout.count(), type);
  }

  bool adds_;
  op::ViewsOf<op::ScaledMatmul> views_;
};

}  // namespace troupe::detail
