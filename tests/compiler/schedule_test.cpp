// What the compiler makes of a recording: its nodes, edges and arena.
#include <gmock/gmock.h>

#include "compiler/compile.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;
namespace formula = kernels::formula;

constexpr std::size_t bytes = 1024;

// Storages from 100 on are temporaries.
class Compiling : public testing::Test {
 protected:
  void add(const Op& op, const std::vector<BufferId>& ids, const Shape& shape = {16, 16}) {
    Node& node = recording.nodes.emplace_back(Node{.name = "op", .op = op});
    for (const BufferId id : ids) {
      node.operands.push_back({{{id, bytes},
                                DType::f32,
                                node.operands.empty() ? Access::write : Access::read,
                                Layout::row_major(shape)}});
      if (id < 100) continue;
      recording.made.insert(id);
      recording.temporaries.insert(id);
    }
  }
  template <class F>
  void map(const std::vector<BufferId>& ids) {
    add(op::Map{.formula = kernels::Formulas::id<F>()}, ids);
  }
  void opaque(const std::vector<BufferId>& ids) { add(op::Softmax{}, ids); }
  void product_and_bias() {
    add(op::Matmul{}, {100, 1, 2}, {1, 16, 16});
    map<formula::Add>({101, 100, 3});
    recording.nodes.back().operands[2].layout.strides = {0, 1};
  }

  const Piece& compiled() {
    Recording copy = recording;
    optimise(copy, options);
    schedule = compile(copy, options, true);
    return schedule.pieces.at(0).at(0);
  }

  Recording recording{.workers = 1, .new_id = [id = BufferId{1000}]() mutable { return id++; }};
  // Most of these ops repeat each other.
  CompileOptions options{.skipped = {"simplify"}};
  Schedule schedule;
};

TEST_F(Compiling, EdgesAreTheTrueDependencies) {
  options.skipped.emplace_back("memory");
  opaque({100, 1});
  opaque({101, 100});
  opaque({102, 100});
  opaque({2, 101, 102, 100});
  opaque({3, 1});
  opaque({1, 4});
  const std::vector<NodeOrder>& order = compiled().order;
  EXPECT_THAT(order[1].after, ElementsAre(0));
  EXPECT_THAT(order[2].after, ElementsAre(0));
  EXPECT_THAT(order[3].after, UnorderedElementsAre(1, 2));
  EXPECT_THAT(order[4].after, IsEmpty());
  EXPECT_THAT(order[5].after, UnorderedElementsAre(0, 4));
  EXPECT_NE(order[1].track, order[2].track);
  EXPECT_NE(order[4].track, order[3].track);
}

TEST_F(Compiling, NodesThatShareATrackAreOrdered) {
  for (BufferId id = 2; id < 2 + NodeOrder::max_tracks + 1; ++id) opaque({id, 1});
  const std::vector<NodeOrder>& order = compiled().order;
  EXPECT_EQ(order.back().track, order.front().track);
  EXPECT_THAT(order.back().after, ElementsAre(0));
}

TEST_F(Compiling, BranchesShareMemoryOnlyWhereThePeakNeedsIt) {
  opaque({100, 1});
  for (BufferId id = 101; id < 150; ++id) opaque({id, id - 1});
  opaque({2, 149});
  compiled();
  EXPECT_EQ(schedule.arena_bytes[0], 2 * bytes);
  opaque({200, 1});
  opaque({3, 200});
  compiled();
  EXPECT_EQ(schedule.arena_bytes[0], 2 * bytes);

  // Now another part of the program needs more anyway.
  for (BufferId id = 300; id < 304; ++id) opaque({id, 2});
  opaque({4, 300, 301, 302, 303});
  EXPECT_THAT(compiled().order.at(51).after, ElementsAre(testing::Lt(49)));
  EXPECT_EQ(schedule.arena_bytes[0], 4 * bytes);
}

