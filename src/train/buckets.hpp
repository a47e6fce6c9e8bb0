// Which parts of the replicas' gradients are complete, and so can be reduced.
#pragma once

#include "train/flat_layout.hpp"

namespace troupe::detail {

/// The buckets go from the last parameter to the first. The last one also holds the header.
class Buckets {
 public:
  Buckets(const FlatLayout& layout, std::size_t least_bytes);

  std::size_t count() const { return buckets_.size(); }
  Tensor view(std::size_t bucket, const Tensor& flat) const;

  /// One replica's pass.
  class Progress {
   public:
    explicit Progress(const Buckets& buckets);

    bool is_ready(std::size_t parameter) const { return ready_[parameter]; }
    void set_ready(std::size_t parameter);
    /// The number of buckets from the first on whose parameters are all ready. The last never
    /// counts, since the loss comes only when the model returns.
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
  /// By parameter. Empty for a frozen one.
  std::vector<std::optional<std::size_t>> bucket_of_;
};

}  // namespace troupe::detail
