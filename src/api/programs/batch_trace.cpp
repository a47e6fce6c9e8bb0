// Questions about a served model's ops. Origins does the following of elements.
#include "api/programs/batch_trace.hpp"

#include <algorithm>
#include <map>

#include "api/send/recorder.hpp"
#include "compiler/graph/op_words.hpp"
#include "compiler/origins.hpp"

namespace troupe::detail {

struct BatchTrace::Ops {
  template <class Test>
  const char* first_with(const Test& test) const {
    for (const Node& node : nodes) {
      if (std::ranges::any_of(node.operands, [&](const Operand& each) { return test(node, each); }))
        return node.name;
    }
    return nullptr;
  }

  std::vector<Node> nodes;
  std::unordered_set<BufferId> made;
  std::vector<Operand> inputs{}, outputs{};
  std::optional<Operand> starts{}, positions{};
  bool draws = false;
};

namespace {
const Recorder& batch_recorder() {
  const Recorder* recorder = thread_choices().recorder;
  if (recorder == nullptr)
    throw Error(ErrorCode::invalid_argument, "a batch is traced only while it is recorded");
  return *recorder;
}
}  // namespace

std::size_t BatchTrace::count_so_far() { return batch_recorder().recording.nodes.size(); }

std::vector<std::vector<std::size_t>> BatchTrace::siblings_among(const Tensors& weights) {
  std::multimap<BufferId, std::size_t> unused;
  for (const Tensor& weight : weights)
    unused.emplace(Handles::of(weight).storage->spec.id, unused.size());
  std::map<std::pair<BufferId, std::size_t>, std::vector<std::size_t>> by_input;
  for (const Node& node : batch_recorder().recording.nodes) {
    for (std::size_t i = 2; node.as<op::Matmul>() != nullptr && i < node.operands.size(); ++i) {
      const BufferId id = node.operands[i].buffer.id;
      if (unused.count(id) == 1)
        by_input[{node.operands[1].buffer.id, i}].push_back(unused.extract(id).mapped());
    }
  }
  std::vector<std::vector<std::size_t>> lots;
  for (auto& [input, lot] : by_input) {
    if (lot.size() > 1) lots.push_back(std::move(lot));
  }
  return lots;
}

std::vector<std::vector<std::size_t>> BatchTrace::only_multiplied_among(const Tensors& weights) {
  std::map<BufferId, bool> is_only_multiplied;
  for (const Node& node : batch_recorder().recording.nodes) {
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const bool is_right_side = node.as<op::Matmul>() != nullptr && i == 2;
      is_only_multiplied.try_emplace(node.operands[i].buffer.id, true).first->second &=
          is_right_side;
    }
  }
  std::map<BufferId, std::vector<std::size_t>> by_storage;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const BufferId id = Handles::of(weights[i]).storage->spec.id;
    if (is_only_multiplied[id]) by_storage[id].push_back(i);
  }
  std::vector<std::vector<std::size_t>> lots;
  lots.reserve(by_storage.size());
  for (auto& [id, lot] : by_storage) lots.push_back(std::move(lot));
  return lots;
}

BatchTrace::BatchTrace(std::size_t first, const Tensors& inputs, const Tensor& starts,
                       const Tensor& positions, const Tensors& outputs) {
  const Recording& recording = batch_recorder().recording;
  Ops ops{recording.nodes, recording.made};
  for (const Tensor& each : inputs) ops.inputs.push_back(operand_of(reading(each)));
  for (const Tensor& each : outputs) ops.outputs.push_back(operand_of(reading(each)));
  if (starts.defined()) {
    ops.starts = operand_of(reading(starts));
    ops.positions = operand_of(reading(positions));
  }
  ops.draws = std::ranges::any_of(batch_recorder().draws,
                                  [](const DrawSource& each) { return each.end != each.first; });
  ops.nodes.erase(ops.nodes.begin(), ops.nodes.begin() + static_cast<Index>(first));
  ops_ = std::make_shared<const Ops>(std::move(ops));
}

const char* BatchTrace::outside_writer() const {
  return ops_->first_with([&](const Node& /*node*/, const Operand& operand) {
    return operand.access != Access::read && !ops_->made.contains(operand.buffer.id);
  });
}

const char* BatchTrace::dropout() const {
  return ops_->first_with([](const Node& node, const Operand& /*operand*/) {
    const auto* random = std::get_if<op::Random>(&node.op);
    if (const auto* attention = std::get_if<op::Attention>(&node.op))
      return attention->mask.changes.dropout != 0;
    return random != nullptr && random->distribution == op::Distribution::bernoulli &&
           random->a > 0 && random->a < 1;
  });
}

bool BatchTrace::draws() const { return ops_->draws; }

bool BatchTrace::rounds_coarsely() const {
  return ops_->first_with([](const Node& node, const Operand& operand) {
    const auto* product = std::get_if<op::Matmul>(&node.op);
    const auto* convolve = std::get_if<op::Convolve>(&node.op);
    return (convolve != nullptr && convolve->tf32) || operand.type == DType::f16 ||
           operand.type == DType::bf16 || (product != nullptr && product->tf32);
  }) != nullptr;
}

bool BatchTrace::reads(const Tensor& tensor) const {
  if (is_on_group(tensor))
    return std::ranges::any_of(parts_of(tensor), [&](const Tensor& part) { return reads(part); });
  const Operand whole = operand_of(reading(tensor));
  return ops_->first_with([&](const Node& /*node*/, const Operand& operand) {
    return operand.buffer.id == whole.buffer.id && operand.range().overlaps(whole.range()) &&
           !operand.layout.interleaves(whole.layout);
  }) != nullptr ||
         std::ranges::any_of(ops_->outputs, [&](const Operand& output) {
           return output.buffer.id == whole.buffer.id;
         });
}

bool BatchTrace::reads_another_of(std::int64_t count, const Tensors& known) const {
  std::unordered_set<BufferId> ids = ops_->made;
  for (const Tensor& each : parts_of(known)) ids.insert(Handles::of(each).storage->spec.id);
  return ops_->first_with([&](const Node& /*node*/, const Operand& operand) {
    return !ids.contains(operand.buffer.id) &&
           operand.buffer.bytes == count * size_of(operand.type);
  }) != nullptr;
}

std::size_t BatchTrace::outline() const {
  std::string kinds;
  for (const Node& node : ops_->nodes) kinds += node.name;
  return std::hash<std::string>()(kinds);
}

Digest BatchTrace::constants() const {
  Words words;
  for (const Node& node : ops_->nodes) {
    words.add_work_of(node);
    for (const Operand& operand : node.operands) {
      if (!ops_->made.contains(operand.buffer.id) || std::holds_alternative<op::Arange>(node.op))
        words.add_all(operand.range().begin, operand.range().end);
    }
  }
  return words.digest();
}

BatchTrace::Mixing BatchTrace::find_mixing(const std::vector<std::int64_t>& lengths,
                                           const std::vector<bool>& pooled) const {
  Origins origins(ops_->inputs, ops_->starts, ops_->positions, lengths);
  origins.follow(ops_->nodes, ops_->outputs);
  Mixing mixing;
  for (std::size_t i = 0; i < pooled.size(); ++i) {
    if (origins.has_others_values(ops_->outputs[i], pooled[i]))
      mixing.op = origins.first_mixing_op();
  }
  mixing.is_certain = origins.is_certain();
  return mixing;
}

}  // namespace troupe::detail
