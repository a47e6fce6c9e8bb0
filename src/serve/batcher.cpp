// When a batch starts, where it goes, and how requests end.
#include "serve/batcher.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/core.h>

namespace troupe::detail {

namespace {

using namespace std::chrono_literals;

// One fills, one or two are on the device, and one is emptied.
constexpr int trays_per_replica = 4;
// With more rows, two groups do better: one is copied and answered while the other is computed.
constexpr std::int64_t most_gathered = 32;
// Clients can be back soon only if their answers are copied soon.
constexpr std::size_t most_gathered_bytes = 128 << 10;
constexpr int longest_pause = 64;

}  // namespace

Batcher::Batcher(std::deque<ServedCopy>& copies, const std::vector<ServerInput>& ports,
                 const Server::Model& model, const ServerOptions& options)
    : options_(options),
      spins_(copies[0].group.workers()[0].backend() == Backend::cuda),
      stats_{.name = options.name} {
  for (ServedCopy& copy : copies) {
    Crew& crew = crews_.emplace_back();
    crew.copy = &copy;
    for (int i = 0; i < trays_per_replica; ++i) {
      std::unique_ptr<Waiter> waiter(new Waiter{&crew, Tray(copy, i, ports, model, options)});
      crew.idle.push_back(waiters_.emplace_back(std::move(waiter)).get());
    }
  }
  for (std::int64_t rows = 0; rows < options.max_batch;)
    stats_.batches[rows = waiters_[0]->tray.size_for(rows + 1)] = 0;
  for (const auto& waiter : waiters_)
    waiter->thread = std::thread([this, own = waiter.get()] { serve(*own); });
  timekeeper_ = std::thread([this] { keep_time(); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory.
Batcher::~Batcher() {
  close(true);
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  timer_.notify_all();
  timekeeper_.join();
  for (const auto& waiter : waiters_) {
    waiter->bell.notify_all();
    waiter->thread.join();
  }
}

// It is held for far less time than sleeping on it takes.
std::unique_lock<std::mutex> Batcher::take_lock() {
  for (int tries = 0; spins_ && tries < 32; ++tries) {
    if (mutex_.try_lock()) return {mutex_, std::adopt_lock};
    // Each try takes the cache line from the holder, so they come ever more rarely.
    for (const auto again = ServerClock::now() + (100ns * (1 << std::min(tries, 4)));
         ServerClock::now() < again;) {
    }
  }
  return std::unique_lock(mutex_);
}

std::optional<Error> Batcher::dead_end() {
  bool any_alive = false;
  for (Crew& crew : crews_) {
    if (!crew.failure) crew.failure = crew.copy->failure();
    any_alive = any_alive || !crew.failure;
  }
  const std::optional<Error>& first = crews_[0].failure;
  if (any_alive || !first) return std::nullopt;
  return Error(first->code(),
               fmt::format("{}: every replica has failed: {}", options_.name, first->what()));
}

Error Batcher::lapse_of(const Request& request) const {
  if (request.options.cancel.stop_requested())
    return {ErrorCode::cancelled, options_.name + ": the request was cancelled"};
  return {ErrorCode::timeout,
          options_.name + ": the request's deadline passed before it could start"};
}

void Batcher::await_room(std::unique_lock<std::mutex>& lock, const Request& request) {
  while (true) {
    close_lobby();
    if (closed_) throw Error(ErrorCode::stopped, options_.name + ": it has been stopped");
    if (const std::optional<Error> error = dead_end()) throw Error(*error);
    if (queue_.rows() == 0 || queue_.rows() + request.rows <= options_.queue_rows) return;
    if (options_.when_full == WhenFull::refuse) {
      ++stats_.refused;
      lock.unlock();
      throw Error(ErrorCode::overloaded, fmt::format("{}: its queue of {} rows is full",
                                                     options_.name, options_.queue_rows));
    }
    if (request.has_lapsed(ServerClock::now())) return;
    room_.wait_for(lock, request.can_lapse() ? 1ms : 100ms);
  }
}

bool Batcher::is_plain(const Request& request) const {
  return request.rows == 1 && !request.can_lapse() &&
         std::ranges::none_of(crews_,
                              [](const Crew& crew) { return crew.copy->failure().has_value(); });
}

void Batcher::submit(RequestPtr request) {
  request->outputs = waiters_[0]->tray.make_outputs(request->rows);
  const bool plain = is_plain(*request);
  if (plain && lobby_.enter(request)) return;
  std::unique_lock lock = take_lock();
  // If it had only been closed for a moment, closing it again would send more clients this way.
  if (plain && lobby_.enter(request)) return;
  await_room(lock, *request);
  ++stats_.accepted;
  ++open_;
  if (request->can_lapse() && request->has_lapsed(ServerClock::now())) {
    lock.unlock();
    Requests lapsed;
    lapsed.push_back(std::move(request));
    deliver(lapsed);
    return retire(lapsed);
  }
  queue_.push(std::move(request));
  hand_out();
}

void Batcher::close_lobby() {
  const std::int64_t came = lobby_.close(queue_);
  stats_.accepted += came;
  open_ += came;
}

bool Batcher::may_start(const Crew& crew) const {
  if (queue_.rows() >= options_.max_batch) return true;
  if (options_.delay > 0s && !closed_ && ServerClock::now() - queue_.oldest() < options_.delay)
    return false;
  if (stats_.accepted < crew.awaited && ServerClock::now() < crew.linger_end) return false;
  // A second batch overlaps its transfers with the first one's work, which pays if it is large.
  return crew.batches == 0 || (crew.batches == 1 && 2 * queue_.rows() > options_.max_batch);
}

// It follows `may_start`. Every other change is made by a thread that then calls `hand_out`.
std::int64_t Batcher::quiet_rows() const {
  if (closed_ || options_.delay > 0s) return 0;
  std::int64_t most = options_.queue_rows;
  for (const Crew& crew : crews_) {
    if (crew.failure) return 0;
    if (crew.idle.empty()) continue;
    most = std::min(most, options_.max_batch - 1);
    if (crew.awaited != 0) {
      most = std::min(
          most, queue_.rows() + static_cast<std::int64_t>(crew.awaited - stats_.accepted) - 1);
    } else if (crew.batches < 2) {
      most = std::min(most, crew.batches * options_.max_batch / 2);
    }
  }
  return most - queue_.rows();
}

void Batcher::linger(Crew& crew, ServerClock::time_point end) {
  while (crew.awaited != 0 && ServerClock::now() < end) std::this_thread::yield();
  if (crew.awaited == 0) return;
  const std::unique_lock lock = take_lock();
  close_lobby();
  if (crew.linger_end == end) end_lingering(crew);
  hand_out();
}

void Batcher::end_lingering(Crew& crew) const {
  if (crew.awaited == 0) return;
  const bool in_vain = stats_.accepted < crew.awaited;
  crew.pause = in_vain ? std::min((2 * crew.pause) + 1, longest_pause) : crew.pause / 2;
  crew.batches_without_lingering = in_vain ? crew.pause : 0;
  crew.awaited = 0;
}

void Batcher::hand_out() {
  close_lobby();
  while (queue_.rows() != 0) {
    Crew* least = nullptr;
    for (Crew& crew : crews_) {
      if (!crew.failure && !crew.idle.empty() && (least == nullptr || crew.rows < least->rows))
        least = &crew;
    }
    if (least == nullptr || !may_start(*least)) break;
    least->failure = least->copy->failure();
    if (least->failure) continue;
    Waiter& waiter = *least->idle.back();
    least->idle.pop_back();
    waiter.rows = queue_.take(options_.max_batch, waiter.batch);
    ++least->batches;
    least->rows += waiter.rows;
    ++stats_.batches[waiter.tray.size_for(waiter.rows)];
    stats_.batched_rows += waiter.rows;
    waiter.called = true;
    end_lingering(*least);
    waiter.bell.notify_one();
    room_.notify_all();
  }
  lobby_.open(quiet_rows());
  if (queue_.rows() == 0 || timing_) return;
  const bool all_failed =
      std::ranges::all_of(crews_, [](const Crew& crew) { return crew.failure.has_value(); });
  timing_ = queue_.any_can_lapse() || options_.delay > 0s || all_failed;
  if (timing_) timer_.notify_one();
}

bool Batcher::await_call(Waiter& waiter) {
  for (const auto end = ServerClock::now() + 200us;
       spins_ && !waiter.called && ServerClock::now() < end;)
    std::this_thread::yield();
  if (!waiter.called) {
    std::unique_lock lock(mutex_);
    waiter.bell.wait(lock, [&] { return waiter.called || ending_; });
  }
  return waiter.called.exchange(false);
}

std::optional<ServerClock::time_point> Batcher::come_back(Waiter& waiter, std::size_t requests,
                                                          std::int64_t rows,
                                                          ServerClock::time_point start) {
  Crew& crew = *waiter.crew;
  const std::unique_lock lock = take_lock();
  close_lobby();
  --crew.batches;
  crew.rows -= rows;
  crew.batches_without_lingering = std::max(crew.batches_without_lingering - 1, 0);
  std::optional<ServerClock::time_point> end;
  if (spins_ && crew.batches == 0 && crew.batches_without_lingering == 0 &&
      (requests > 1 || queue_.rows() != 0) && rows + queue_.rows() <= most_gathered &&
      waiter.tray.output_bytes(rows) <= most_gathered_bytes) {
    const ServerClock::time_point now = ServerClock::now();
    crew.awaited = stats_.accepted + requests;
    end = crew.linger_end = now + std::min<ServerClock::duration>((now - start) * 3 / 4, 100us);
    // It will be free by the time that they have all asked, and the others may be asleep.
    crew.idle.push_back(&waiter);
  }
  hand_out();
  return end;
}

void Batcher::serve(Waiter& waiter) {
  Requests batch;
  // Freeing a request holds up its client's next allocation, so that is left for a quiet moment.
  Requests delivered;
  const auto tidy = [&] { retire(delivered); };
  while (await_call(waiter)) {
    batch.swap(waiter.batch);
    const std::int64_t rows = waiter.rows;
    const ServerClock::time_point start = ServerClock::now();
    bool on_device = true;
    std::optional<ServerClock::time_point> linger_end;
    const auto device_done = [&] {
      if (std::exchange(on_device, false))
        linger_end = come_back(waiter, batch.size(), rows, start);
    };
    const auto live = std::ranges::partition(
        batch, [start](const RequestPtr& request) { return request->has_lapsed(start); });
    if (!live.empty()) waiter.tray.answer(live, std::ref(tidy), std::ref(device_done));
    device_done();
    deliver(batch);
    tidy();
    delivered.swap(batch);
    if (linger_end) {
      waiter.tray.expect(rows);
      linger(*waiter.crew, *linger_end);
      if (!waiter.called) tidy();
    } else {
      tidy();
      const std::unique_lock lock = take_lock();
      waiter.crew->idle.push_back(&waiter);
      hand_out();
    }
  }
}

void Batcher::deliver(const Requests& requests) {
  const ServerClock::time_point now = ServerClock::now();
  for (const RequestPtr& request : requests) {
    if (!request->answered && !request->error) request->error = lapse_of(*request);
  }
  // They are counted first, so that a client who has an answer finds it in the statistics.
  std::unique_lock lock = take_lock();
  for (const RequestPtr& request : requests) {
    if (const std::optional<Error>& error = request->error) {
      const ErrorCode code = error->code();
      const bool lapsed =
          request->has_lapsed(now) && (code == ErrorCode::timeout || code == ErrorCode::cancelled);
      ++(!lapsed ? stats_.failed : code == ErrorCode::timeout ? stats_.expired : stats_.cancelled);
      continue;
    }
    const double seconds = std::chrono::duration<double>(now - request->submitted).count();
    ++stats_.succeeded;
    stats_.total_seconds += seconds;
    latencies_.add(seconds);
  }
  lock.unlock();
  for (const RequestPtr& request : requests) {
    if (const std::optional<Error>& error = request->error) {
      request->promise.set_error(*error);
    } else {
      request->promise.set_value(std::move(request->outputs));
    }
  }
}

void Batcher::retire(Requests& requests) {
  const std::size_t count = requests.size();
  if (count == 0) return;
  requests.clear();
  const std::unique_lock lock = take_lock();
  open_ -= count;
  if (closed_) quiet_.notify_all();
}

void Batcher::keep_time() {
  std::unique_lock lock(mutex_);
  while (true) {
    timer_.wait(lock, [&] { return timing_ || ending_; });
    if (ending_) return;
    close_lobby();
    Requests ended;
    const ServerClock::time_point now = ServerClock::now();
    if (queue_.any_can_lapse()) queue_.take_lapsed(now, ended);
    if (const std::optional<Error> error = dead_end()) {
      queue_.take(std::numeric_limits<std::int64_t>::max(), ended);
      for (const RequestPtr& request : ended) request->error = error;
    }
    timing_ = false;
    hand_out();
    if (ended.empty()) {
      const std::chrono::duration<double> due =
          queue_.rows() != 0 ? options_.delay - (now - queue_.oldest()) : 0s;
      if (timing_) timer_.wait_for(lock, due > 0s && due < 1ms ? due : 1ms);
      continue;
    }
    room_.notify_all();
    lock.unlock();
    deliver(ended);
    retire(ended);
    lock.lock();
  }
}

void Batcher::close(bool drain) {
  std::unique_lock lock(mutex_);
  close_lobby();
  closed_ = true;
  room_.notify_all();
  Requests dropped;
  if (!drain) queue_.take(std::numeric_limits<std::int64_t>::max(), dropped);
  hand_out();
  lock.unlock();
  for (const RequestPtr& request : dropped)
    request->error =
        Error(ErrorCode::stopped, options_.name + ": it was stopped with the request in its queue");
  deliver(dropped);
  retire(dropped);
  lock.lock();
  quiet_.wait(lock, [&] { return open_ == 0; });
}

ServerStats Batcher::stats() {
  const std::unique_lock lock = take_lock();
  close_lobby();
  dead_end();
  ServerStats stats = stats_;
  stats.queued_rows = queue_.rows();
  stats.p50_seconds = latencies_.quantile(0.5);
  stats.p90_seconds = latencies_.quantile(0.9);
  stats.p99_seconds = latencies_.quantile(0.99);
  stats.healthy = !closed_;
  for (const Crew& crew : crews_)
    stats.healthy = !stats.failures.emplace_back(crew.failure) && stats.healthy;
  return stats;
}

}  // namespace troupe::detail
