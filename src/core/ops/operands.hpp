// How an op says which of its operands is which, and which of them it writes.
#pragma once

#include <cstdint>
#include <span>

#include "core/operand.hpp"

namespace troupe::detail::op {

/// Every op declares this, and nothing else says what an op reads and writes: the API, the compiler
/// and the checker all ask `access_of`.
struct Outputs {
  /// The first so many operands are written. The others are only read.
  int count;
  /// The op also reads what they held before.
  bool read = false;
  /// But not what the first so many of them held.
  int fresh = 0;
};

/// Hands out an op's operands in order.
template <class T>
class Cursor {
 public:
  explicit Cursor(std::span<T> all) : rest_(all) {}

  T& operator()() {
    T& first = rest_.front();
    rest_ = rest_.subspan(1);
    return first;
  }
  /// For one that the op may lack.
  T* operator()(bool is_there) { return is_there ? &(*this)() : nullptr; }
  bool is_left() const { return !rest_.empty(); }
  std::span<T> rest() const { return rest_; }

 private:
  std::span<T> rest_;
};

/// How kernels get an op's operands.
template <class Kind>
using ViewsOf = typename Kind::template Operands<const View>;

/// The operands under the names that the op's `Operands` has for them.
template <class Kind, class Range>
auto named(const Kind& op, Range& operands) {
  return op.name(Cursor(std::span(operands.data(), operands.size())));
}

/// `real` where the arithmetic is floating, `integer` where not.
union Constant {
  double real;
  Index integer;
};

}  // namespace troupe::detail::op
