// The interval between glances follows the steps' length, so that they cost next to nothing, and
// yet the caller is never more than a moment or a few steps ahead.
#include "train/optimizer/step_monitor.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/groups/agreement.hpp"
#include "core/warning.hpp"

namespace troupe::detail {
namespace {

constexpr std::int64_t most_skipped_in_a_row = 100;
constexpr std::size_t most_pending_glances = 3;
constexpr std::int64_t longest_interval = 24;
// There no process's clock may decide.
constexpr std::int64_t interval_across_processes = 8;
// The interval grows while glances are taken sooner than this, and shrinks if they take much
// longer.
constexpr std::chrono::milliseconds usual_glance_time{10};

}  // namespace

std::shared_ptr<StepMonitor> StepMonitor::make(const ModelStates& models, Group heads) {
  std::shared_ptr<StepMonitor> monitor(new StepMonitor(models, std::move(heads)));
  monitor->last_look_ =
      std::make_shared<const std::function<void()>>([weak = monitor->weak_from_this()] {
        if (const std::shared_ptr<StepMonitor> alive = weak.lock()) alive->look();
      });
  call_before_end(models[0]->worker, monitor->last_look_);
  return monitor;
}

StepMonitor::StepMonitor(const ModelStates& models, Group heads)
    : who_(models[0]->index->settings.who), heads_(std::move(heads)) {
  for (const ModelState* model : models) tallies_.push_back(model->tallies);
  for (const Worker& worker : heads_.workers())
    heads_tallies_.push_back(*std::ranges::find(tallies_, worker, &Tensor::worker));
}

StepMonitor::~StepMonitor() { look(); }

Glance StepMonitor::glance_at(const Tensor& tallies) const {
  if (heads_.rank_of(heads_.workers()[0]) != 0) return {tallies, nullptr};
  return {
      tallies, [told = told_, who = who_](const Glance::Values& values) {
        const std::int64_t skipped = values[1];
        if (skipped <= told->latest || skipped - told->before < 2 * (told->latest - told->before))
          return;
        told->latest = skipped;
        print_warning(
            fmt::format("{}: it has skipped {} step{} so far, whose gradient or buffers were not "
                        "finite; see stats()",
                        who, skipped, skipped == 1 ? "" : "s"));
      }};
}

void StepMonitor::look() const {
  if (is_recording() || is_in_forked_child(tallies_[0].worker())) return;
  const std::lock_guard lock(mutex_);
  try {
    glance_at(tallies_[0]);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The runtime has gone, or this is a worker.
  }
}

void StepMonitor::add_glance() {
  Tensor tallies = tallies_[0];
  if (crosses_processes(heads_)) {
    // It fails everywhere if any process's state has.
    const PrivateFailures quiet;
    Tensors copies;
    for (const Tensor& each : heads_tallies_) copies.push_back(clone(each));
    heads_.all_reduce(copies, ReduceOp::max);
    tallies = copies[0];
  }
  glanced_ = sent_;
  glance_time_ = Clock::now();
  pending_.push_back({glance_at(tallies), glanced_, glance_time_});
}

void StepMonitor::take_oldest() {
  const Pending& oldest = pending_.front();
  in_a_row_ = oldest.glance.get()[2];
  seen_ = oldest.steps;
  const Clock::duration taken = Clock::now() - oldest.time;
  if (taken < usual_glance_time) interval_ = std::min(2 * interval_, longest_interval);
  if (taken > 4 * usual_glance_time) interval_ = std::max<std::int64_t>(interval_ / 2, 1);
  pending_.pop_front();
  if (in_a_row_ < most_skipped_in_a_row) return;
  const std::int64_t skipped = in_a_row_;
  for (const Tensor& each : tallies_) fill_(select(each, 0, 2), 0);
  forget_failures();
  throw Error(
      ErrorCode::user_function,
      fmt::format("{}: the last {} steps were all skipped, since their gradient or buffers were "
                  "not finite; look for a NaN in the data or the model, or lower the rate",
                  who_, skipped));
}

void StepMonitor::before_step() {
  if (is_freezing()) return;
  const std::lock_guard lock(mutex_);
  if (crosses_processes(heads_)) {
    if (pending_.size() > 1) take_oldest();
    return;
  }
  const auto may_be_at_limit = [&] { return in_a_row_ + sent_ - seen_ >= most_skipped_in_a_row; };
  if (may_be_at_limit() && sent_ != glanced_ && !is_recording()) add_glance();
  while (!pending_.empty() && (pending_.front().glance.ready() ||
                               pending_.size() > most_pending_glances || may_be_at_limit()))
    take_oldest();
}

void StepMonitor::after_step() {
  when_sent([own = shared_from_this()] {
    const std::lock_guard lock(own->mutex_);
    const std::int64_t unseen = ++own->sent_ - own->glanced_;
    if (crosses_processes(own->heads_)
            ? unseen >= interval_across_processes
            : unseen >= own->interval_ || Clock::now() - own->glance_time_ > usual_glance_time)
      own->add_glance();
  });
}

void StepMonitor::forget_failures() {
  const std::lock_guard lock(mutex_);
  look();
  pending_.clear();
  glanced_ = seen_ = sent_;
  in_a_row_ = 0;
}

void StepMonitor::restart_from(std::int64_t skipped) {
  const std::lock_guard lock(mutex_);
  told_ = std::make_shared<Told>(Told{skipped, skipped});
}

}  // namespace troupe::detail
