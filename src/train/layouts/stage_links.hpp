// Moving one replica's tensors from stage to stage, within a process or between two.
#pragma once

#include "train/layouts/model_grid.hpp"

namespace troupe::detail {

/// A stream for each direction, since a copy that waits holds up those behind it.
enum class Direction : std::uint8_t { onward, back };

/// Within a process, on the receivers' side streams. Each part goes to the worker of its own rank,
/// and a plain tensor to the first.
Tensor carry(const Tensor& tensor, const Group& to, Direction direction);

/// All that a process needs to know to receive a tensor.
struct TensorForm {
  /// Of a tensor that a layer hands on. It throws for one that is split.
  static TensorForm of(const Tensor& tensor);
  /// As numbers that are not negative. `decode` drops those that it has read.
  void encode(std::vector<std::int64_t>& numbers) const;
  static TensorForm decode(std::span<const std::int64_t>& numbers);

  DType type = DType::f32;
  /// None for an undefined tensor, one for a plain one, or one for each of a stage's workers.
  std::vector<Shape> parts{};
  /// As for `join_parts`.
  Tensor like{};
};

class StageLinks {
 public:
  StageLinks(const ModelGrid& grid, std::size_t member) : grid_(grid), member_(member) {}

  bool is_here(std::size_t stage) const {
    return grid_.find(member_, first_part(stage)) != nullptr;
  }
  const Group& group_of(std::size_t stage) const {
    return grid_.stage_group(member_, first_part(stage));
  }
  /// Of a parameter or a buffer as the model sees it, or of a parameter's gradient.
  TensorForm form_of(const StagePlan::Use& use, bool of_gradient) const;

  /// The processes of both stages call it, at the same point among their collectives. Only the
  /// first needs `tensor`, only the second gets a result, and `form` matters only between two.
  Tensor move(const Tensor& tensor, std::size_t from, std::size_t to, const TensorForm& form) const;

 private:
  std::size_t first_part(std::size_t stage) const { return grid_.plan.stages[stage].first_part; }

  const ModelGrid& grid_;
  std::size_t member_;
};

}  // namespace troupe::detail
