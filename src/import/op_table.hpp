// The ATen ops that troupe can run, each as a few of its own.
#pragma once

#include "import/op_call.hpp"

namespace troupe::detail {

struct OpResults : std::vector<Computed> {
  OpResults() = default;
  OpResults(Tensor one) : vector{std::move(one)} {}
  OpResults(Scalar one) : vector{one} {}
  OpResults(const Tensors& several) : vector(several.begin(), several.end()) {}
  OpResults(const Ranked& both) : vector{both.values, both.positions} {}
};

struct AtenOp {
  /// Whether its results share the memory of its first argument, in PyTorch. With `if_it_can`, the
  /// strides decide.
  enum class Views : std::uint8_t { never, always, if_it_can, if_unchanged };

  /// These two are lists with spaces. An entry serves all overloads whose arguments it has, and
  /// also the op in place.
  std::string_view names, arguments;
  /// It need not give a result its type, nor memory of its own.
  OpResults (*run)(const OpCall& call);
  Views views = Views::never;
  /// Says what is lacking, for a form of the op that it cannot run. Otherwise it gives null.
  const char* (*lacks)(const ExportedStep& step,
                       const std::vector<ExportedValue>& values) = nullptr;
};

/// Null if there is none.
const AtenOp* find_op(const std::string& name);
/// Empty if the step can run. Otherwise, text to put after its name.
std::optional<std::string> what_is_lacking(const ExportedStep& step,
                                           const std::vector<ExportedValue>& values);

std::vector<std::string> split_text(std::string_view text, char separator);

// The table's parts.
std::vector<AtenOp> size_ops();
std::vector<AtenOp> elementwise_ops();
std::vector<AtenOp> making_ops();
std::vector<AtenOp> view_ops();
std::vector<AtenOp> indexing_ops();
std::vector<AtenOp> reducing_ops();
std::vector<AtenOp> loss_ops();
std::vector<AtenOp> layer_ops();
std::vector<AtenOp> image_ops();
std::vector<AtenOp> recurrent_ops();

/// An entry's function, where `c` is the call.
#define TROUPE_GIVES(...) [](const OpCall& c) -> OpResults { return {__VA_ARGS__}; }

}  // namespace troupe::detail
