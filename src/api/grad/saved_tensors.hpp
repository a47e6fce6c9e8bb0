// The tensors that a backward pass will need, kept as they were when they were saved.
#pragma once

#include <unordered_map>

#include "api/send/call.hpp"

namespace troupe::detail {

/// Whether two layouts over one storage may have an element in common.
bool may_share(const Layout& a, const Layout& b);
inline bool may_share(const Tensor& a, const Tensor& b) {
  return may_overlap(a, b) && may_share(layout_of(a), layout_of(b));
}

class SavedTensors {
 public:
  using Slot = std::size_t;

  SavedTensors() = default;
  SavedTensors(const SavedTensors&) = delete;
  SavedTensors& operator=(const SavedTensors&) = delete;
  ~SavedTensors();

  /// Slots are numbered in order. The tensor may be undefined.
  Slot add(Tensor tensor);
  Slot size() const { return tensors_.size(); }
  const Tensor& peek(Slot slot) const { return tensors_[slot]; }
  void replace(Slot slot, Tensor tensor);
  void release(Slot slot) { replace(slot, {}); }
  /// Releases it. Throws if a write that this tape has not seen may have changed it.
  Tensor take(Slot slot, const char* name);

  bool holds_part_of(const Storage& storage, const Layout& layout) const;
  /// Replaces those that a write to `target` would change with copies.
  void copy_before_write(const Tensor& target);
  void note_version(const Storage& storage);

 private:
  struct Watch {
    std::uint32_t version = 0;
    /// Some of these may have moved on to other tensors.
    std::vector<Slot> slots;
    std::size_t in_use = 0;
  };

  std::vector<Slot> slots_in(const Storage& storage, const Layout& layout) const;

  Tensors tensors_;
  std::unordered_map<const Storage*, Watch> watches_;
};

}  // namespace troupe::detail
