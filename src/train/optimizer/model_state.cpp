// Making one worker's tensors for a model, and clearing their errors.
#include "train/optimizer/model_state.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

// `value_of` gets a parameter's number.
template <class T, class ValueOf>
Tensor by_chunk(const ModelState& model, const ValueOf& value_of) {
  constexpr std::int64_t chunk = FlatIndex::chunk;
  const FlatIndex& index = *model.index;
  std::vector<T> all(index.trained_end / chunk), own;
  for (std::size_t i = 0; i < index.parameters.size(); ++i) {
    const FlatIndex::Entry& entry = index.parameters[i];
    if (entry.treatment.frozen) continue;
    std::fill_n(all.begin() + (entry.offset / chunk), (entry.shape.count() + chunk - 1) / chunk,
                static_cast<T>(value_of(i)));
  }
  for (const Span& bucket : index.trained_buckets()) {
    const auto [begin, end] = index.piece_of(bucket, model.shard);
    own.insert(own.end(), all.begin() + (begin / chunk), all.begin() + (end / chunk));
  }
  return model.worker.upload(own, {std::ssize(own), 1});
}

Tensors zeros_for(const Worker& worker, const std::vector<FlatIndex::Column>& columns) {
  Tensors all;
  for (const FlatIndex::Column& column : columns)
    all.push_back(worker.zeros({column.size() / column.shards}, column.type));
  return all;
}

bool raises_a_flag(const Error& error) {
  return error.code() == ErrorCode::bad_index || error.code() == ErrorCode::user_function;
}

}  // namespace

ModelState::ModelState(const Worker& worker, std::shared_ptr<const FlatIndex> shared_index,
                       int replica)
    : worker(worker),
      index(std::move(shared_index)),
      replica(replica),
      shard(index->shards > 1 ? replica : 0),
      columns(zeros_for(worker, index->columns)),
      master(columns[FlatIndex::master_column]),
      compute(index->settings.compute == DType::f32 && !index->gathers_compute()
                  ? master
                  : worker.zeros({master.count() * (index->gathers_compute() ? index->shards : 1)},
                                 index->settings.compute)),
      gradient(worker.zeros({index->trained_end / (index->shards_weights ? index->shards : 1)})),
      tallies(worker.zeros({3}, DType::i64)),
      missed_steps(worker.zeros({std::ssize(index->parameters)}, DType::i64)),
      rate(worker.zeros({})),
      steps(select(tallies, 0, 0)),
      gradient_norm(worker.zeros({}, DType::f64)),
      unsealed_steps(worker.zeros({}, DType::i64)),
      header_sums(worker.zeros({FlatIndex::chunk}, DType::f64)),
      latch(worker.zeros({})) {
  offer_as_scratch(gradient);
  bool all_as_usual = true;
  const FlatIndex::Column& frozen = index->columns[FlatIndex::frozen_column];
  for (const FlatIndex::Entry& entry : index->parameters) {
    const auto& [weight_decay, rate_factor, is_frozen, rule] = entry.treatment;
    all_as_usual =
        all_as_usual &&
        (is_frozen || (rate_factor == 1 &&
                       weight_decay == index->settings.rules[rule].weight_decay.value_or(0)));
    if (index->shards_weights) continue;
    weight_views.push_back(entry.type == DType::f32
                               ? entry.view(compute)
                               : entry.view(columns[FlatIndex::frozen_column], frozen.begin));
    read_only_views.push_back(read_only(weight_views.back(), trainers_weight));
    gradient_views.push_back(entry.treatment.frozen ? worker.empty(entry.shape)
                                                    : entry.view(gradient));
  }
  if (!all_as_usual) {
    weight_decays = by_chunk<float>(
        *this, [&](std::size_t i) { return index->parameters[i].treatment.weight_decay; });
    rate_factors = by_chunk<float>(
        *this, [&](std::size_t i) { return index->parameters[i].treatment.rate_factor; });
  }
  parameter_of_chunk = by_chunk<std::int32_t>(*this, std::identity());
  for (const auto& [type, size] : index->buffer_sizes)
    buffers[type] = {worker.zeros({size}, type), worker.zeros({size}, type)};
  for (const FlatIndex::Entry& entry : index->buffers)
    buffer_views.push_back(entry.view(buffers[entry.type].live));
}

Tensors ModelState::persistent(bool with_shards) const {
  Tensors all{tallies, missed_steps, unsealed_steps};
  for (std::size_t i = 0; i < columns.size(); ++i) {
    if (columns[i].count() != 0 && (with_shards || index->columns[i].shards == 1))
      all.push_back(columns[i]);
  }
  for (const auto& [type, each] : buffers) all.push_back(each.kept);
  return all;
}

void ModelState::put_buffers_back() const {
  for (const auto& [type, each] : buffers) copy_(each.live, each.kept);
}

Future<OptimizerStats> ModelState::stats() const {
  const auto stats = std::make_shared<OptimizerStats>();
  return make_future(download_all({{steps, &stats->steps},
                                   {select(tallies, 0, 1), &stats->skipped_steps},
                                   {gradient_norm, &stats->gradient_norm}},
                                  stats),
                     stats);
}

void note_trained(TrainedTensors& trained, const ModelStates& models,
                  const std::vector<Parameter>& parameters, const Settings& settings) {
  for (const auto& [name, initial] : parameters) {
    if (!settings.treatment_of(name).frozen) trained.add(initial, name);
  }
  for (const ModelState* model : models) {
    const bool has_whole_master = model->index->shards == 1 && settings.compute != DType::f32;
    for (const FlatIndex::Entry& entry : model->index->parameters) {
      if (entry.treatment.frozen || model->index->shards_weights) continue;
      trained.add(entry.view(model->compute), entry.name);
      if (has_whole_master) trained.add(entry.view(model->master), entry.name);
    }
  }
}

ClearedError clear_step_errors(const ModelStates& models, const Tensors& others) {
  ClearedError all;
  const auto clear = [&](const Tensor& tensor) {
    const ClearedError cleared = tensor.clear_error().get();
    if (!all.error) all.error = cleared.error;
    return cleared;
  };
  for (const ModelState* state : models) {
    const ModelState& model = *state;
    clear(model.latch);
    const bool latched = model.latch.item<float>().get() != 0;
    fill_(model.latch, 0);
    Tensors lasting = model.persistent();
    // Shards make theirs again, unless those are the master weights.
    const bool is_master = is_same_memory(model.compute, model.master);
    model.index->shards == 1 || is_master ? lasting.push_back(model.compute)
                                          : static_cast<void>(clear(model.compute));
    for (const Tensor& tensor : lasting) {
      const auto [error, intact] = clear(tensor);
      // Updates have run since a failure that the latch has seen, but have changed nothing.
      if (error && !intact && !(latched && raises_a_flag(*error))) all.intact = false;
    }
    clear(model.gradient);
    for (const Tensor& tensor : {model.gradient_norm, model.header_sums}) {
      if (clear(tensor).error) fill_(tensor, 0);
    }
    for (const auto& [type, each] : model.buffers) clear(each.live);
  }
  for (const Tensor& tensor : others) clear(tensor);
  if (!all.error) return all;
  // What has not failed of the passes since the last update would be only a part of them.
  for (const ModelState* model : models) {
    fill_(model->gradient, 0);
    model->put_buffers_back();
  }
  for (const Tensor& tensor : others) fill_(tensor, 0);
  return all;
}

}  // namespace troupe::detail
