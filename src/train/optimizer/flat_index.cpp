// Placing the parameters and the buffers, and taking their views.
#include "train/optimizer/flat_index.hpp"

#include <algorithm>
#include <utility>

#include <troupe/ops/views.hpp>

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
  for (const Parameter& each : parameters) {
    parameter_numbers_[each.name] = this->parameters.size();
    this->parameters.emplace_back(entry_for(each, DType::f32, cuts)).treatment =
        this->settings.treatment_of(each.name);
  }
  add_buckets(/*frozen=*/false, cuts.bucket_bytes);
  trained_buckets_ = buckets.size();
  trained_end = size;
  const auto first_split = std::ranges::find_if(this->parameters, [](const Entry& each) {
    return each.is_split() && !each.treatment.frozen;
  });
  replicated_end_ = first_split != this->parameters.end() ? first_split->offset : trained_end;
  add_buckets(/*frozen=*/true, cuts.bucket_bytes);
  for (const Parameter& each : buffers) {
    const DType type = each.initial.dtype();
    buffer_numbers_[each.name] = this->buffers.size();
    place_entry(this->buffers.emplace_back(entry_for(each, type, cuts)), buffer_sizes[type]);
  }
}

// They fill from the last parameter, so the small one is that which a backward pass finishes last.
void FlatIndex::add_buckets(bool frozen, std::size_t least_bytes) {
  std::vector<Bucket> added(frozen ? 0 : 1);
  std::size_t bytes = 0;
  for (std::size_t i = parameters.size(); i-- > 0;) {
    if (parameters[i].treatment.frozen != frozen) continue;
    const auto is_closed = [&](const Bucket& bucket) {
      return !bucket.parameters.empty() &&
             (bytes >= least_bytes ||
              parameters[bucket.parameters[0]].is_split() != parameters[i].is_split());
    };
    if (added.empty() || is_closed(added.back())) {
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
