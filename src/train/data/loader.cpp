// A ring of pinned slots. The loader's thread fills them, and the caller's sends them up.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include <fmt/core.h>

#include <troupe/loader.hpp>
#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>
#include <troupe/stream.hpp>

#include "api/groups/agreement.hpp"
#include "api/internal.hpp"
#include "core/start_thread.hpp"
#include "train/data/loader_progress.hpp"
#include "train/data/sample_order.hpp"
#include "train/data/sequences.hpp"

namespace troupe {

namespace {

std::pair<std::int64_t, std::int64_t> rows_of_rank(const Group& group, const Worker& worker,
                                                   std::int64_t rows) {
  const std::int64_t rank = group.rank_of(worker);
  return {rows * rank / group.size(), rows * (rank + 1) / group.size()};
}

}  // namespace

Batch shard(const Group& group, const Tensors& whole) {
  const std::int64_t rows = detail::common_rows("shard", whole);
  Batch batch;
  for (const Worker& worker : group.workers()) {
    const auto [begin, end] = rows_of_rank(group, worker, rows);
    Tensors& own = batch.emplace_back();
    for (const Tensor& tensor : whole) own.push_back(slice(tensor, 0, begin, end).to(worker));
  }
  return batch;
}

namespace {

/// The loader whose thread this is.
thread_local const void* filling_for = nullptr;

constexpr int most_prefetched = 1024;

}  // namespace

class Loader::State {
 public:
  State(Group group, detail::Samples samples, const LoaderOptions& options)
      : size(samples.count),
        group_(std::move(group)),
        samples_(std::move(samples)),
        options_(options) {
    if (size == 0) throw Error(ErrorCode::invalid_argument, "Loader: there are no samples");
    detail::require_of(
        "Loader",
        options.batch >= 1 && options.prefetch >= 1 && options.prefetch <= most_prefetched,
        "batch is {} and prefetch is {}; each must be at least 1, and prefetch at most {}",
        options.batch, options.prefetch, most_prefetched);
    std::string forms;
    for (const auto& [shape, type] : samples_.forms)
      forms += fmt::format("{}{} ", to_string(type), to_string(shape));
    detail::require_agreement("Loader", group_,
                              {{"their data's types and shapes", forms},
                               {"their data, of which each takes its own share",
                                fmt::format("the hash {:x}", samples_.fingerprint)},
                               {"batch", std::to_string(options.batch)},
                               {"shuffle", options.shuffle ? "true" : "false"}});
    for (int i = 0; i < options.prefetch; ++i) {
      PinnedBatch& slot = slots_.emplace_back();
      for (const Worker& worker : group_.workers()) {
        for (auto [shape, type] : samples_.forms) {
          shape[0] = (std::min(options.batch, size) + group_.size() - 1) / group_.size();
          slot.memory.push_back(
              slot.pinned.emplace_back(worker.empty_pinned(shape, type)).host_bytes());
        }
      }
    }
    seek(0, options.seed);
  }

  const LoaderOptions& options() const { return options_; }
  bool is_in_forked_child() const {
    return std::ranges::any_of(group_.workers(), detail::is_in_forked_child);
  }
  void refuse_on_own_thread() const {
    if (filling_for == this)
      throw Error(ErrorCode::wrong_thread, "Loader: the source must not call its own loader");
  }

  detail::LoaderProgress progress() {
    const std::lock_guard lock(mutex_);
    return {position_, options_.batch, options_.seed, last_batch_};
  }

  void seek(std::int64_t to, std::optional<std::uint64_t> seed) {
    const std::lock_guard turn(calls_);
    const std::uint64_t own = seed.value_or(options_.seed);
    detail::require_agreement("Loader", group_,
                              {{"the seed, which decides one order for all", std::to_string(own)},
                               {"the position", std::to_string(to)}});
    start(to, own);
  }

  /// If the source has dropped the last handle, its thread is left to end, and then frees this.
  static void destroy(std::shared_ptr<State> state) {
    if (filling_for != state.get()) return;
    state->thread_.request_stop();
    state->thread_.detach();
    state->self_ = std::move(state);
  }

  std::optional<Batch> next(std::chrono::duration<double> timeout) {
    const auto end = std::chrono::steady_clock::now() +
                     std::chrono::duration_cast<std::chrono::nanoseconds>(timeout);
    const auto left = [end] { return end - std::chrono::steady_clock::now(); };
    std::unique_lock lock(mutex_);
    if (!changed_.wait_until(lock, end, [&] { return filled_ > taken_ || failure_; }))
      return std::nullopt;
    lock.unlock();
    const std::lock_guard turn(calls_);
    if (has_thrown_) start(position_, options_.seed);
    // Otherwise, ever more batches would wait in device memory.
    for (; marks_.size() > (options_.prefetch - 1) * group_.workers().size(); marks_.pop_front()) {
      if (!marks_.front().wait_for(left())) return std::nullopt;
      marks_.front().wait();
    }
    lock.lock();
    if (!changed_.wait_until(lock, end, [&] { return filled_ > taken_ || failure_; }))
      return std::nullopt;
    if (filled_ == taken_) {
      has_thrown_ = true;
      std::rethrow_exception(failure_);
    }
    PinnedBatch& slot = slots_[taken_ % slots_.size()];
    lock.unlock();

    if (samples_.check) samples_.check();
    Batch batch;
    std::size_t at = 0;
    for (const Worker& worker : group_.workers()) {
      marks_.push_back(worker.stream(current_stream()).record());
      const auto [first, last] = rows_of_rank(group_, worker, rows_at(position_));
      const StreamGuard guard(worker.side_stream(0));
      Tensors& own = batch.emplace_back();
      for (; own.size() < samples_.forms.size(); ++at) {
        own.push_back(slice(slot.pinned[at], 0, 0, last - first).to(worker));
        slot.memory[at] = slot.pinned[at].host_bytes();
      }
    }
    lock.lock();
    position_ += rows_at(position_);
    last_batch_ = std::chrono::steady_clock::now();
    ++taken_;
    changed_.notify_all();
    return batch;
  }

