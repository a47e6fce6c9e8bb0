// What stands behind `DataParallel`.
#pragma once

#include <troupe/data_parallel.hpp>

#include "train/buckets.hpp"
#include "train/skip_warnings.hpp"
#include "train/step_programs.hpp"

namespace troupe::detail {

class Trainer {
 public:
  using Forward = std::function<Losses(const Weights&, const Tensors&)>;
  using Model = std::variant<DataParallel::Model, Forward>;

  Trainer(Group members, const std::vector<Parameter>& parameters, Model model,
          const DataParallelOptions& options);

  /// With no rate, it only accumulates.
  void run(const Batch& batch, std::optional<double> rate);
  /// Gives every copy the persistent tensors of rank 0.
  void broadcast_state() const;
  ClearedError clear_error();
  /// Throws if the model is calling its own trainer.
  void refuse_in_pass() const;

  // For a `Replica`.
  void note_ready(std::size_t member, std::size_t parameter);
  void note_gradient(std::size_t member, std::size_t parameter);
  void set_count(std::size_t member, const Value& items) const;
  void check_parameter(std::size_t parameter) const;

  const Group group;
  const std::shared_ptr<const FlatLayout> layout;
  const std::vector<ModelState> copies;
  SkipWarnings warnings;
  bool has_accumulated = false;

 private:
  /// One copy, while a pass is sent.
  struct Pass {
    Buckets::Progress progress;
    std::vector<bool> asked_for;
    /// The number of buckets that it has finished.
    std::size_t finished = 0;
  };

  void check_batch(const Batch& batch) const;
  void send_step(const Batch& batch, std::optional<double> rate);
  void send_pass(const Batch& batch, bool updates);
  void send_shard(std::size_t member, const Tensors& shard);
  void send_by_hand(std::size_t member, const Tensors& shard);
  void send_traced(std::size_t member, const Tensors& shard);
  void write_loss(std::size_t member, const Tensor& losses) const;
  /// Once, after a step: puts the buckets in the order in which they get ready, alike on all ranks.
  void learn_order();
  /// Says that a copy has written this many buckets, and reduces those that all copies have.
  void finish_buckets(std::size_t member, std::size_t count);
  void reduce_buckets(std::size_t count);
  void broadcast_buffers() const;
  /// Sends the rest of a step's collectives, on gradients that have failed with `cause`.
  void fail_in_other_processes(const std::exception_ptr& cause);

  Model model_;
  bool records_;
  Buckets buckets_;
  /// By bucket: how many gradients are ready when it is. Empty once the order is settled.
  std::vector<std::int64_t> ready_after_;
  StepPrograms programs_;
  /// By copy. Empty until it is needed.
  Tensors accumulated_;

  // While a pass is sent.
  bool in_pass_ = false;
  bool updates_ = false;
  std::vector<Pass> passes_;
  std::size_t reduced_ = 0;
};

}  // namespace troupe::detail
