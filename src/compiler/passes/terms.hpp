// The language in which patterns are written, and matching it against the graph.
#pragma once

#include <map>
#include <string_view>

#include "compiler/graph/options.hpp"
#include "compiler/passes/rotary.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {

/// Describes a value by how it was made.
struct Term {
  enum class Kind : std::uint8_t { tensor, number, op, either, spread };

  Kind kind = Kind::tensor;
  /// If it has one, the match remembers what it stands for. That is the same wherever the name
  /// comes.
  std::string_view name{};
  std::vector<Term> arguments{};
  /// For a number that has no name.
  double value = 0;

  // For an op.
  bool (*accepts)(const Node&) = nullptr;
  bool commutes = false;
  /// Which of its outputs the value is.
  std::size_t output = 0;
  /// Others may read the value too, so the rewritten node has to write it.
  bool is_shared = false;
  /// It only says where the value comes from. Its nodes stay, as a forward pass's do.
  bool is_kept = false;
};

namespace terms {

inline Term tensor(std::string_view name) { return {.name = name}; }
inline Term number(std::string_view name) { return {.kind = Term::Kind::number, .name = name}; }
inline Term number(double value) { return {.kind = Term::Kind::number, .value = value}; }
inline Term either(Term a, Term b) {
  return {.kind = Term::Kind::either, .arguments = {std::move(a), std::move(b)}};
}
/// One value for each row, stretched along it.
inline Term spread(Term of_rows) {
  return {.kind = Term::Kind::spread, .arguments = {std::move(of_rows)}};
}

/// `arguments` describe its first inputs.
template <class Kind>
Term any(std::string_view name, const std::vector<Term>& arguments = {}) {
  return {.kind = Term::Kind::op,
          .name = name,
          .arguments = arguments,
          .accepts = [](const Node& node) { return node.as<Kind>() != nullptr; }};
}

template <class Formula, class... Arguments>
Term map(Arguments... arguments) {
  return {.kind = Term::Kind::op,
          .arguments = {std::move(arguments)...},
          .accepts =
              [](const Node& node) {
                const auto* own = node.as<op::Map>();
                return own != nullptr && own->formula == kernels::Formulas::id<Formula>();
              },
          .commutes = std::is_same_v<Formula, kernels::formula::Add> ||
                      std::is_same_v<Formula, kernels::formula::Mul>};
}

template <op::Reduction How>
Term of_each_row(Term rows) {
  return {.kind = Term::Kind::op, .arguments = {std::move(rows)}, .accepts = [](const Node& node) {
            const auto* own = node.as<op::Reduce>();
            return own != nullptr && own->kind == How &&
                   named(*own, node.operands).in.layout.shape[2] == 1;
          }};
}

inline Term shared(Term op) {
  op.is_shared = true;
  return op;
}
inline Term kept(Term op) {
  op.is_kept = true;
  if (op.kind == Term::Kind::either) {
    for (Term& each : op.arguments) each = kept(std::move(each));
  }
  return op;
}
inline Term output(std::size_t number, Term op) {
  op.output = number;
  return op;
}

}  // namespace terms

/// The nodes that a term describes. Nothing else reads the values between them, but for shared
/// ones.
struct Match {
  const NodeOperand& result() const { return members.front()->operands[0]; }
  const NodeOperand& tensor(std::string_view name) const { return *tensors.at(name); }

  /// The last one comes first.
  std::vector<NodeRef> members{};
  std::map<std::string_view, OperandRef> tensors{};
  std::map<std::string_view, double> numbers{};
  std::map<std::string_view, NodeRef> ops{};
  /// The length of the rows that it reduces and spreads values along, or 0.
  Index columns = 0;
  bool has_kept = false;
  /// For a rewrite to use.
  RotaryTables* rotary_tables = nullptr;
  const CompileOptions* options = nullptr;
  /// The values that go with the rewrite, and the reads that do not.
  std::vector<OperandRef> inner{}, inputs{};
  /// The reads that the term describes as ops' results. A member's other reads stay as they are.
  std::vector<OperandRef> followed{};
};

/// `term` is an op, or a choice of them. All its values are floating. With `swapped`, it takes the
/// arguments of the last node the other way round, if they commute.
std::optional<Match> match_term(const Graph& graph, const Term& term, NodeRef last, bool swapped);

}  // namespace troupe::detail