  const std::int64_t size;

 private:
  /// By worker, then by array.
  struct PinnedBatch {
    Tensors pinned;
    std::vector<Future<std::span<std::byte>>> memory;
  };

  std::int64_t rows_at(std::int64_t at) const {
    return std::min(options_.batch, size - (at % size));
  }

  void start(std::int64_t position, std::uint64_t seed) {
    thread_ = {};
    const std::lock_guard lock(mutex_);
    options_.seed = seed;
    position_ = position;
    filled_ = taken_ = 0;
    failure_ = nullptr;
    has_thrown_ = false;
    try {
      thread_ = detail::start_thread("Loader", [this, position](const std::stop_token& stop) {
        fill_from(position, stop);
        const std::shared_ptr<State> last = std::move(self_);
      });
    } catch (const Error&) {
      failure_ = std::current_exception();
      throw;
    }
  }

  void fill(const PinnedBatch& slot, const detail::SampleOrder& order, std::int64_t at,
            const std::stop_token& stop) const {
    auto memory = slot.memory.begin();
    std::vector<std::byte*> to(samples_.forms.size());
    for (const Worker& worker : group_.workers()) {
      for (std::byte*& each : to) each = (memory++)->get().data();
      const auto [begin, end] = rows_of_rank(group_, worker, rows_at(at));
      for (std::int64_t row = begin; row < end && !stop.stop_requested(); ++row)
        samples_.copy(order[(at % size) + row], to, row - begin);
    }
  }

  void fill_from(std::int64_t at, const std::stop_token& stop) {
    filling_for = this;
    std::optional<detail::SampleOrder> order;
    std::unique_lock lock(mutex_);
    try {
      while (changed_.wait(lock, stop, [&] { return filled_ < taken_ + slots_.size(); }) &&
             !stop.stop_requested()) {
        lock.unlock();
        if (!order || at % size == 0)
          order.emplace(size, options_, at / size, samples_.lists_order);
        fill(slots_[filled_ % slots_.size()], *order, at, stop);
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
  detail::Samples samples_;
  LoaderOptions options_;
  std::vector<PinnedBatch> slots_;
  std::deque<Event> marks_;

  /// Held by `next` and `seek`.
  std::mutex calls_;
  std::mutex mutex_;
  std::int64_t position_ = 0;
  std::chrono::steady_clock::time_point last_batch_{};
  std::condition_variable_any changed_;
  std::size_t filled_ = 0;
  std::size_t taken_ = 0;
  std::exception_ptr failure_;
  /// The caller has had `failure_`, so the next call starts the thread again.
  bool has_thrown_ = false;
  /// See `destroy`.
  std::shared_ptr<State> self_;
  std::jthread thread_;
};

Loader::Loader(const Group& group, std::vector<HostArray> arrays, const LoaderOptions& options)
    : state_(std::make_shared<State>(group, detail::samples_in(std::move(arrays)), options)) {
  detail::require_of("Loader", !options.length && !options.pack,
                     "the rows of arrays have one length already; to pad or pack, give a source");
}
Loader::Loader(const Group& group, std::int64_t size, Source source, const LoaderOptions& options)
    : state_(std::make_shared<State>(
          group, detail::sequences_from(size, std::move(source), options), options)) {}
Loader::Loader(Loader&& other) noexcept = default;
Loader& Loader::operator=(Loader&& other) noexcept {
  Loader taken(std::move(other));
  std::swap(state_, taken.state_);
  return *this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): its group has not been moved from.
Loader::~Loader() {
  // A child has no thread to join, so it forgets the state.
  if (state_ && state_->is_in_forked_child()) std::construct_at(&state_);
  if (state_) State::destroy(std::move(state_));
}

Loader::State& Loader::state() const {
  if (!state_) throw Error(ErrorCode::invalid_argument, "Loader: it has been moved from");
  if (state_->is_in_forked_child())
    throw Error(ErrorCode::stopped, "Loader: its thread did not survive fork");
  return *state_;
}

Batch Loader::next() {
  while (true) {
    if (std::optional<Batch> batch = next(std::chrono::hours(1))) return std::move(*batch);
  }
}

std::optional<Batch> Loader::next(std::chrono::duration<double> timeout) {
  state().refuse_on_own_thread();
  return state_->next(std::min<std::chrono::duration<double>>(std::chrono::years(1), timeout));
}

detail::LoaderProgress detail::LoaderProgress::of(const Loader& loader) {
  return loader.state().progress();
}

std::int64_t Loader::size() const { return state().size; }
std::int64_t Loader::position() const { return state().progress().position; }
std::uint64_t Loader::seed() const { return state().progress().seed; }
bool Loader::shuffles() const { return state().options().shuffle; }

void Loader::seek(std::int64_t position, std::optional<std::uint64_t> seed) {
  detail::require_of("seek", position >= 0 && position <= detail::most_samples,
                     "the position is {}; use 0 or more, up to 2^62", position);
  state().refuse_on_own_thread();
  state_->seek(position, seed);
}

}  // namespace troupe
