// A ring of pinned slots. The loader's thread fills them, and the caller's sends them up.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include <fmt/core.h>

#include <troupe/loader.hpp>
#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>
#include <troupe/stream.hpp>

namespace troupe {

namespace {

std::pair<std::int64_t, std::int64_t> rows_of_rank(const Group& group, const Worker& worker,
                                                   std::int64_t rows) {
  const std::int64_t rank = group.rank_of(worker);
  return {rows * rank / group.size(), rows * (rank + 1) / group.size()};
}

template <class Arrays>
std::int64_t common_rows(const char* name, const Arrays& arrays) {
  if (arrays.empty())
    throw Error(ErrorCode::invalid_argument, fmt::format("{}: there is no data", name));
  for (const auto& array : arrays) {
    if (array.shape().rank() > 0 && array.shape()[0] == arrays[0].shape()[0]) continue;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: all need one row for each sample, but the shapes are {} and {}",
                            name, to_string(arrays[0].shape()), to_string(array.shape())));
  }
  return arrays[0].shape()[0];
}

// The standard fixes the engine's numbers but not `std::shuffle`'s use of them, and a saved
// position must mean the same everywhere.
std::vector<std::int64_t> order_of_epoch(std::int64_t count, const LoaderOptions& options,
                                         std::uint64_t epoch) {
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::seed_seq seeds{options.seed, options.seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(seeds);
  for (std::uint64_t left = count; options.shuffle && left > 1; --left)
    std::swap(order[left - 1], order[random() % left]);
  return order;
}

}  // namespace

Batch shard(const Group& group, const Tensors& whole) {
  const std::int64_t rows = common_rows("shard", whole);
  Batch batch;
  for (const Worker& worker : group.workers()) {
    const auto [begin, end] = rows_of_rank(group, worker, rows);
    Tensors& own = batch.emplace_back();
    for (const Tensor& tensor : whole) own.push_back(slice(tensor, 0, begin, end).to(worker));
  }
  return batch;
}

class Loader::State {
 public:
  State(Group group, std::vector<HostArray> arrays, const LoaderOptions& options)
      : size(common_rows("Loader", arrays)),
        group_(std::move(group)),
        arrays_(std::move(arrays)),
        options_(options) {
    if (size == 0) throw Error(ErrorCode::invalid_argument, "Loader: there are no samples");
    if (options.batch < 1 || options.prefetch < 1) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("Loader: batch is {} and prefetch is {}; each must be at least 1",
                              options.batch, options.prefetch));
    }
    for (int i = 0; i < options.prefetch; ++i) {
      Slot& slot = slots_.emplace_back();
      for (const Worker& worker : group_.workers()) {
        for (const HostArray& array : arrays_) {
          Shape shape = array.shape();
          shape[0] = (std::min(options.batch, size) + group_.size() - 1) / group_.size();
          slot.memory.push_back(
              slot.pinned.emplace_back(worker.empty_pinned(shape, array.dtype())).host_bytes());
        }
      }
    }
    seek(0, options.seed);
  }

  std::uint64_t seed() const { return options_.seed; }

  void seek(std::int64_t to, std::uint64_t seed) {
    thread_ = {};
    options_.seed = seed;
    position = to;
    filled_ = taken_ = 0;
    failure_ = nullptr;
    thread_ = std::jthread([this, to](const std::stop_token& stop) { fill_from(to, stop); });
  }

  Batch next() {
    pace();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return filled_ > taken_ || failure_; });
    if (filled_ == taken_) std::rethrow_exception(failure_);
    Slot& slot = slots_[taken_ % slots_.size()];
    lock.unlock();

    Batch batch;
    std::size_t at = 0;
    for (const Worker& worker : group_.workers()) {
      const auto [begin, end] = rows_of_rank(group_, worker, rows_at(position));
      const StreamGuard guard(worker.side_stream(0));
      Tensors& own = batch.emplace_back();
      for (; own.size() < arrays_.size(); ++at) {
        own.push_back(slice(slot.pinned[at], 0, 0, end - begin).to(worker));
        slot.memory[at] = slot.pinned[at].host_bytes();
      }
    }
    position += rows_at(position);
    lock.lock();
    ++taken_;
    changed_.notify_all();
    return batch;
  }

  const std::int64_t size;
  std::int64_t position = 0;

 private:
  /// By worker, then by array.
  struct Slot {
    Tensors pinned;
    std::vector<Future<std::span<std::byte>>> memory;
  };

  std::int64_t rows_at(std::int64_t at) const {
    return std::min(options_.batch, size - (at % size));
  }

  // Otherwise, ever more batches would wait in device memory.
  void pace() {
    for (const Worker& worker : group_.workers())
      marks_.push_back(worker.stream(current_stream()).record());
    for (; marks_.size() > options_.prefetch * group_.workers().size(); marks_.pop_front())
      marks_.front().wait();
  }

  void fill(const Slot& slot, std::span<const std::int64_t> samples) const {
    std::size_t at = 0;
    for (const Worker& worker : group_.workers()) {
      const auto [begin, end] = rows_of_rank(group_, worker, std::ssize(samples));
      for (const HostArray& array : arrays_) {
        std::byte* to = slot.memory[at++].get().data();
        const std::span<const std::byte> all = array.bytes();
        const std::size_t row = all.size() / size;
        for (std::int64_t i = begin; i < end && row != 0; ++i, to += row)
          std::memcpy(to, &all[samples[i] * row], row);
      }
    }
  }

  void fill_from(std::int64_t at, const std::stop_token& stop) {
    std::vector<std::int64_t> order;
    std::unique_lock lock(mutex_);
    try {
      while (changed_.wait(lock, stop, [&] { return filled_ < taken_ + slots_.size(); }) &&
             !stop.stop_requested()) {
        lock.unlock();
        if (order.empty() || at % size == 0) order = order_of_epoch(size, options_, at / size);
        fill(slots_[filled_ % slots_.size()], std::span(order).subspan(at % size, rows_at(at)));
        at += rows_at(at);
        lock.lock();
        ++filled_;
        changed_.notify_all();
      }
    } catch (...) {
      if (!lock) lock.lock();
      failure_ = std::current_exception();
      changed_.notify_all();
    }
  }

  Group group_;
  std::vector<HostArray> arrays_;
  LoaderOptions options_;
  std::vector<Slot> slots_;
  std::deque<Event> marks_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::size_t filled_ = 0;
  std::size_t taken_ = 0;
  std::exception_ptr failure_;
  std::jthread thread_;
};

Loader::Loader(const Group& group, std::vector<HostArray> arrays, const LoaderOptions& options)
    : state_(std::make_unique<State>(group, std::move(arrays), options)) {}
Loader::Loader(Loader&& other) noexcept = default;
Loader& Loader::operator=(Loader&& other) noexcept = default;
Loader::~Loader() = default;

Loader::State& Loader::state() const {
  if (!state_) throw Error(ErrorCode::invalid_argument, "Loader: it has been moved from");
  return *state_;
}

Batch Loader::next() { return state().next(); }
std::int64_t Loader::size() const { return state().size; }
std::int64_t Loader::position() const { return state().position; }

std::uint64_t Loader::seed() const { return state().seed(); }

void Loader::seek(std::int64_t position, std::optional<std::uint64_t> seed) {
  if (position < 0)
    throw Error(ErrorCode::invalid_argument,
                fmt::format("seek: the position is {}; use 0 or more", position));
  state().seek(position, seed.value_or(state().seed()));
}

}  // namespace troupe
