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
  /// Among how many replicas the master weights and the rules' state are shared out.
  int shards = 1;
  std::size_t bucket_bytes = std::numeric_limits<std::size_t>::max();
  /// Where a stage is a group: which of its workers this is, and by name, a tensor that is placed
  /// as each split one is.
  std::size_t tensor_rank = 0;
  NamedTensors split_like{};
  /// The shards also share out the compute weights and the gradients.
  bool shards_weights = false;
  /// Set if large products are in 8 bits.
  std::optional<std::int64_t> float8_least_size{};
};

/// The parameters' tensor starts with a header, in which a gradient has the sum of the losses, the
/// number of items, and the metrics. The trained parameters follow in *sections*, each with one
/// rule. Then come the frozen ones, and last those of them that have no master weights. The buffers
/// of each type have a tensor of their own.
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
    /// As it is kept and saved.
    DType type;
    /// From `FlatCuts::split_like`.
    Tensor like{};
    Treatment treatment{};
    std::int64_t offset = 0;
    /// It is sharded, and large enough for products in 8 bits. It then has a bucket to itself.
    bool has_float8_copy = false;
  };

  struct Bucket : Span {
    std::vector<std::size_t> parameters{};
  };

  /// Some adjacent buckets.
  struct Stretch : Span {
    std::size_t first_bucket = 0, end_bucket = 0;
  };
  struct Section : Stretch {
    /// Among the settings' rules. Its state is in the columns from `first_column` on.
    std::size_t rule = 0, first_column = 0;
  };
  /// A flat tensor that lasts from step to step, with a value for each element of some parameters.
  struct Column : Stretch {
    /// Where a shard has its piece of these buckets.
    Span holding(Span buckets) const {
      return {(buckets.begin - begin) / shards, (buckets.end - begin) / shards};
    }

    /// Its arrays in a saved state start with this.
    std::string name{};
    DType type = DType::f32;
    int shards = 1;
  };
  /// The master weights, and the weights that have none. The rules' state follows, and any average.
  static constexpr std::size_t master_column = 0, frozen_column = 1;
  /// What a shard has of a parameter: where in a column, and which of the parameter's elements.
  struct Share {
    Span in_column, in_parameter;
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
  std::span<const Bucket> buckets_of(const Stretch& stretch) const {
    return std::span(buckets).first(stretch.end_bucket).subspan(stretch.first_bucket);
  }
  /// The column that has this bucket's weights.
  std::size_t weights_column(std::size_t bucket) const {
    return bucket < columns[master_column].end_bucket ? master_column : frozen_column;
  }
  /// Shows each parameter in each column that has it, with the name of that array in a saved state.
  void for_each_array(const std::function<void(const std::string&, const Entry&)>& visit) const;
  /// Both spans may be empty.
  Share share_of(std::size_t parameter, const Column& column, int shard) const;

  /// Among `parameters`, or `buffers`. Empty if there is none of that name.
  std::optional<std::size_t> find_parameter(std::string_view name) const;
  std::optional<std::size_t> find_buffer(std::string_view name) const;
  /// Of either kind, which it has.
  const Entry& entry_named(std::string_view name) const {
    const std::optional<std::size_t> parameter = find_parameter(name);
    return parameter ? parameters[*parameter] : buffers[find_buffer(name).value_or(0)];
  }

  Settings settings;
  int shards;
  std::size_t tensor_rank;
  /// Only with several shards.
  bool shards_weights;
  /// As they were listed.
  std::vector<Entry> parameters, buffers;
  std::vector<Bucket> buckets;
  std::vector<Section> sections;
  std::vector<Column> columns;
  std::int64_t trained_end = 0, size = 0;
  std::map<DType, std::int64_t> buffer_sizes;

 private:
  Stretch add_buckets(std::vector<std::size_t> numbers, std::size_t least_bytes);
  void add_trained(std::size_t bucket_bytes);

  std::size_t trained_buckets_ = 0;
  std::int64_t replicated_end_ = 0;
  std::vector<std::size_t> bucket_numbers_;
  using Numbers = std::map<std::string, std::size_t, std::less<>>;
  Numbers parameter_numbers_, buffer_numbers_;
};

}  // namespace troupe::detail
