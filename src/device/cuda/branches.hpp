// Lets one op's calls run side by side, also while its stream is being captured.
#pragma once

#include <functional>
#include <vector>

#include "device/cuda/event.hpp"
#include "device/cuda/graph.hpp"

namespace troupe::detail {

class Branches {
 public:
  using Enqueue = std::function<void(std::size_t branch, cudaStream_t)>;

  /// Each branch follows the queue's work so far, and its later work follows them all.
  void run(CudaQueue& queue, std::size_t count, const Enqueue& enqueue) {
    if (queue.in_graph()) return capture_side_by_side(queue.stream(), count, enqueue);
    while (sides_.size() + 1 < count) {
      const SynchronizingCall may_wait;
      if (!event_) event_ = make_cuda_event(/*timed=*/false);
      sides_.push_back(make_cuda_stream());
    }
    const auto sides = std::span(sides_).first(count - 1);
    for (const OwnedStream& side : sides) follow(side.get(), queue.stream());
    std::exception_ptr failure;
    try {
      for (std::size_t i = 0; i < count; ++i)
        enqueue(i, i == 0 ? queue.stream() : sides[i - 1].get());
    } catch (...) {
      failure = std::current_exception();
    }
    for (const OwnedStream& side : sides) follow(queue.stream(), side.get());
    if (failure) std::rethrow_exception(failure);
  }

 private:
  void follow(cudaStream_t later, cudaStream_t earlier) const {
    check(cudaEventRecord(event_.get(), earlier));
    check(cudaStreamWaitEvent(later, event_.get(), 0));
  }

  std::vector<OwnedStream> sides_;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace troupe::detail
