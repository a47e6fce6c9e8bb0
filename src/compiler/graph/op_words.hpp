// Spells out ops as words, for a digest.
#pragma once

#include <bit>
#include <cstring>

#include "compiler/graph/node.hpp"
#include "core/digest.hpp"

namespace troupe::detail {

class Words {
 public:
  /// Takes numbers, arrays and plain structs. A field that an op gains is included by itself.
  template <class T>
  void add(const T& value) {
    if constexpr (!std::is_class_v<T>) {
      static_assert(sizeof(T) <= sizeof(std::uint64_t));
      std::memcpy(&words_.emplace_back(), static_cast<const void*>(&value), sizeof(T));
    } else if constexpr (std::ranges::range<T>) {
      add(std::ranges::distance(value));
      for (const auto& each : value) add(each);
    } else if constexpr (!std::is_empty_v<T>) {
      add_fields(value);
    }
  }
  /// A draw's counters differ from run to run.
  void add(const Generator& /*generator*/) {}

  /// All but its operands, its workers and what depends on their sizes.
  void add_work_of(const Node& node) {
    add_all(node.kind, node.stream.value_or(-1), node.blas_handle, node.draw >= 0, node.op.index(),
            node.operands.size());
    std::visit([this](const auto& op) { add(op); }, node.op);
    const CollectivePtr& plan = node.collective;
    if (plan) add_all(plan->kind, plan->op, plan->root, plan->keeps_outputs, plan->members.size());
    if (plan && plan->crosses_processes()) add(plan->proposal.key);
  }

  /// Without its offset.
  void add_form(const Layout& layout) {
    add(layout.rank());
    for (int axis = 0; axis < layout.rank(); ++axis)
      add_all(layout.shape[axis], layout.shape[axis] > 1 ? layout.strides[axis] : 0);
  }

  template <class... T>
  void add_all(const T&... values) {
    (add(values), ...);
  }

  void reserve(std::size_t words) { words_.reserve(words); }
  Digest digest() const { return digest_of(std::as_bytes(std::span(words_))); }

 private:
  struct Anything {
    template <class T>
    operator T() const;
  };

  template <class T, class... Fields>
  static constexpr std::size_t count_fields() {
    if constexpr (requires { T{Fields{}..., Anything{}}; }) {
      return count_fields<T, Fields..., Anything>();
    } else {
      return sizeof...(Fields);
    }
  }

  template <class T>
  void add_fields(const T& value) {
    constexpr std::size_t count = count_fields<T>();
    if constexpr (count == 1) {
      const auto& [a] = value;
      add_all(a);
    } else if constexpr (count == 2) {
      const auto& [a, b] = value;
      add_all(a, b);
    } else if constexpr (count == 3) {
      const auto& [a, b, c] = value;
      add_all(a, b, c);
    } else if constexpr (count == 4) {
      const auto& [a, b, c, d] = value;
      add_all(a, b, c, d);
    } else if constexpr (count == 5) {
      const auto& [a, b, c, d, e] = value;
      add_all(a, b, c, d, e);
    } else if constexpr (count == 6) {
      const auto& [a, b, c, d, e, f] = value;
      add_all(a, b, c, d, e, f);
    } else if constexpr (count == 7) {
      const auto& [a, b, c, d, e, f, g] = value;
      add_all(a, b, c, d, e, f, g);
    } else {
      const auto& [a, b, c, d, e, f, g, h] = value;
      add_all(a, b, c, d, e, f, g, h);
    }
  }

  std::vector<std::uint64_t> words_;
};

}  // namespace troupe::detail
