// A tensor as a device sees it: an address, a layout and an owner.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layout.hpp"

namespace troupe::detail {

enum class Memory : std::uint8_t { device, pinned };

/// The worker that a buffer, stream or event belongs to, and the GPU that it is on.
struct Owner {
  int worker = 0;
  int gpu = 0;
  friend bool operator==(Owner, Owner) = default;
};

struct View {
  /// The first element: the layout's offset is already applied.
  std::byte* data = nullptr;
  DType type = DType::u8;
  Layout layout{};
  Owner owner{};
  Memory memory = Memory::device;
  /// The owner has lent it to another worker for one command.
  bool lent = false;
  /// The checker leaves it out: it is the worker's scratch space, or its bytes are only set aside.
  bool unchecked = false;

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
  Index size(int axis) const { return layout.shape[axis]; }
  Index stride(int axis) const { return layout.strides[axis]; }
};

/// A word of pinned memory through which a kernel reports a bad index without stopping the device.
/// Later kernels can read it too.
struct Flag {
  /// The values of `raised`, besides 0.
  static constexpr Index bad_index = 1, bad_length = 2, bad_start = 3;

  Index raised = 0;
  Index value = 0;
};

}  // namespace troupe::detail
