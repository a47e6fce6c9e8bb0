// Sums the replicas' gradients, bucket by bucket, while the backward passes go on.
#pragma once

#include "train/layouts/model_grid.hpp"

namespace troupe::detail {

/// The buckets of all parts take *turns*, in one order on every rank. At first that is from the
/// last part's last bucket to the first part's first. A part's first bucket includes its header.
class Reducer {
 public:
  /// The grid must outlive it. With `learns`, see `learn_order`.
  Reducer(const ModelGrid& grid, bool learns);

  /// Starts a pass. One that does not `reduce` only adds the accumulated gradients. Where replicas
  /// span processes, all collectives wait for `reduce_rest`.
  void begin(bool reduces);
  bool is_ready(std::size_t member, std::size_t part, std::size_t parameter) const {
    return progress_[member].ready[part][parameter];
  }
  /// These say what a member has written. The last turn waits for `finish`, since the model may yet
  /// throw, or give its loss.
  void set_ready(std::size_t member, std::size_t part, std::size_t parameter);
  void set_header_ready(std::size_t member, std::size_t part);
  void finish(std::size_t member) { complete(member, order_.size()); }

  /// Sends the collectives that are left, whether or not the gradients are ready.
  void reduce_rest() { reduce(order_.size()); }
  /// After the last turn: what each of the grid's states is to be updated by.
  Tensors take_sums();

  /// Keeps the gradients as the accumulated ones. `reserve` comes first, outside any recording.
  void reserve();
  void keep() const;
  /// Each of the grid's states has one. Empty unless `has_accumulated`.
  Tensors accumulated() const { return has_accumulated ? accumulated_ : Tensors{}; }
  bool has_accumulated = false;

  /// Once, after a step: puts the buckets in the order in which they got ready, alike on all ranks.
  /// True if that changes it.
  bool learn_order();

 private:
  struct Bucket {
    std::size_t part;
    Span span;
    /// Its parameters, and perhaps the header.
    std::size_t awaited;
  };
  struct Progress {
    /// By part and parameter.
    std::vector<std::vector<bool>> ready{};
    /// By bucket.
    std::vector<std::size_t> missing{};
    std::int64_t arrivals = 0;
    std::size_t turns_done = 0;
  };

  void count_down(std::size_t member, std::size_t bucket);
  void complete(std::size_t member, std::size_t turns);
  void reduce(std::size_t turns);

  const ModelGrid& grid_;
  std::vector<Bucket> buckets_;
  /// By turn.
  std::vector<std::size_t> order_;
  /// By part: the bucket of each trained parameter, and that of the header.
  std::vector<std::map<std::size_t, std::size_t>> bucket_of_;
  std::vector<std::size_t> header_buckets_;
  /// By bucket: how much had arrived when it was complete. Empty once the order is settled.
  std::vector<std::int64_t> ready_after_;
  Tensors accumulated_;

  // While a pass is sent.
  bool reduces_ = false;
  std::vector<Progress> progress_;
  std::size_t reduced_ = 0;
  /// With shards, each state's share of the sum.
  Tensors shares_;
};

}  // namespace troupe::detail
