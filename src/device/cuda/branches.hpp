// Lets one op's calls run side by side, also while its stream is being captured.
#pragma once

#include <functional>
#include <vector>

#include "device/cuda/event.hpp"
#include "device/cuda/stream.hpp"

namespace troupe::detail {

class Branches {
 public:
  /// Gives `enqueue` so many streams. They follow the work so far on `trunk`, which is the first
  /// of them, and its later work follows them all.
  void run(cudaStream_t trunk, std::size_t count,
           const std::function<void(std::span<const cudaStream_t>)>& enqueue) {
    // A stream that has joined a capture serves nothing else until that ends, which is before this
    // thread goes on.
    while (sides_.size() + 1 < count) {
      const SynchronizingCall may_wait;
      if (!event_) event_ = make_cuda_event(/*timed=*/false);
      sides_.push_back(make_cuda_stream());
    }
    std::vector streams{trunk};
    for (const OwnedStream& side : std::span(sides_).first(count - 1))
      follow(streams.emplace_back(side.get()), trunk);
    std::exception_ptr failure;
    try {
      enqueue(streams);
    } catch (...) {
      failure = std::current_exception();
    }
    for (cudaStream_t side : std::span(streams).subspan(1)) follow(trunk, side);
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
