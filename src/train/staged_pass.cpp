// One thread sends every pass after those that it needs, and each copy right after the pass that
// makes it. Copies run on the receiver's side streams, so they overlap with its passes.
#include "train/staged_pass.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "pipeline/order.hpp"
#include "train/header.hpp"
#include "train/traced_pass.hpp"

namespace troupe::detail {
namespace {

// A stream for each direction, since a copy that waits holds up those behind it.
enum class Direction : std::uint8_t { onward, back };

Tensor carry(const Tensor& tensor, const Worker& to, Direction direction) {
  if (!tensor.defined() || tensor.worker() == to) return tensor;
  const StreamGuard guard(to.side_stream(static_cast<int>(direction)));
  return tensor.to(to);
}

/// One replica's passes.
class ReplicaPasses {
 public:
  /// A shard with fewer rows than there are micro-batches leaves out the first of those.
  ReplicaPasses(const LayeredModel& model, const ModelGrid& grid, Reducer& reducer,
                std::size_t member, const Tensors& shard, int micro_batches)
      : model_(model),
        grid_(grid),
        stages_(grid.placement.stages),
        reducer_(reducer),
        member_(member),
        first_(micro_batches -
               static_cast<int>(std::min<std::int64_t>(shard[0].size(0), micro_batches))),
        journeys_(micro_batches) {
    cut(shard);
    for (const Placement::Stage& stage : stages_) {
      std::vector<PassInput>& own = weights_.emplace_back();
      for (const Placement::Use& use : stage.uses) own.push_back(take_weight(use));
    }
  }

  void compute(const Pass& pass) {
    if (pass.micro_batch >= first_) pass.backward ? backward(pass) : forward(pass);
  }

  void hand_over(const Pass& pass) {
    if (pass.micro_batch < first_) return;
    Journey& journey = journeys_[pass.micro_batch];
    if (!pass.backward && !is_last_stage(pass)) {
      const Worker& next = state(stages_[pass.stage + 1].first_part).worker;
      for (PassInput& each : journey.onward)
        each.value = carry(each.value, next, Direction::onward);
    }
    if (!pass.backward || pass.stage == 0) return;
    const std::vector<std::optional<Worker>>& sources = journey.held.back().output_workers;
    for (std::size_t i = 0; i < journey.errors.size(); ++i) {
      if (const std::optional<Worker>& source = sources[i])
        journey.errors[i] = carry(journey.errors[i], *source, Direction::back);
    }
    if (is_last_piece(pass)) return_borrowed(pass.stage);
  }

 private:
  struct Held {
    TracedPass pass;
    std::vector<std::optional<Worker>> output_workers{};
  };
  /// Of one micro-batch.
  struct Journey {
    /// What its latest pass has given.
    std::vector<PassInput> onward;
    Tensors errors;
    /// By stage, from the forward pass to the backward pass.
    std::vector<Held> held;
  };

  const ModelState& state(std::size_t part) const { return grid_.at(member_, part); }
  bool is_last_stage(const Pass& pass) const { return pass.stage + 1 == std::ssize(stages_); }
  bool is_last_piece(const Pass& pass) const {
    return pass.micro_batch + 1 == std::ssize(journeys_);
  }

  void cut(const Tensors& shard) {
    const std::int64_t rows = shard[0].size(0), pieces = std::ssize(journeys_) - first_;
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      for (const Tensor& tensor : shard) {
        journeys_[first_ + piece].onward.push_back(
            {pieces == 1 ? tensor
                         : slice(tensor, 0, rows * piece / pieces, rows * (piece + 1) / pieces)});
      }
    }
  }

  // A stage borrows a copy of an earlier stage's weight, and gives back the sum of its gradients.
  PassInput take_weight(const Placement::Use& use) const {
    PassInput input = pass_input(state(use.owner), use.name);
    if (use.seat == use.owner) return input;
    const Worker& worker = state(use.seat).worker;
    return {carry(input.value, worker, Direction::onward), input.is_traced,
            input.is_traced ? worker.empty(input.value.shape()) : Tensor{}};
  }

  void return_borrowed(int stage) {
    for (std::size_t i = 0; i < stages_[stage].uses.size(); ++i) {
      const Placement::Use& use = stages_[stage].uses[i];
      const PassInput weight = std::exchange(weights_[stage][i], {});
      if (use.seat == use.owner || !weight.is_traced) continue;
      returned_[use.name].push_back(
          carry(weight.destination, state(use.owner).worker, Direction::back));
    }
  }

  Tensors read_only(int stage) const {
    Tensors all;
    for (std::size_t part = stages_[stage].first_part; part < stages_[stage].end_part; ++part)
      all.insert(all.end(), {state(part).compute, state(part).master});
    for (std::size_t i = 0; i < weights_[stage].size(); ++i) {
      const Placement::Use& use = stages_[stage].uses[i];
      if (grid_.placement.lent.contains(use.name)) all.push_back(weights_[stage][i].value);
    }
    return all;
  }

