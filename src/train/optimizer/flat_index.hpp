// Where some of a model's parameters and buffers lie in flat tensors.
#pragma once

#include <limits>

#include "train/optimizer/settings.hpp"

namespace troupe::detail {

/// Elements of a flat tensor.
struct Span {
  std::int64_t size() const { return end - begin; }
  Tensor of(const Tensor& flat) const;
  Tensors of(const Tensors& flats) const;

  std::int64_t begin = 0, end = 0;
};

struct FlatCuts {
  /// Among how many replicas the master weights and the moments are shared out.
  int shards = 1;
  std::size_t bucket_bytes = std::numeric_limits<std::size_t>::max();
  /// Where a stage is a group: which of its workers this is, and by name, a tensor that is placed
  /// as each split one is.
  std::size_t tensor_rank = 0;
  NamedTensors split_like{};
  /// The shards also share out the compute weights and the gradients.
  bool shards_weights = false;
};

/// The parameters' tensor starts with a header, in which a gradient has the sum of the losses and
/// the number of items. The trained parameters follow in their order, and then the frozen ones. The
/// buffers of each type have a tensor of their own.
///
/// Adjacent parameters make up a *bucket*. A *shard* has an equal piece of the header and of each
/// bucket, end to end. So with one shard, that is all of it. No bucket has both split parameters
/// and others, so the others lie alike on all workers of a stage.
struct FlatIndex {
  /// Everything starts on a multiple of this many elements. cuBLASLt's fastest kernels want 256
  /// bytes.
  static constexpr std::int64_t chunk = 128;

  struct Entry {
    /// In a flat tensor, or in a part of one that starts at `first`.
    Tensor view(const Tensor& flat, std::int64_t first = 0) const;

    const Shape& whole_shape() const { return is_split() ? like.shape() : shape; }
    bool is_split() const { return like.defined(); }

    std::string name;
    /// Of what this worker holds.
    Shape shape;
    DType type;
    /// From `FlatCuts::split_like`.
    Tensor like{};
    Treatment treatment{};
    std::int64_t offset = 0;
  };

  struct Bucket : Span {
    std::vector<std::size_t> parameters{};
  };

  FlatIndex(Settings settings, const std::vector<Parameter>& parameters,
            const std::vector<Parameter>& buffers, const FlatCuts& cuts = {});

  /// The trained parameters in a shard, as rows of one chunk each.
  Tensor trained(const Tensor& shard) const;
  /// The same, but for those of which the stage's first worker has a copy.
  Tensor trained_here_alone(const Tensor& shard) const;
  /// The trained parameters before the first that is split.
  Span replicated() const { return {chunk * shards, replicated_end_}; }
  /// Whether the stage's first worker has the same values.
  bool is_copy(const Entry& entry) const { return tensor_rank != 0 && !entry.is_split(); }
  /// Each shard keeps all compute weights, so they are gathered after an update.
  bool gathers_compute() const { return shards > 1 && !shards_weights; }
  /// Among `buckets`.
  std::size_t bucket_of(std::size_t parameter) const { return bucket_numbers_[parameter]; }
  /// Where a shard has its piece of a bucket, and which of the bucket's elements those are.
  Span in_shard(Span bucket) const { return {bucket.begin / shards, bucket.end / shards}; }
  Span piece_of(Span bucket, int shard) const;
  /// Those of the trained parameters come first. There is at least one.
  std::span<const Bucket> trained_buckets() const { return {buckets.data(), trained_buckets_}; }
  std::span<const Bucket> buckets_with(bool frozen) const {
    return frozen ? buckets : trained_buckets();
  }

  /// Among `parameters`, or `buffers`. Empty if there is none of that name.
  std::optional<std::size_t> find_parameter(std::string_view name) const;
  std::optional<std::size_t> find_buffer(std::string_view name) const;

  Settings settings;
  int shards;
  std::size_t tensor_rank;
  /// Only with several shards.
  bool shards_weights;
  /// As they were listed.
  std::vector<Entry> parameters, buffers;
  std::vector<Bucket> buckets;
  std::int64_t trained_end = 0, size = 0;
  std::map<DType, std::int64_t> buffer_sizes;

 private:
  void add_buckets(bool frozen, std::size_t least_bytes);

  std::size_t trained_buckets_ = 0;
  std::int64_t replicated_end_ = 0;
  std::vector<std::size_t> bucket_numbers_;
  using Numbers = std::map<std::string, std::size_t, std::less<>>;
  Numbers parameter_numbers_, buffer_numbers_;
};

}  // namespace troupe::detail
