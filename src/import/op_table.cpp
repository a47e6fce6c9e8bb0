// Finding an op, and the arguments that its entry would have to ignore.
#include "import/op_table.hpp"

#include <algorithm>
#include <map>

namespace troupe::detail {

std::vector<std::string> split_text(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text)
    letter == separator ? void(parts.emplace_back()) : parts.back().push_back(letter);
  return parts;
}

const AtenOp* find_op(const std::string& name) {
  static const std::map<std::string, AtenOp> table = [] {
    std::map<std::string, AtenOp> all;
    for (const auto part : {size_ops, elementwise_ops, making_ops, view_ops, indexing_ops,
                            reducing_ops, loss_ops, layer_ops, image_ops, recurrent_ops}) {
      for (const AtenOp& op : part()) {
        for (const std::string& own : split_text(op.names, ' ')) all.emplace(own, op);
      }
    }
    return all;
  }();
  const auto found = table.find(name);
  return found != table.end() ? &found->second : nullptr;
}

std::optional<std::string> what_is_lacking(const ExportedStep& step,
                                           const std::vector<ExportedValue>& values) {
  if (step.kind == nullptr ||
      (step.is_in_place && (step.kind->views == AtenOp::Views::always || !step.subject())))
    return "";
  // These say only where and how PyTorch keeps a tensor.
  const std::vector<std::string> known = split_text(
      std::string(step.kind->arguments) +
          " device layout pin_memory memory_format non_blocking cudnn_enable cudnn_enabled",
      ' ');
  for (const auto& [name, argument] : step.arguments) {
    if (step.find(name) != nullptr && std::ranges::count(known, name) == 0) return " with " + name;
  }
  const char* lack = step.kind->lacks != nullptr ? step.kind->lacks(step, values) : nullptr;
  return lack != nullptr ? std::optional(" with " + std::string(lack)) : std::nullopt;
}

}  // namespace troupe::detail