  // `values` has the stage's weights, and then its inputs.
  Tensors call_layers(const Placement::Stage& stage, const Tensors& values,
                      std::optional<Value>& count) const {
    Tensors flowing(values.begin() + std::ssize(stage.uses), values.end());
    for (const auto& [number, uses] : stage.layers) {
      NamedTensors named;
      for (const std::size_t use : uses) named[stage.uses[use].name] = values[use];
      if (number < model_.layers.size()) {
        flowing = model_.layers[number](std::move(named), flowing);
        continue;
      }
      Losses losses = model_.last(std::move(named), flowing);
      count = losses.count;
      return {std::move(losses.values)};
    }
    return flowing;
  }

  void forward(const Pass& pass) {
    const Placement::Stage& stage = stages_[pass.stage];
    Journey& journey = journeys_[pass.micro_batch];
    std::vector<PassInput> inputs = weights_[pass.stage];
    for (PassInput& each : std::exchange(journey.onward, {})) inputs.push_back(std::move(each));
    std::optional<Value> count;
    Held& held = journey.held.emplace_back(
        Held{TracedPass(inputs, read_only(pass.stage),
                        [&](const Tensors& values) { return call_layers(stage, values, count); })});
    Pullback& pullback = held.pass.pullback;

    if (is_last_stage(pass)) put_header(held.pass, count, /*adds=*/pass.micro_batch > first_);
    for (std::size_t i = 0; !is_last_stage(pass) && i < pullback.outputs.size(); ++i) {
      const Tensor& output = pullback.outputs[i];
      journey.onward.push_back({output, pullback.is_traced(i)});
      held.output_workers.push_back(output.defined() ? std::optional(output.worker())
                                                     : std::nullopt);
    }
    pullback.outputs.clear();
    // The next micro-batch may write the buffers before this one's backward pass.
    for (std::size_t part = stage.first_part; !is_last_piece(pass) && part < stage.end_part;
         ++part) {
      for (const auto& [type, each] : state(part).buffers) pullback.keep_from(each.live);
    }
  }

  void put_header(const TracedPass& pass, const std::optional<Value>& count, bool adds) const {
    pass.check_losses(trainer_name, std::ranges::any_of(weights_, [](const auto& own) {
                        return std::ranges::any_of(own, &PassInput::is_traced);
                      }));
    const Tensor& losses = pass.pullback.outputs[0];
    require_of(trainer_name, count || losses.rank() != 0,
               "the model returns one number, so the mean over all shards is unknown; return a "
               "loss for each item, or {{their sum, their count}}");
    const ModelState& copy = state(stages_.back().first_part);
    const bool is_split = stages_.back().end_part > stages_.back().first_part + 1;
    put_count(copy, count.value_or(losses.count()), adds);
    put_losses(copy, is_split ? carry(losses, copy.worker, Direction::onward) : losses, adds);
    if (!adds && grid_.crosses_processes()) put_latch(copy);
  }

  void backward(const Pass& pass) {
    const Placement::Stage& stage = stages_[pass.stage];
    Journey& journey = journeys_[pass.micro_batch];
    for (std::size_t part = stage.first_part; is_last_piece(pass) && part < stage.end_part; ++part)
      reducer_.set_header_ready(member_, part);
    const Tensors gradients = journey.held.back().pass.backward(
        std::exchange(journey.errors, {}), /*adds=*/pass.micro_batch > first_,
        [&](std::size_t input) {
          if (is_last_piece(pass) && input < stage.uses.size()) note_complete(stage.uses[input]);
        });
    journey.held.pop_back();
    journey.errors.assign(gradients.begin() + std::ssize(stage.uses), gradients.end());
  }

  void note_complete(const Placement::Use& use) {
    if (use.seat != use.owner) return;
    const ModelState& owner = state(use.owner);
    const std::size_t parameter = owner.layout->find_parameter(use.name).value_or(0);
    for (const Tensor& gradient : std::exchange(returned_[use.name], {}))
      add_(owner.gradient_views[parameter], gradient);
    reducer_.set_ready(member_, use.owner, parameter);
  }

  const LayeredModel& model_;
  const ModelGrid& grid_;
  const std::vector<Placement::Stage>& stages_;
  Reducer& reducer_;
  std::size_t member_;
  /// The first micro-batch that has rows.
  int first_;
  std::vector<Journey> journeys_;
  /// By stage and use.
  std::vector<std::vector<PassInput>> weights_;
  /// By name, the gradients that later stages have given back.
  std::map<std::string, Tensors> returned_;
};

}  // namespace

void send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching batching,
                        const Batch& batch, Reducer& reducer) {
  std::int64_t most_rows = 0;
  for (const Tensors& shard : batch) most_rows = std::max(most_rows, shard[0].size(0));
  const auto pieces = static_cast<int>(std::min<std::int64_t>(batching.pieces, most_rows));
  std::vector<ReplicaPasses> replicas;
  for (std::size_t member = 0; member < batch.size(); ++member) {
    if (batch[member][0].size(0) != 0)
      replicas.emplace_back(model, grid, reducer, member, batch[member], pieces);
  }
  const auto stages = static_cast<int>(grid.placement.stages.size());
  for (const Pass& pass : training_order(stages, pieces, batching.schedule)) {
    // A collective cannot move up past a copy, so all of a pass's come before its copies.
    for (ReplicaPasses& replica : replicas) replica.compute(pass);
    for (ReplicaPasses& replica : replicas) replica.hand_over(pass);
  }
}

}  // namespace troupe::detail
