// Placing the parameters and the buffers, and taking their views.
#include "train/optimizer/flat_index.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <troupe/ops/views.hpp>

#include "api/ops/float8_copy.hpp"

namespace troupe::detail {
namespace {

std::int64_t whole_chunks(std::int64_t count, std::int64_t chunks = 1) {
  const std::int64_t unit = chunks * FlatIndex::chunk;
  return (count + unit - 1) / unit * unit;
}

void place_entry(FlatIndex::Entry& entry, std::int64_t& end) {
  entry.offset = std::exchange(end, end + whole_chunks(entry.shape.count()));
}

FlatIndex::Entry entry_for(const Parameter& given, DType type, const FlatCuts& cuts) {
  const auto found = cuts.split_like.find(given.name);
  if (found == cuts.split_like.end()) return {given.name, given.initial.shape(), type};
  return {given.name, found->second.parts()[cuts.tensor_rank].shape(), type, found->second};
}

template <class Numbers>
std::optional<std::size_t> number_in(const Numbers& numbers, std::string_view name) {
  const auto found = numbers.find(name);
  return found != numbers.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

Tensor Span::of(const Tensor& flat) const { return slice(flat, 0, begin, end); }

Tensors Span::of(const Tensors& flats) const {
  Tensors slices;
  for (const Tensor& each : flats) slices.push_back(of(each));
  return slices;
}

Tensor FlatIndex::Entry::view(const Tensor& flat, std::int64_t first) const {
  return reshape(slice(flat, 0, offset - first, offset - first + shape.count()), shape);
}

FlatIndex::FlatIndex(Settings settings, const std::vector<Parameter>& parameters,
                     const std::vector<Parameter>& buffers, const FlatCuts& cuts)
    : settings(std::move(settings)),
      shards(cuts.shards),
      tensor_rank(cuts.tensor_rank),
      shards_weights(cuts.shards_weights && shards > 1),
      size(chunk * shards),
      bucket_numbers_(parameters.size()) {
  std::vector<std::size_t> with_master, without;
  for (const Parameter& each : parameters) {
    const Treatment treatment = this->settings.treatment_of(each.name);
    const bool stays = treatment.frozen && this->settings.compute == DType::bf16 &&
                       each.initial.dtype() == DType::bf16;
    if (treatment.frozen) (stays ? without : with_master).push_back(this->parameters.size());
    parameter_numbers_[each.name] = this->parameters.size();
    Entry& entry =
        this->parameters.emplace_back(entry_for(each, stays ? DType::bf16 : DType::f32, cuts));
    entry.treatment = treatment;
    entry.has_float8_copy = shards_weights && cuts.float8_least_size && entry.shape.rank() == 2 &&
                            reason_against_float8(entry.shape, *cuts.float8_least_size) == nullptr;
  }
  add_trained(cuts.bucket_bytes);
  add_buckets(with_master, cuts.bucket_bytes);
  columns.push_back({{{0, size}, 0, buckets.size()}, "weights", DType::f32, shards});
  columns.push_back({add_buckets(without, cuts.bucket_bytes), "weights", this->settings.compute,
                     shards_weights ? shards : 1});
  for (Section& section : sections) {
    section.first_column = columns.size();
    for (const std::string& name : this->settings.rules[section.rule].state)
      columns.push_back({section, name, DType::f32, shards});
  }
  if (this->settings.average_decay)
    columns.push_back({{{0, trained_end}, 0, trained_buckets_}, "average", DType::f32, shards});
  for (const Parameter& each : buffers) {
    const DType type = each.initial.dtype();
    buffer_numbers_[each.name] = this->buffers.size();
    place_entry(this->buffers.emplace_back(entry_for(each, type, cuts)), buffer_sizes[type]);
  }
}

void FlatIndex::add_trained(std::size_t bucket_bytes) {
  std::map<std::pair<bool, std::size_t>, std::vector<std::size_t>> by_split_and_rule;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Entry& entry = parameters[i];
    if (!entry.treatment.frozen)
      by_split_and_rule[{entry.is_split(), entry.treatment.rule}].push_back(i);
  }
  replicated_end_ = size;
  for (const auto& [kind, numbers] : by_split_and_rule) {
    sections.push_back({add_buckets(numbers, bucket_bytes), kind.second});
    if (!kind.first) replicated_end_ = size;
  }
  if (buckets.empty()) {
    buckets.push_back({{size, size + (shards > 1 ? chunk * shards : 0)}});
    size = buckets[0].end;
  }
  trained_buckets_ = buckets.size();
  trained_end = size;
}

// They fill from the last parameter, so the small one is that which a backward pass finishes last.
FlatIndex::Stretch FlatIndex::add_buckets(std::vector<std::size_t> numbers,
                                          std::size_t least_bytes) {
  std::ranges::sort(numbers, {},
                    [&](std::size_t i) { return std::pair(parameters[i].has_float8_copy, i); });
  const std::int64_t begin = size;
  std::vector<Bucket> added;
  std::size_t bytes = 0;
  for (const std::size_t i : std::views::reverse(numbers)) {
    if (added.empty() || bytes >= least_bytes ||
        parameters[added.back().parameters[0]].has_float8_copy ||
        parameters[added.back().parameters[0]].is_split() != parameters[i].is_split()) {
      added.emplace_back();
      bytes = 0;
    }
    added.back().parameters.push_back(i);
    bytes += whole_chunks(parameters[i].shape.count()) * sizeof(float);
  }
  std::ranges::reverse(added);
  for (Bucket& bucket : added) {
    std::ranges::reverse(bucket.parameters);
    bucket.begin = size;
    for (const std::size_t number : bucket.parameters) {
      place_entry(parameters[number], size);
      bucket_numbers_[number] = buckets.size();
    }
    // No shard's piece is empty.
    if (shards > 1) size = whole_chunks(std::max(size, bucket.begin + 1), shards);
    bucket.end = size;
    buckets.push_back(std::move(bucket));
  }
  return {{begin, size}, buckets.size() - added.size(), buckets.size()};
}

FlatIndex::Share FlatIndex::share_of(std::size_t parameter, const Column& column, int shard) const {
  const Entry& entry = parameters[parameter];
  const Span& bucket = buckets[bucket_of(parameter)];
  const Span piece = column.shards > 1 ? piece_of(bucket, shard) : bucket;
  const std::int64_t begin = std::max(entry.offset, piece.begin),
                     end = std::min(entry.offset + entry.shape.count(), piece.end);
  if (begin >= end) return {};
  const std::int64_t shift = column.holding(bucket).begin - piece.begin;
  return {{begin + shift, end + shift}, {begin - entry.offset, end - entry.offset}};
}

void FlatIndex::for_each_array(
    const std::function<void(const std::string&, const Entry&)>& visit) const {
  for (const Column& column : columns) {
    for (const Bucket& bucket : buckets_of(column)) {
      for (const std::size_t number : bucket.parameters)
        visit(column.name + '.' + parameters[number].name, parameters[number]);
    }
  }
}

Tensor FlatIndex::trained(const Tensor& shard) const {
  const std::int64_t end = trained_end / shards;
  return reshape(slice(shard, 0, chunk, end), {(end / chunk) - 1, chunk});
}

Tensor FlatIndex::trained_here_alone(const Tensor& shard) const {
  const Tensor rows = trained(shard);
  return tensor_rank == 0 ? rows
                          : slice(rows, 0, replicated().size() / shards / chunk, rows.size(0));
}

Span FlatIndex::piece_of(Span bucket, int shard) const {
  const std::int64_t piece = bucket.size() / shards;
  return {bucket.begin + (shard * piece), bucket.begin + ((shard + 1) * piece)};
}

std::optional<std::size_t> FlatIndex::find_parameter(std::string_view name) const {
  return number_in(parameter_numbers_, name);
}
std::optional<std::size_t> FlatIndex::find_buffer(std::string_view name) const {
  return number_in(buffer_numbers_, name);
}

}  // namespace troupe::detail
