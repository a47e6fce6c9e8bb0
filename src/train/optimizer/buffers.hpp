// Keeps the replicas' buffers alike, whoever writes them: the model, or the user between steps.
#pragma once

#include "api/internal.hpp"
#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

class ReplicatedBuffers {
 public:
  /// The parts must outlive it.
  explicit ReplicatedBuffers(std::span<const ModelPart> parts);

  bool empty() const { return flats_.empty(); }
  /// Gives what the user has written into the first replica's to the others of this process, and
  /// keeps it whether or not the step counts.
  void adopt_users_writes();
  /// Since the last update.
  bool has_user_written() const { return has_user_written_; }

  /// After the last pass: each gets the mean over the replicas, weighted by the `rows` of each.
  /// Integers that differ make it fail. Unless it is told to do `all`, it leaves out those that
  /// nothing wrote.
  void merge(const std::vector<std::int64_t>& rows, bool all) const;

  /// After a pass, after an update, and after a pass that threw.
  void note_accumulated();
  void note_updated();
  void undo_pass();

 private:
  /// The buffers of one type in one part.
  struct Flat {
    const ModelPart* part;
    /// These go by replica.
    std::vector<ModelState::Buffers> copies{};
    std::vector<WriteCount> writes{};
    /// What the latest `accumulate` has left. Empty after an update.
    Tensors accumulated{};
  };

  static void merge_floats(const Flat& flat, const std::vector<std::int64_t>& rows);
  static void merge_integers(const Flat& flat, const std::vector<std::int64_t>& rows);
  void reset_counts();

  std::vector<Flat> flats_;
  bool has_user_written_ = false;
};

}  // namespace troupe::detail
