// Which parts of the replicas' gradients are complete, and so can be reduced.
#pragma once

#include <span>

#include "train/flat_layout.hpp"

namespace troupe::detail {

/// The buckets are numbered from the last parameter to the first, and the last one also holds the
/// header. They take their *turns* in that order, until they are sorted.
class Buckets {
 public:
  Buckets(const FlatLayout& layout, std::size_t least_bytes);

  std::size_t count() const { return buckets_.size(); }
  Tensor view(std::size_t turn, const Tensor& flat) const;
  /// For a parameter that is not frozen.
  std::size_t bucket_of(std::size_t parameter) const { return bucket_of_[parameter].value_or(0); }
  /// By a key for each bucket. False if that changes nothing.
  bool sort_by(std::span<const std::int64_t> keys);

  /// One replica's pass.
  class Progress {
   public:
    explicit Progress(const Buckets& buckets);

    bool is_ready(std::size_t parameter) const { return ready_[parameter]; }
    void set_ready(std::size_t parameter);
    /// The number of turns from the first on whose parameters are all ready. The last never
    /// counts, since the model may yet throw, or give its loss.
    std::size_t complete() const { return complete_; }

   private:
    const Buckets* buckets_;
    std::vector<bool> ready_;
    /// By bucket.
    std::vector<std::size_t> missing_;
    std::size_t complete_ = 0;
  };

 private:
  struct Bucket {
    std::int64_t begin, end;
    std::size_t parameters;
  };

  std::vector<Bucket> buckets_;
  /// By turn.
  std::vector<std::size_t> order_;
  /// By parameter. Empty for a frozen one.
  std::vector<std::optional<std::size_t>> bucket_of_;
};

}  // namespace troupe::detail
