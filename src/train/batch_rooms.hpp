// Brings a batch into the form that a recorded step takes.
#pragma once

#include <map>

#include <troupe/loader.hpp>

namespace troupe::detail {

Tensors all_tensors_of(const Batch& batch);

/// A program takes a small, contiguous argument at any address. A larger one would make it capture
/// its graphs again, so that is copied to a place that all steps share.
class BatchRooms {
 public:
  Batch prepare(const Batch& batch);
  /// Lets go of those places, which may have grown too large to be allocated.
  void release() { rooms_.clear(); }

 private:
  /// By replica, input and type.
  std::map<std::tuple<std::size_t, std::size_t, DType>, Tensor> rooms_;
};

}  // namespace troupe::detail
