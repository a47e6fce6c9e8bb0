// The sizes of a tensor's axes.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string>

namespace troupe {

/// Up to eight sizes, outermost first. `Shape{}` is a scalar, with one element.
class Shape {
 public:
  static constexpr int max_rank = 8;

  Shape() = default;
  /// Throws if there are more than `max_rank` sizes.
  Shape(std::initializer_list<std::int64_t> sizes) : Shape(std::span(sizes)) {}
  explicit Shape(std::span<const std::int64_t> sizes);

  int rank() const { return rank_; }
  /// Unchecked, like a vector's. `Tensor::size` checks, and takes negative axes.
  std::int64_t operator[](int axis) const { return sizes_[axis]; }
  std::int64_t& operator[](int axis) { return sizes_[axis]; }
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + rank_; }

  /// Appends an innermost axis. Throws past `max_rank`.
  void push_back(std::int64_t size) {
    if (rank_ == max_rank) throw_too_many_axes();
    sizes_[rank_++] = size;
  }

  /// The number of elements.
  std::int64_t count() const {
    std::uint64_t count = 1;
    for (const std::int64_t size : *this) count *= static_cast<std::uint64_t>(size);
    return static_cast<std::int64_t>(count);
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (int axis = 0; axis < a.rank_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return true;
  }

 private:
  [[noreturn]] static void throw_too_many_axes();

  int rank_ = 0;
  std::array<std::int64_t, max_rank> sizes_{};
};

/// "[2, 3]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace troupe