TEST_F(Compiling, LargeTemporariesOnSideBranchesDoNotPileUp) {
  constexpr std::size_t large = 16 << 20;
  opaque({100, 1});
  for (BufferId id = 101; id < 160; ++id) {
    opaque({id, id - 1});
    opaque({id - 90, id - 1});
  }
  for (Node& node : recording.nodes) {
    for (NodeOperand& slot : node.operands) {
      slot.buffer.bytes = large;
      slot.layout = Layout::row_major({large / sizeof(float)});
    }
  }
  const std::vector<NodeOrder>& order = compiled().order;
  EXPECT_NE(order[1].track, order[2].track);
  EXPECT_LE(schedule.arena_bytes[0], 4 * large);
}

TEST_F(Compiling, AttentionsBackwardPassBorrowsWhatIsDeadByThen) {
  options = {.is_on_gpu = true, .has_cudnn = true, .sm_count = 132};
  constexpr std::size_t scores = std::size_t{2} * 16 * 4096 * 4096 * 2;
  const auto workspace_after = [&](std::size_t logits) {
    recording.nodes.clear();
    opaque({100, 1});
    opaque({2, 100});
    for (Node& node : recording.nodes) {
      for (NodeOperand& slot : node.operands)
        slot.buffer.bytes = slot.buffer.id == 100 ? logits : bytes;
    }
    add(op::AttentionGrad{}, {10, 11, 12, 13, 14, 15, 16, 17, 18}, {2, 4096, 16, 128});
    for (NodeOperand& slot : recording.nodes.back().operands) slot.type = DType::bf16;
    const Node& last = compiled().nodes.back();
    EXPECT_LE(schedule.arena_bytes[0], logits);
    return last.has_workspace ? last.operands.back().layout.count() : 0;
  };
  EXPECT_EQ(workspace_after(bytes), 0);
  EXPECT_GE(workspace_after(2 * scores), scores);
  options.has_hopper_kernels = true;
  EXPECT_EQ(workspace_after(2 * scores), 0);
}

TEST_F(Compiling, AProductItsBiasAndItsActivationAreOneNode) {
  product_and_bias();
  map<formula::Relu>({4, 101});
  const std::vector<Node>& nodes = compiled().nodes;
  ASSERT_EQ(nodes.size(), 1);
  EXPECT_EQ(std::get<op::Matmul>(nodes[0].op).epilogue, op::Epilogue::relu);
  EXPECT_EQ(nodes[0].operands.at(0).buffer.id, 4);
  EXPECT_EQ(nodes[0].operands.at(3).buffer.id, 3);
  EXPECT_EQ(schedule.arena_bytes[0], 0);
}

TEST_F(Compiling, AProductThatIsReadAgainKeepsItsOwnResult) {
  product_and_bias();
  opaque({4, 100, 101});
  EXPECT_EQ(compiled().nodes.size(), 3);
}

TEST_F(Compiling, ARunOfElementwiseOpsIsOneNodeThatStoresOnlyWhatIsNeeded) {
  map<formula::Exp>({100, 1});
  for (BufferId id = 101; id < 140; ++id) map<formula::Add>({id, 2, id - 1});
  map<formula::Mul>({3, 139, 100});
  const std::vector<Node>& nodes = compiled().nodes;
  ASSERT_EQ(nodes.size(), 1);
  EXPECT_EQ(nodes[0].operands.size(), 3);
  EXPECT_EQ(nodes[0].fused->step_count, 41);
  EXPECT_EQ(nodes[0].fused->cell_count, 2);
}

TEST_F(Compiling, RunsThatNeedTooManyPlacesOrCellsAreCut) {
  for (BufferId id = 100; id < 130; ++id) map<formula::Exp>({id, 1});
  for (BufferId id = 100; id < 130; ++id) map<formula::Add>({2, 2, id});
  for (BufferId id = 10; id < 50; ++id) map<formula::Exp>({id, 1});
  int steps = 0;
  for (const Node& node : compiled().nodes) {
    steps += node.fused ? node.fused->step_count : 1;
    EXPECT_LE(node.operands.size(), op::Fused::max_places);
    EXPECT_LE(node.fused ? node.fused->cell_count : 0, op::Fused::max_cells);
  }
  EXPECT_EQ(steps, 100);
  EXPECT_LE(schedule.pieces[0][0].nodes.size(), 10);
}

}  // namespace
}  // namespace troupe::detail
