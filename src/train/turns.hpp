// What lets threads share a trainer, and lets one save it while another trains.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include <troupe/data_parallel.hpp>

#include "train/checkpoints/restoration.hpp"
#include "train/checkpoints/state_reader.hpp"

namespace troupe::detail {

struct Turns {
  void note_step() {
    stepping_thread = std::this_thread::get_id();
    last_step = std::chrono::steady_clock::now();
  }

  /// Each call that reads or changes the state holds it, and it guards the rest.
  std::recursive_mutex mutex{};
  std::thread::id stepping_thread{};
  std::chrono::steady_clock::time_point last_step{};
};

/// The way into the private parts that checkpoints need.
struct Checkpoints {
  struct Subject {
    Turns& turns;
    std::span<const ModelPart> parts;
    /// The caller holds the mutex, for as long as it reads.
    std::function<StateReader()> state;
    /// The weights, moments and buffers of `outline` need only their types and shapes.
    std::function<void(const NamedArrays& outline, const ArraySource& source)> restore;
  };
  static Subject of(const DataParallel& trainer);
  static Subject of(const Optimizer& optimizer);

  struct LoaderProgress {
    std::int64_t position, batch;
    std::uint64_t seed;
    std::chrono::steady_clock::time_point last_batch;
  };
  static LoaderProgress of(const Loader& loader);
};

}  // namespace troupe::detail
