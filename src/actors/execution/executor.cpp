// Claiming, skipping and committing a command.
#include "actors/execution/executor.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "actors/shared/worker_health.hpp"

namespace troupe::detail {

Step Executor::execute(const Command& command) {
  if (const FailurePtr& fatal = resources_.fatal()) {
    if (command.task) command.task->abandon(*this, fatal);
    return Step::done;
  }
  is_private_ = command.is_private;
  const Step step =
      command.task ? command.task->advance(*this, command)
                   : launch(command, [&](DeviceStream& stream) { return run_op(command, stream); });
  if (step == Step::needs_device) timeline().watch_all();
  if (step == Step::done) end_command();
  return step;
}

void Executor::end_command() {
  has_claim_ = false;
  claim_.upstream.failure = nullptr;
  claim_.upstream.open.clear();
  // Those of a command that was skipped.
  resources_.flags().hand_over();
  ++sequence_;
}

bool Executor::has_room(Lane lane) const {
  return timeline().in_flight(lane) < shared().options().limits.flight_commands &&
         !resources_.buffers().congested();
}

bool Executor::claim(const Command& command, Lane lane, bool despite_failure) {
  if (has_claim_) return true;
  if (!has_room(lane) || (awaits_memory_ && !timeline().idle())) return false;

  const Owner owner = resources_.device().owner();
  command.operands.unpack(claim_.operands);
  claim_.buffers.clear();
  claim_.after.clear();
  for (const Operand& operand : claim_.operands) {
    Buffer* buffer =
        operand.buffer.worker == owner.worker ? &resources_.buffers()[operand.buffer.id] : nullptr;
    claim_.buffers.push_back(buffer);
    if (buffer != nullptr && operand.access != Access::write && !buffer->marks.empty()) {
      buffer->marks.collect(operand.range(), claim_.upstream);
    }
  }

  claim_.views.resize(claim_.operands.size());
  for (std::size_t i = 0;
       i < claim_.operands.size() && (despite_failure || !claim_.upstream.failure); ++i) {
    const Operand& operand = claim_.operands[i];
    Buffer* buffer = claim_.buffers[i];
    if (buffer == nullptr) continue;
    try {
      const bool needed = buffer->block.data == nullptr && operand.buffer.bytes != 0;
      awaits_memory_ = needed && !resources_.memory().allocate(*buffer, operand.buffer, lane);
      if (awaits_memory_) return false;
    } catch (...) {
      claim_.upstream.failure = current_failure(command, ErrorCode::user_function);
    }
    const Range range = operand.range();
    buffer->accesses.forget(timeline().finished_ticks());
    buffer->accesses.conflicts(range, operand.access != Access::read, claim_.after);
    std::byte* data = buffer->block.data != nullptr ? buffer->block.data + range.begin : nullptr;
    claim_.views[i] = {data, operand.type, operand.layout, owner, operand.buffer.memory};
  }
  awaits_memory_ = false;
  has_claim_ = true;
  return true;
}

VerdictPtr Executor::run_op(const Command& command, DeviceStream& stream) {
  Flags& flags = resources_.flags();
  if (std::holds_alternative<op::LatchFailure>(command.op)) {
    VerdictPtr verdict = claim_.upstream.verdict();
    resources_.device().run(stream, flags.latch_op(claim_.operands[0].buffer.id, verdict),
                            claim_.views);
    return verdict;
  }
  const FlagRef flag = command.index_limit >= 0 ? flags.take() : nullptr;
  VerdictPtr verdict =
      flag
          ? claim_.upstream.verdict(
                flags.check_of(flag, command.name, command.index_limit, command.is_private), {flag})
          : claim_.upstream.verdict();
  resources_.device().run(stream, command.op, claim_.views, {command.blas_handle, flag.get()});
  return verdict;
}

Launched Executor::skip(const Command& command, const FailurePtr& failure) {
  const auto verdict = std::make_shared<Verdict>(failure);
  for (std::size_t i = 0; i < claim_.operands.size(); ++i) {
    const Operand& operand = claim_.operands[i];
    Buffer* buffer = claim_.buffers[i];
    if (buffer == nullptr || operand.access == Access::read) continue;
    // A tensor that never had data has none to keep intact.
    buffer->marks.add({operand.layout, operand.type}, verdict, buffer->written);
  }
  resources_.completions().note(failure, position(command));
  return {.skipped = failure};
}

void Executor::commit(const Command& command, Point end, const VerdictPtr& verdict) {
  for (std::size_t i = 0; i < claim_.operands.size(); ++i) commit_operand(i, end, verdict);
  if (verdict) track(command, end, verdict);
}

void Executor::commit_each(const Command& command, Point end,
                           std::span<const VerdictPtr> verdicts) {
  for (std::size_t i = 0; i < claim_.operands.size(); ++i) {
    commit_operand(i, end, verdicts[i]);
    if (verdicts[i]) track(command, end, verdicts[i]);
  }
}

void Executor::commit_operand(std::size_t index, Point end, const VerdictPtr& verdict) {
  const Operand& operand = claim_.operands[index];
  Buffer* buffer = claim_.buffers[index];
  if (buffer == nullptr) return;
  const bool writes = operand.access != Access::read;
  buffer->accesses.add(operand.range(), writes, end);
  const bool had_data = std::exchange(buffer->written, buffer->written || writes);
  if (writes) buffer->last_write = end;
  if (!writes || (!verdict && buffer->marks.empty())) return;
  const Footprint where(operand.layout, operand.type);
  if (verdict && verdict->parts().undone)
    return buffer->marks.add_undoable(where, operand.access == Access::update, had_data,
                                      verdict->parts());
  // What an update read is part of its verdict, so it replaces the old marks too.
  buffer->marks.overwrite(where);
  if (verdict) buffer->marks.add(where, verdict, false);
}

void Executor::keep_flags_until(Point end) {
  if (FlagRefs flags = resources_.flags().hand_over(); !flags.empty())
    resources_.completions().after_lazily(
        end, [kept = std::move(flags)](const FailurePtr& /*fatal*/) {});
}

void Executor::track(const Command& command, Point end, const VerdictPtr& verdict) {
  Completions& completions = resources_.completions();
  if (const FailurePtr failure = verdict->failure())
    return completions.note(failure, position(command));
  const bool made_here =
      timeline().is_own(end.lane) &&
      std::ranges::find(claim_.upstream.open, verdict) == claim_.upstream.open.end();
  completions.settle_after(end, verdict, position(command), made_here);
}

FailurePtr Executor::current_failure(const Command& command, ErrorCode otherwise) const {
  const Error error =
      current_error(fmt::format("{} on worker {}", command.name, worker()), otherwise);
  // A lost device shows in an event, and a command that fails this early has recorded none.
  if (error.code() == ErrorCode::device) shared().health(worker()).request_probe();
  return shared().make_failure(error, command.is_private);
}

}  // namespace troupe::detail
