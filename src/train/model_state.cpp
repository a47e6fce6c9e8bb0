// Making one worker's tensors for a model, and clearing their errors.
#include "train/model_state.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

Tensor by_chunk(const Worker& worker, const FlatLayout& layout, double Treatment::* field) {
  std::vector<float> values;
  for (const FlatLayout::Entry& entry : layout.parameters) {
    const std::int64_t chunks = (entry.shape.count() + FlatLayout::chunk - 1) / FlatLayout::chunk;
    if (!entry.treatment.frozen)
      values.insert(values.end(), chunks, static_cast<float>(entry.treatment.*field));
  }
  return worker.upload(values, {std::ssize(values), 1});
}

bool raises_a_flag(const Error& error) {
  return error.code() == ErrorCode::bad_index || error.code() == ErrorCode::user_function;
}

}  // namespace

ModelState::ModelState(const Worker& worker, std::shared_ptr<const FlatLayout> shared_layout)
    : worker(worker),
      layout(std::move(shared_layout)),
      master(worker.zeros({layout->size})),
      compute(layout->settings.compute == DType::f32
                  ? master
                  : worker.zeros({layout->size}, layout->settings.compute)),
      gradient(worker.zeros({layout->trained_end})),
      rate(worker.zeros({})),
      steps(worker.zeros({}, DType::i64)),
      skipped_steps(worker.zeros({}, DType::i64)),
      gradient_norm(worker.zeros({}, DType::f64)),
      loss_sums(worker.zeros({2}, DType::f64)),
      latch(worker.zeros({})) {
  while (moments.size() < layout->settings.moments().size())
    moments.push_back(worker.zeros({layout->trained_end}));
  bool all_as_usual = true;
  for (const FlatLayout::Entry& entry : layout->parameters) {
    weight_views.push_back(entry.view(compute));
    gradient_views.push_back(entry.treatment.frozen ? worker.empty(entry.shape)
                                                    : entry.view(gradient));
    all_as_usual =
        all_as_usual && (entry.treatment.frozen || entry.treatment == layout->settings.usual());
  }
  if (!all_as_usual) {
    weight_decays = by_chunk(worker, *layout, &Treatment::weight_decay);
    rate_factors = by_chunk(worker, *layout, &Treatment::rate_factor);
  }
  for (const auto& [type, size] : layout->buffer_sizes)
    buffers[type] = {worker.zeros({size}, type), worker.zeros({size}, type)};
  for (const FlatLayout::Entry& entry : layout->buffers)
    buffer_views.push_back(entry.view(buffers[entry.type].live));
}

void ModelState::initialise(const std::vector<Parameter>& parameters,
                            const std::vector<Parameter>& initial_buffers) const {
  for (std::size_t i = 0; i < parameters.size(); ++i)
    copy_(layout->parameters[i].view(master), parameters[i].initial);
  for (std::size_t i = 0; i < initial_buffers.size(); ++i) {
    const FlatLayout::Entry& entry = layout->buffers[i];
    copy_(entry.view(buffers.at(entry.type).kept), initial_buffers[i].initial);
  }
}

Tensors ModelState::persistent() const {
  Tensors all{master, steps, skipped_steps};
  all.insert(all.end(), moments.begin(), moments.end());
  for (const auto& [type, each] : buffers) all.push_back(each.kept);
  return all;
}

void ModelState::refresh() const {
  if (layout->settings.compute != DType::f32) copy_(compute, master);
  put_buffers_back();
}

void ModelState::put_buffers_back() const {
  for (const auto& [type, each] : buffers) copy_(each.live, each.kept);
}

Tensors ModelState::master_views() const {
  Tensors views;
  for (const FlatLayout::Entry& entry : layout->parameters) views.push_back(entry.view(master));
  return views;
}

Future<OptimizerStats> ModelState::stats() const {
  const auto stats = std::make_shared<OptimizerStats>();
  return make_future(download_all({{steps, &stats->steps},
                                   {skipped_steps, &stats->skipped_steps},
                                   {gradient_norm, &stats->gradient_norm}},
                                  stats),
                     stats);
}

ClearedError clear_step_errors(std::span<const ModelState> models, const Tensors& others) {
  ClearedError all;
  const auto clear = [&](const Tensor& tensor) {
    const ClearedError cleared = tensor.clear_error().get();
    if (!all.error) all.error = cleared.error;
    return cleared;
  };
  for (const ModelState& model : models) {
    clear(model.latch);
    const bool latched = model.latch.item<float>().get() != 0;
    fill_(model.latch, 0);
    Tensors lasting = model.persistent();
    lasting.push_back(model.compute);
    for (const Tensor& tensor : lasting) {
      const auto [error, intact] = clear(tensor);
      // Updates have run since a failure that the latch has seen, but have changed nothing.
      if (error && !intact && !(latched && raises_a_flag(*error))) all.intact = false;
    }
    for (const Tensor& tensor : {model.gradient, model.gradient_norm, model.loss_sums}) {
      if (clear(tensor).error) fill_(tensor, 0);
    }
    for (const auto& [type, each] : model.buffers) clear(each.live);
    if (all.error) model.put_buffers_back();
  }
  for (const Tensor& tensor : others) {
    if (clear(tensor).error) fill_(tensor, 0);
  }
  return all;
}

}  // namespace troupe::detail
