// Cutting batches into shards, and feeding them from host memory.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <troupe/collectives.hpp>

namespace troupe {

namespace detail {
struct LoaderProgress;
}

/// One shard for each of a group's workers in this process, in their order. A shard's tensors have
/// one sample to a row, and may have none.
using Batch = std::vector<Tensors>;

/// Cuts the rows into parts that differ by at most one, by rank, and copies this process's parts to
/// their workers. Every process passes the whole batch.
Batch shard(const Group& group, const Tensors& whole);

struct LoaderOptions {
  /// Over all ranks. An epoch's last batch has what is left.
  std::int64_t batch = 256;
  bool shuffle = true;
  /// With the epoch, it decides the order, whatever the number of workers.
  std::uint64_t seed = 0;
  /// How many batches are made ready ahead, and how far the caller may run ahead of the device. At
  /// most 1,024.
  int prefetch = 4;
  /// For a `Source` of sequences. Their arrays may differ in the first axis, and are padded to this
  /// length with zeros. A batch gains a boolean mask of [rows, length], which is false there.
  std::optional<std::int64_t> length{};
  /// Fills each such row with several whole samples, so `batch` and `size` count rows. After the
  /// mask, a batch has the lengths of each row's samples and then of its padding, for a
  /// `TokenContext`. The source is called once for each sample as the loader is made.
  bool pack = false;
};

/// A thread of its own gathers the next batches into pinned memory, and they go up on side stream 0
/// while earlier ones are being worked on. Calls from several threads take turns. Every process of
/// the group makes it and calls `seek`, and it is an error if their data or options differ.
class Loader {
 public:
  /// Each array has one row for each sample, and is copied. A file of over 64 MiB that is mapped
  /// into memory is read in place, and `next` throws if it finds that changed.
  Loader(const Group& group, std::vector<HostArray> arrays, const LoaderOptions& options = {});
  /// One array for each of a batch's tensors, without the axis of the rows. It is an error if two
  /// samples differ in their shapes or types. It is called again in each epoch.
  using Source = std::function<std::vector<HostArray>(std::int64_t sample)>;
  /// For samples 0 to `size - 1`, in the order that arrays of as many rows would have, up to 2^27
  /// of them. It calls `source` here, for sample 0, and then on its own thread, for this process's
  /// samples. What that throws comes out of the `next` that needs the sample. Calling `next` again
  /// tries again.
  Loader(const Group& group, std::int64_t size, Source source, const LoaderOptions& options = {});
  Loader(Loader&& other) noexcept;
  Loader& operator=(Loader&& other) noexcept;
  ~Loader();

  /// New tensors, one for each array. Epoch follows epoch without end.
  Batch next();
  /// The same, or nothing if no batch is ready within this time.
  std::optional<Batch> next(std::chrono::duration<double> timeout);

  /// The samples in one epoch.
  std::int64_t size() const;
  /// The samples given out so far, over all epochs and ranks.
  std::int64_t position() const;
  std::uint64_t seed() const;
  bool shuffles() const;
  /// With a seed, it also changes to the order of that.
  void seek(std::int64_t position, std::optional<std::uint64_t> seed = std::nullopt);

 private:
  friend struct detail::LoaderProgress;
  class State;
  State& state() const;

  std::shared_ptr<State> state_;
};

}  // namespace troupe
