// Each forward pass keeps a tape of its own. Micro-batches may come in any order, so a stage counts
// them to know when its gradients are complete.
#include "train/layouts/replica_passes.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "train/layouts/pass_clock.hpp"

namespace troupe::detail {
namespace {

// Sums of it are those of the whole.
Tensor on_first_worker(const Tensor& x) {
  if (!x.is_on_group()) return x;
  return (x.split_axis() ? sum(cast(x, DType::f32)) : x).parts()[0];
}

}  // namespace

ReplicaPasses::ReplicaPasses(const Common& common, std::size_t number, std::size_t member,
                             const Tensors& shard, const RowCounts& rows)
    : model_(common.model),
      grid_(common.grid),
      stages_(grid_.plan.stages),
      calls_(common.calls),
      links_(grid_, member),
      first_call_(number * common.order.micro_batches),
      member_(member),
      has_halves_(common.order.has_halves),
      pieces_(static_cast<int>(std::min<std::int64_t>(rows[0], common.order.micro_batches))),
      first_(common.order.micro_batches - pieces_),
      micro_batches_(common.order.micro_batches),
      progress_(stages_.size()),
      weights_(grid_, calls_.reducer, common.shards, member) {
  cut(shard, rows);
  // A second half may come after another micro-batch's first, so none can be the one that
  // overwrites.
  if (has_halves_ && calls_.reducer != nullptr && !weights_.is_by_micro_batch())
    weights_.zero_gradients();
  // This process cannot see whether another has used a weight that it lends.
  for (const StagePlan::Stage& stage : std::span(stages_).first(
           calls_.use != nullptr && grid_.spans_processes ? stages_.size() : 0)) {
    for (const StagePlan::Use& use : stage.uses) {
      const std::optional<std::size_t> parameter =
          grid_.parts[use.owner].index->find_parameter(use.name);
      if (parameter && use.user != use.owner && grid_.find(member, use.user) == nullptr)
        note_use(use, *parameter);
    }
  }
}

void ReplicaPasses::cut(Tensors shard, const RowCounts& rows) {
  for (Tensor& tensor : shard) {
    if (grid_.plan.tensor_workers > 1) tensor = replicate(tensor, links_.group_of(0));
  }
  for (std::int64_t piece = 0; piece < pieces_; ++piece) {
    const std::int64_t begin = rows[0] * piece / pieces_, end = rows[0] * (piece + 1) / pieces_;
    MicroBatchState& own = micro_batches_[first_ + piece];
    own.rows = pieces_ == 1 ? rows : RowCounts(rows.size(), end - begin);
    for (const Tensor& tensor : shard)
      own.flowing.push_back(pieces_ == 1 ? tensor : slice(tensor, 0, begin, end));
    own.held.resize(stages_.size());
    own.handed.resize(stages_.size());
    own.handed[0].is_traced.resize(shard.size());
  }
}

void ReplicaPasses::lead() {
  for (int stage = 0; stage < std::ssize(stages_); ++stage) {
    compute({stage, first_});
    hand_over({stage, first_});
  }
  has_led_ = true;
}

std::vector<std::int64_t> ReplicaPasses::compute(const Pass& pass) {
  if (!is_due(pass)) return {};
  Progress& progress = progress_[pass.stage];
  progress.forwards += pass.is_forward() ? 1 : 0;
  progress.inputs += pass.gives_inputs() ? 1 : 0;
  progress.weights += pass.gives_weights() ? 1 : 0;
  if (!links_.is_here(pass.stage)) return {};
  if (calls_.clock != nullptr)
    calls_.clock->start(member_, pass,
                        pass.kind == PassKind::weight_gradients
                            ? Tensors()
                            : micro_batches_[pass.micro_batch].flowing);
  if (pass.is_forward()) forward(pass);
  if (pass.gives_inputs()) send_input_gradients(pass);
  if (pass.gives_weights()) send_weight_gradients(pass);
  if (calls_.clock != nullptr) calls_.clock->stop(member_, pass);
  const bool leaves = pass.is_forward() && !is_last(pass) && !links_.is_here(pass.stage + 1);
  return leaves ? describe_outputs(pass) : std::vector<std::int64_t>();
}

void ReplicaPasses::hand_over(const Pass& pass, std::span<const std::int64_t> told) {
  if (!is_due(pass)) return;
  if (pass.is_forward() && !is_last(pass)) hand_onward(pass, told);
  if (pass.gives_inputs() && pass.stage != 0) hand_back(pass);
}

void ReplicaPasses::forward(const Pass& pass) {
  const StagePlan::Stage& stage = stages_[pass.stage];
  MicroBatchState& piece = micro_batches_[pass.micro_batch];
  const bool trains = calls_.reducer != nullptr;
  std::vector<PassInput> inputs = weights_.inputs(pass);
  for (std::size_t i = 0; Tensor & each : std::exchange(piece.flowing, {}))
    inputs.push_back({std::move(each), piece.handed[pass.stage].is_traced[i++]});
  Losses outcome{Tensor()};
  if (piece.marks.empty()) calls_.watch.begin_call();
  calls_.watch.uneven_losses = std::move(piece.uneven_losses);
  calls_.enter(first_call_ + pass.micro_batch - first_);
  Held held{TracedPass(
      inputs, weights_.read_only(pass.stage), trains ? &grid_.trained : nullptr,
      [&](const Tensors& values) { return model_.call(stage, values, outcome); }, piece.marks)};
  Pullback& pullback = held.pass.pullback;
  piece.marks.push_back(pullback.mark());
  calls_.note_pass(pullback, outcome);
  calls_.leave();
  for (const std::size_t input : held.pass.reached_inputs()) {
    if (input < stage.uses.size()) note_use(stage.uses[input], inputs[input].parameter);
  }

  if (is_last(pass)) put_header(held.pass, outcome, piece.rows);
  piece.uneven_losses = std::exchange(calls_.watch.uneven_losses, {});
  if (is_last(pass)) piece.uneven_losses.clear();
  for (std::size_t i = 0; !is_last(pass) && i < pullback.outputs.size(); ++i) {
    const Tensor& output = piece.flowing.emplace_back(pullback.outputs[i]);
    piece.handed[pass.stage + 1].is_traced.push_back(pullback.is_traced(i));
    held.output_groups.push_back(output.defined() ? std::optional(output.group()) : std::nullopt);
    require_of(
        trainer_name,
        !output.defined() || !output.is_on_group() || output.group() == links_.group_of(pass.stage),
        "a layer hands on a tensor that is on another group than its stage's");
  }
  if (!trains) return;
  pullback.outputs.clear();
  // The next micro-batch may write the buffers before this one's backward pass.
  for (std::size_t part = stage.first_part;
       progress_[pass.stage].forwards < pieces_ && part < stage.end_part; ++part) {
    for (const auto& [type, each] : grid_.at(member_, part).buffers) pullback.keep_from(each.live);
  }
  piece.held[pass.stage].emplace(std::move(held));
}

void ReplicaPasses::note_use(const StagePlan::Use& use, std::size_t parameter) const {
  for (std::size_t i = 0; i < grid_.plan.tensor_workers; ++i)
    calls_.use->note(use.owner + i, parameter);
}

void ReplicaPasses::put_header(const TracedPass& pass, const Losses& outcome,
                               const RowCounts& rows) const {
  pass.check_losses(trainer_name, grid_.has_trained && calls_.reducer != nullptr);
  const Tensor& header = calls_.headers[member_];
  const bool adds = progress_.back().forwards > 1;
  for (auto& [number, values, count] :
       tallies_of(calls_.watch, pass.pullback, outcome, rows, calls_.metrics)) {
    if (number == 0 && !adds) clear_metrics(header, calls_.metrics);
    if (count.tensor() != nullptr && count.tensor()->count() == 1)
      count = on_first_worker(*count.tensor());
    put_count(header, number, count, adds);
    put_sum(header, number,
            grid_.plan.tensor_workers > 1
                ? carry(on_first_worker(values), header.worker(), Direction::onward)
                : values,
            adds);
  }
  if (!adds && grid_.crosses_processes() && calls_.reducer != nullptr)
    put_latch(grid_.at(member_, stages_.back().first_part));
}

// Whether it has left an uneven loss, and then each output's form and whether it is traced.
std::vector<std::int64_t> ReplicaPasses::describe_outputs(const Pass& pass) {
  MicroBatchState& piece = micro_batches_[pass.micro_batch];
  Handed& handed = piece.handed[pass.stage + 1];
  std::vector<std::int64_t> numbers{std::exchange(piece.uneven_losses, {}).empty() ? 0 : 1};
  for (std::size_t i = 0; i < piece.flowing.size(); ++i) {
    numbers.push_back(handed.is_traced[i] ? 1 : 0);
    handed.forms.emplace_back(TensorForm::of(piece.flowing[i])).encode(numbers);
  }
  return numbers;
}

void ReplicaPasses::hand_onward(const Pass& pass, std::span<const std::int64_t> told) {
  MicroBatchState& piece = micro_batches_[pass.micro_batch];
  Handed& handed = piece.handed[pass.stage + 1];
  if (!links_.is_here(pass.stage) && links_.is_here(pass.stage + 1)) {
    // It matches no losses, so the model has to give their count.
    if (told[0] != 0) piece.uneven_losses.push_back({{}, {}, /*is_mean=*/true, {}});
    for (told = told.subspan(1); !told.empty();) {
      handed.is_traced.push_back(std::exchange(told, told.subspan(1))[0] != 0);
      handed.forms.push_back(TensorForm::decode(told));
    }
  }
  piece.flowing.resize(handed.is_traced.size());
  handed.forms.resize(handed.is_traced.size());
  for (std::size_t i = 0; i < piece.flowing.size(); ++i)
    piece.flowing[i] = links_.move(piece.flowing[i], pass.stage, pass.stage + 1, handed.forms[i]);
  if (!links_.is_here(pass.stage + 1)) piece.flowing.clear();
}

void ReplicaPasses::hand_back(const Pass& pass) {
  MicroBatchState& piece = micro_batches_[pass.micro_batch];
  const Handed& handed = piece.handed[pass.stage];
  const std::optional<Held>& earlier = piece.held[pass.stage - 1];
  piece.flowing.resize(handed.is_traced.size());
  for (std::size_t i = 0; i < piece.flowing.size(); ++i) {
    Tensor& gradient = piece.flowing[i];
    if (!handed.is_traced[i]) continue;
    if (!earlier || !links_.is_here(pass.stage))
      gradient = links_.move(gradient, pass.stage, pass.stage - 1, handed.forms[i]);
    if (!earlier) continue;
    if (const std::optional<Group>& source = earlier->output_groups[i])
      gradient = carry(gradient, *source, Direction::back);
  }
  if (completes(progress_[pass.stage].inputs)) weights_.return_borrowed(pass.stage);
}

// A borrowed weight's gradient is never put off, so it is back before its owner's last pass.
void ReplicaPasses::send_input_gradients(const Pass& pass) {
  const StagePlan::Stage& stage = stages_[pass.stage];
  MicroBatchState& piece = micro_batches_[pass.micro_batch];
  const Progress& progress = progress_[pass.stage];
  for (std::size_t part = stage.first_part; progress.inputs == pieces_ && part < stage.end_part;
       ++part)
    calls_.reducer->set_header_ready(member_, part);
  TracedPass& traced =
      piece.held[pass.stage].value().pass;  // NOLINT(bugprone-unchecked-optional-access)
  weights_.before_backward(pass, traced.pullback);
  std::vector<bool> put_off(
      has_halves_ ? stage.uses.size() + piece.handed[pass.stage].is_traced.size() : 0);
  for (std::size_t i = 0; has_halves_ && i < stage.uses.size(); ++i)
    put_off[i] = stage.uses[i].user == stage.uses[i].owner;
  const auto on_ready = [this, pass, &stage, &progress](std::size_t input, const Tensor& gradient) {
    if (input < stage.uses.size() &&
        completes(stage.uses[input].user == stage.uses[input].owner ? progress.weights
                                                                    : progress.inputs))
      weights_.note_complete(pass, input, gradient);
  };
  const Tensors gradients = traced.backward(
      std::exchange(piece.flowing, {}),
      /*adds=*/!weights_.is_by_micro_batch() && (has_halves_ || progress.inputs > 1), on_ready,
      put_off);
  piece.flowing.assign(gradients.begin() + std::ssize(stage.uses), gradients.end());
}

void ReplicaPasses::send_weight_gradients(const Pass& pass) {
  std::optional<Held>& held = micro_batches_[pass.micro_batch].held[pass.stage];
  if (held) held->pass.pullback.second_half();
  held.reset();
  if (completes(progress_[pass.stage].weights)) weights_.after_complete(pass);
}

}  // namespace troupe::detail
