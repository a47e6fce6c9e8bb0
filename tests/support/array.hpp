// The reference that ops are checked against: plain arrays of doubles, and plain loops. It moves
// data with contiguous uploads and downloads only, and does its own stride arithmetic.
#pragma once

#include <functional>
#include <random>
#include <vector>

#include "support/fixture.hpp"

namespace troupe::test {

using Sizes = std::vector<std::int64_t>;

inline constexpr std::array floating_types{DType::f16, DType::bf16, DType::f32, DType::f64};
inline constexpr std::array integer_types{DType::u8, DType::i8, DType::i16, DType::i32, DType::i64};
inline constexpr std::array all_types{DType::boolean, DType::u8,  DType::i8,  DType::i16,
                                      DType::i32,     DType::i64, DType::f16, DType::bf16,
                                      DType::f32,     DType::f64};

struct Array {
  Array() = default;
  explicit Array(Sizes sizes, double value = 0);
  Array(Sizes sizes, std::vector<double> values)
      : sizes(std::move(sizes)), values(std::move(values)) {}

  std::int64_t count() const { return std::ssize(values); }
  Shape shape() const { return Shape(sizes); }
  /// The element that this position of a larger shape broadcasts from.
  double at(const Sizes& position) const;
  /// The length of the last axis.
  std::int64_t columns() const { return sizes.back(); }

  Sizes sizes;
  std::vector<double> values;
};

/// Calls `visit` for each position, in row-major order.
void for_each_position(const Sizes& sizes, const std::function<void(const Sizes&)>& visit);
Array tabulate(const Sizes& sizes, const std::function<double(const Sizes&)>& value);
/// The nearest value of a floating type. Integer types wrap.
double rounded(double value, DType type);
/// The distance from 1 to the next value. 0 for integers.
double epsilon(DType type);

Tensor upload(const Worker& worker, const Array& array, DType type);
Array download(const Tensor& tensor);

struct Tolerance {
  /// Of each expected value.
  double relative = 0;
  double absolute = 0;
};
/// What rounding a result that was worked out in at least f32 may cost.
Tolerance tolerance_of(DType type, double absolute_scale = 0);
/// NaN and the infinities must match exactly.
testing::AssertionResult matches(const Array& actual, const Array& expected,
                                 Tolerance tolerance = {});
testing::AssertionResult matches(const Tensor& actual, const Array& expected,
                                 Tolerance tolerance = {});

/// Seeded random shapes, values and layouts.
class Cases {
 public:
  Cases(Worker worker, std::uint64_t seed) : worker_(std::move(worker)), random_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high);
  bool one_in(int n) { return between(1, n) == 1; }
  template <class List>
  auto pick(const List& list) {
    return list[between(0, std::ssize(list) - 1)];
  }
  /// Sizes of 0, 1, odd and aligned lengths, with at most about `most` elements.
  Sizes sizes(int min_rank, int max_rank, std::int64_t most = 3000);
  /// Some axes set to 1, and some leading ones left out.
  Sizes shrunk(Sizes sizes);
  /// Values of `type` in [low, high].
  Array values(const Sizes& sizes, DType type, double low = -4, double high = 4);
  /// The same, now and then with NaN, infinities, zeros and ties.
  Array awkward_values(const Sizes& sizes, DType type);

  /// A view with these values: contiguous, or permuted, padded, strided and unaligned.
  Tensor place(const Array& array, DType type);
  /// Calls `op` to allocate its result, or to write into a view. Checks the values, the type, and
  /// that nothing around the view has changed.
  testing::AssertionResult check(const std::function<Tensor(const Into&)>& op,
                                 const Array& expected, DType type, Tolerance tolerance = {});

 private:
  Worker worker_;
  std::mt19937_64 random_;
};

/// Checks `gradient` against central differences of the scalar function `f` at `x`.
testing::AssertionResult is_gradient(const Array& gradient,
                                     const std::function<double(const Array&)>& f, const Array& x);
double dot(const Array& a, const Array& b);
double logistic(double x);
double plain_gelu(double x);

}  // namespace troupe::test
