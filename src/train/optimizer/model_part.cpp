// Moving values between the copies of a part, and between its shards.
#include "train/optimizer/model_part.hpp"

#include <algorithm>
#include <map>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/groups/agreement.hpp"
#include "api/internal.hpp"
#include "train/optimizer/columns.hpp"

namespace troupe::detail {
namespace {

// Values that are split across processes come in a collective, also of those that have no `to`.
void take_part(const Tensor& to, const Tensor& from, const FlatIndex::Entry& entry,
               std::size_t tensor_rank) {
  if (!to.defined() && !crosses_processes(from.group())) return;
  copy_part(to.defined() ? to : from.group().workers()[0].empty(entry.shape, entry.type), from,
            entry.like, tensor_rank);
}

}  // namespace

ModelPart::ModelPart(Group members, const Settings& settings,
                     const std::vector<Parameter>& parameters,
                     const std::vector<Parameter>& buffers, const FlatCuts& cuts)
    : group(std::move(members)),
      index(std::make_shared<const FlatIndex>(settings, parameters, buffers, cuts)) {
  for (const Worker& worker : group.workers())
    copies.emplace_back(worker, index, group.rank_of(worker));
  for (const std::size_t column : {FlatIndex::master_column, FlatIndex::frozen_column}) {
    write_column({this, 1}, column, [&](std::size_t parameter, const Tensors& values) {
      take_part(values[0], parameters[parameter].initial, index->parameters[parameter],
                index->tensor_rank);
    });
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const FlatIndex::Entry& entry = index->buffers[i];
    take_part(copies.empty() ? Tensor() : entry.view(copies[0].buffers.at(entry.type).kept),
              buffers[i].initial, entry, index->tensor_rank);
  }
  for (std::size_t i = 0; settings.average_decay && i < copies.size(); ++i)
    copy_(index->trained(copies[i].columns.back()), index->trained(copies[i].master));
  spread();
}

const ModelState* ModelPart::copy_for(int replica) const {
  const auto found = std::ranges::lower_bound(copies, replica, {}, &ModelState::replica);
  return found != copies.end() && found->replica == replica ? &*found : nullptr;
}

void ModelPart::spread() const {
  std::vector<Tensors> all;
  for (const ModelState& copy : copies) {
    const Tensors own = copy.persistent(/*with_shards=*/false);
    all.resize(own.size());
    for (std::size_t i = 0; i < own.size(); ++i) all[i].push_back(own[i]);
  }
  for (const Tensors& each : all) group.broadcast(each, 0);
  if (index->gathers_compute()) gather(/*with_frozen=*/true);
  for (const ModelState& copy : copies) {
    if (!index->gathers_compute() && index->settings.compute != DType::f32)
      copy_(copy.compute, copy.master);
    copy.put_buffers_back();
  }
}

void ModelPart::gather(bool with_frozen) const {
  constexpr std::int64_t chunk = FlatIndex::chunk;
  if (copies.empty()) return;
  const auto buckets = with_frozen ? index->buckets_of(index->columns[FlatIndex::master_column])
                                   : index->trained_buckets();
  const Span all = index->in_shard({buckets.front().begin, buckets.back().end});
  Tensors shards, weights;
  for (const ModelState& copy : copies) {
    // In the shape that the update has, so that the cast fuses with it.
    Tensor rows = reshape(all.of(copy.master), {-1, chunk});
    if (index->settings.compute != DType::f32) rows = cast(rows, index->settings.compute);
    shards.push_back(reshape(rows, {-1}));
    weights.push_back(copy.compute);
  }
  for (const Span& bucket : buckets) {
    const auto [begin, end] = index->in_shard(bucket);
    gather_weights(group, Span{begin - all.begin, end - all.begin}.of(shards), bucket.of(weights));
  }
}

Tensors ModelPart::hand_out(std::size_t parameter, const Tensor& values) const {
  const FlatIndex::Entry& entry = index->parameters[parameter];
  Tensors given;
  for (const ModelState& copy : copies) given.push_back(copy.worker.empty({entry.shape.count()}));
  take_part(given.empty() ? Tensor() : reshape(given[0], entry.shape), values, entry,
            index->tensor_rank);
  if (!given.empty()) group.broadcast(given, 0);
  return given;
}

void ModelPart::set_weight(std::size_t parameter, const Tensors& given) const {
  const FlatIndex::Entry& entry = index->parameters[parameter];
  const std::size_t column = index->weights_column(index->bucket_of(parameter));
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const auto [place, own] = index->share_of(parameter, index->columns[column], copies[i].shard);
    copy_(place.of(copies[i].columns[column]), own.of(given[i]));
    if (column != FlatIndex::master_column) continue;
    if (index->gathers_compute()) {
      copy_(entry.view(copies[i].compute), reshape(given[i], entry.shape));
    } else if (index->settings.compute != DType::f32) {
      copy_(place.of(copies[i].compute), own.of(given[i]));
    }
  }
}

void set_weight_in(std::span<const ModelPart> parts, std::string_view name, const Tensor& values) {
  std::vector<std::tuple<const ModelPart*, std::size_t, Tensors>> writes;
  Tensors all;
  for (const ModelPart& part : parts) {
    const std::optional<std::size_t> number = part.index->find_parameter(name);
    if (!number) continue;
    const Shape& shape = part.index->parameters[*number].whole_shape();
    require_of("set_weight",
               values.defined() && is_floating(values.dtype()) && values.shape() == shape,
               "{} needs floating values of the shape {}", name, to_string(shape));
    const Tensors given = part.hand_out(*number, values);
    all.insert(all.end(), given.begin(), given.end());
    writes.emplace_back(&part, *number, given);
  }
  require_of("set_weight", !writes.empty(), "there is no parameter named {}", name);
  // A copy would run even behind a bad index, and the old values would be lost.
  if (!is_freezing() && !all.empty()) when_ready(all).get();
  for (const auto& [part, number, given] : writes) part->set_weight(number, given);
}

std::vector<std::span<const ModelPart>> stages_of(std::span<const ModelPart> parts) {
  const std::size_t size = parts.back().index->tensor_rank + 1;
  std::vector<std::span<const ModelPart>> stages;
  for (std::size_t first = 0; first < parts.size(); first += size)
    stages.push_back(parts.subspan(first, size));
  return stages;
}

ModelStates copies_of(std::span<const ModelPart> parts) {
  std::multimap<int, const ModelState*> by_replica;
  for (const ModelPart& part : parts) {
    for (const ModelState& copy : part.copies) by_replica.emplace(copy.replica, &copy);
  }
  ModelStates copies;
  for (const auto& [replica, copy] : by_replica) copies.push_back(copy);
  return copies;
}

}  // namespace troupe::detail
