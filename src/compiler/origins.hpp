// Which requests of a batch each element of a recording's tensors comes from.
#pragma once

#include <string>

#include "compiler/graph/node.hpp"

namespace troupe::detail {

/// It runs the ops on *tags* in the place of numbers. A tag has a bit for each thing that its
/// element depends on, so every op only joins tags, along the axes that it mixes.
class Origins {
 public:
  using Tag = std::uint8_t;
  static constexpr int most_requests = 3;

  /// The inputs' rows belong to requests of these lengths, and the rest is padding. Sequences have
  /// `starts` and `positions`.
  Origins(std::span<const Operand> inputs, const std::optional<Operand>& starts,
          const std::optional<Operand>& positions, const std::vector<Index>& lengths);

  /// Afterwards it knows the tags of `kept`.
  void follow(std::span<const Node> nodes, std::span<const Operand> kept);
  /// `output` has a row for each of the inputs' rows, or if it is pooled, for each sequence.
  bool has_others_values(const Operand& output, bool is_pooled);
  /// The first op that gave an element the values of two requests, or nothing.
  const std::string& first_mixing_op() const { return first_mixing_op_; }
  /// False once it has had to guess that an op keeps the requests apart.
  bool is_certain() const { return is_certain_; }

 private:
  /// A small row-major array. Its axes of size 1 broadcast.
  struct Tags {
    Shape shape{};
    std::vector<Tag> at{0};
  };

  /// The tags of an operand, joined along these axes. -1 stands for none.
  Tags read(const Operand& operand, std::initializer_list<int> joined = {}) const;
  void write(const Operand& operand, const Tags& tags);
  static Tags join(const Tags& a, const Tags& b);
  static Tag all_of(const Tags& tags);
  /// The first row of each sequence, and the last one's end. Empty unless these are the batch's own
  /// starts, for its own number of tokens.
  std::vector<Index> segments(const Operand& starts, Index tokens) const;

  void follow(const Node& node);
  void follow_map(const Node& node);
  void follow_rows(const Node& node);
  void follow_attention(const Node& node, const op::AttentionMask& mask);
  void follow_planes(const Node& node);
  void follow_collective(const Node& node);
  void follow_gather(const Node& node);
  void follow_pool(const Node& node);
  void follow_window(const Node& node, const Tags& tags, Index before, Index after);
  void give_up_on(const Node& node);

  Index rows_, starts_count_ = 0;
  /// Each request's first row, and the last one's end.
  std::vector<Index> starts_{0};
  /// Of each storage that has any, by element.
  std::unordered_map<BufferId, std::vector<Tag>> tags_;
  const char* op_ = nullptr;
  std::string first_mixing_op_;
  bool is_certain_ = true;
};

}  // namespace troupe::detail
