// Finding, recording and running a step.
#include "train/step_programs.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

// An op costs a few kilobytes, here and in its graph.
constexpr std::size_t most_cached_ops = 200'000;
// However large they are.
constexpr std::size_t least_cached_steps = 16;

// A program takes a small argument at any address. A larger one would make it capture again.
bool passes_as_it_is(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_pinned() &&
         tensor.count() * size_of(tensor.dtype()) <= (1U << 20);
}

}  // namespace

const StepPrograms::Recorded& StepPrograms::find_or_record(
    Kind kind, const Batch& batch, const Tensors& rates,
    const std::function<void(const Batch&)>& send) {
  std::vector<std::int64_t> key{kind.updates ? 1 : 0, kind.has_accumulated ? 1 : 0};
  for (const Tensors& shard : batch) {
    key.push_back(std::ssize(shard));
    for (const Tensor& tensor : shard) {
      key.insert(key.end(), {static_cast<std::int64_t>(tensor.dtype()), tensor.rank()});
      key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    }
  }
  if (const Recorded* known = recorded_.find(key)) return *known;

  Recorded made;
  Tensors parameters = rates;
  for (const Tensors& shard : batch) {
    Tensors& own = made.inputs.emplace_back();
    for (const Tensor& tensor : shard) parameters.push_back(own.emplace_back(empty_like(tensor)));
  }
  const auto step = [&] {
    draw_in_step_with_workers();
    send(made.inputs);
  };
  made.program =
      record(parameters, step, {.name = kind.updates ? "step" : "accumulate", .arena = arena_});
  ops_ += op_count(made.program);
  const auto forget = [&](const Recorded& old) { ops_ -= op_count(old.program); };
  while (ops_ > most_cached_ops && recorded_.size() >= least_cached_steps) recorded_.evict(forget);
  return recorded_.insert(std::move(key), std::move(made), forget);
}

Tensor StepPrograms::copy_into_room(std::size_t member, std::size_t input, const Tensor& given) {
  Tensor& room = rooms_[{member, input, given.dtype()}];
  if (!room.defined() || room.count() < given.count())
    room = given.worker().empty({given.count()}, given.dtype());
  return copy_(reshape(slice(room, 0, 0, given.count()), given.shape()), given);
}

void StepPrograms::run(Kind kind, const Batch& batch, const Tensors& rates, double rate,
                       const std::function<void(const Batch&)>& send) {
  const Recorded& recorded = find_or_record(kind, batch, rates, send);
  std::vector<Value> arguments(rates.size(), rate);
  for (std::size_t member = 0; member < batch.size(); ++member) {
    for (std::size_t i = 0; i < batch[member].size(); ++i) {
      const Tensor& given = batch[member][i];
      if (given.count() == 0) {
        arguments.emplace_back(recorded.inputs[member][i]);
      } else {
        arguments.emplace_back(passes_as_it_is(given) ? given : copy_into_room(member, i, given));
      }
    }
  }
  recorded.program.run(arguments);
}

}  // namespace troupe::detail
