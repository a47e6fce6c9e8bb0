// A trainer's recorded steps, one for each shape of batch.
#pragma once

#include <functional>
#include <map>

#include <troupe/loader.hpp>
#include <troupe/program.hpp>

#include "core/lru_cache.hpp"

namespace troupe::detail {

/// They share their temporaries and the room for their inputs, so each costs only its ops. Those
/// that were used least recently go when there are too many of either.
class StepPrograms {
 public:
  struct Kind {
    bool updates = false;
    bool has_accumulated = false;
  };

  /// Runs the step for this batch, with each of `rates` filled with `rate`. If there is none yet,
  /// it first records what `send` does with a batch of the same form.
  void run(Kind kind, const Batch& batch, const Tensors& rates, double rate,
           const std::function<void(const Batch&)>& send);
  /// Lets go of the room for inputs, which may have grown too large to be allocated.
  void release_inputs() { rooms_.clear(); }
  void forget_all() {
    while (recorded_.size() != 0) recorded_.evict([](const Recorded& /*old*/) {});
    ops_ = 0;
  }

 private:
  struct Recorded {
    /// They never get memory.
    Batch inputs;
    Program program;
  };

  const Recorded& find_or_record(Kind kind, const Batch& batch, const Tensors& rates,
                                 const std::function<void(const Batch&)>& send);
  Tensor copy_into_room(std::size_t member, std::size_t input, const Tensor& given);

  Arena arena_;
  /// By the kind of step, and the shapes and types of its batch.
  LruCache<std::vector<std::int64_t>, Recorded> recorded_{1024};
  std::size_t ops_ = 0;
  /// By replica, input and type.
  std::map<std::tuple<std::size_t, std::size_t, DType>, Tensor> rooms_;
};

}  // namespace troupe::detail
