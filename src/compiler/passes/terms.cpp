// Walks a term and the graph together, from the last node backwards.
#include "compiler/passes/terms.hpp"

#include <cmath>

namespace troupe::detail {
namespace {

/// Each of its functions changes the match only if it returns true.
class Matcher {
 public:
  Matcher(const Graph& graph, bool swaps_last) : graph_(graph), swaps_last_(swaps_last) {}

  bool match_node(const Term& term, NodeRef node, Match& match) const {
    if (term.kind == Term::Kind::either)
      return std::ranges::any_of(term.arguments,
                                 [&](const Term& one) { return match_node(one, node, match); });
    if (!term.accepts(*node) || !is_floating(node->operands[0].type)) return false;
    std::vector<Argument> arguments = arguments_of(node);
    for (const bool swapped : {false, true}) {
      if (swapped && !term.commutes) break;
      if (swapped) std::swap(arguments[0], arguments[1]);
      if (match.members.empty() && swapped != swaps_last_) continue;
      Match attempt = match;
      if (!take_node(term, node, attempt)) return false;
      std::size_t matched = 0;
      while (matched < term.arguments.size() &&
             match_argument(term.arguments[matched], arguments[matched], attempt))
        ++matched;
      if (matched < term.arguments.size()) continue;
      match = std::move(attempt);
      return true;
    }
    return false;
  }

 private:
  struct Number {
    double value, tolerance;
  };
  using Argument = std::variant<Number, OperandRef>;

  static std::vector<Argument> arguments_of(NodeRef node) {
    std::vector<Argument> all;
    const auto* map = node->as<op::Map>();
    unsigned constants = map != nullptr ? map->constant_mask : 0;
    for (std::size_t next = outputs_of(node->op).count;
         next < node->operands.size() || constants != 0; constants >>= 1) {
      if (map != nullptr && (constants & 1) != 0) {
        all.emplace_back(
            Number{map->constants.at(all.size()).real, map->type == DType::f64 ? 1e-15 : 1e-7});
      } else {
        all.emplace_back(OperandRef{node, next++});
      }
    }
    return all;
  }

  static bool agree_on_columns(Index columns, Match& match) {
    if (match.columns == 0) match.columns = columns;
    return match.columns == columns;
  }

  static bool take_node(const Term& term, NodeRef node, Match& match) {
    match.members.push_back(node);
    if (!term.name.empty() && match.ops.emplace(term.name, node).first->second != node)
      return false;
    const auto* reduce = node->as<op::Reduce>();
    if (reduce != nullptr && reduce->positions) match.inner.push_back({node, 1});
    return reduce == nullptr ||
           agree_on_columns(named(*reduce, node->operands).in.layout.shape[1], match);
  }

  static bool match_number(const Term& term, Number number, Match& match) {
    if (term.name.empty())
      return std::abs(number.value - term.value) <= number.tolerance * std::abs(term.value);
    return match.numbers.emplace(term.name, number.value).first->second == number.value;
  }

  bool match_argument(const Term& term, const Argument& argument, Match& match) const {
    if (term.kind == Term::Kind::either)
      return std::ranges::any_of(
          term.arguments, [&](const Term& one) { return match_argument(one, argument, match); });
    if (const auto* number = std::get_if<Number>(&argument))
      return term.kind == Term::Kind::number && match_number(term, *number, match);
    const auto read = std::get<OperandRef>(argument);
    if (term.kind == Term::Kind::number) return false;
    if (term.kind != Term::Kind::tensor) return match_value(term, read, match);
    if (!same_elements(*match.tensors.emplace(term.name, read).first->second, *read)) return false;
    match.inputs.push_back(read);
    return true;
  }

  bool match_value(const Term& term, OperandRef read, Match& match) const {
    const std::optional<OperandRef> value = graph_.producer(read);
    if (!value || value->index != term.output || !(*value)->layout.contiguous()) return false;
    Match attempt = match;
    if (term.kind == Term::Kind::spread) {
      const Layout& rows = (*value)->layout;
      const Layout wanted{{rows.count(), read->layout.count() / rows.count()}, {1, 0}, rows.offset};
      if (!same_elements(*read, {read->buffer, read->type, Access::read, wanted}) ||
          !agree_on_columns(wanted.shape[1], attempt))
        return false;
    } else if (!same_elements(*read, **value)) {
      return false;
    }
    if (!match_node(term.kind == Term::Kind::spread ? term.arguments[0] : term, value->node,
                    attempt))
      return false;
    attempt.followed.push_back(read);
    if (!term.is_shared) attempt.inner.push_back(*value);
    if (term.is_kept) {
      attempt.members = match.members;
      attempt.inner = match.inner;
      attempt.followed = match.followed;
      attempt.inputs.push_back(read);
      attempt.has_kept = true;
    }
    match = std::move(attempt);
    return true;
  }

  const Graph& graph_;
  bool swaps_last_;
};

}  // namespace

std::optional<Match> match_term(const Graph& graph, const Term& term, NodeRef last, bool swapped) {
  Match match;
  if (!Matcher(graph, swapped).match_node(term, last, match)) return std::nullopt;
  const auto is_followed = [&](OperandRef use) {
    return std::ranges::count(match.followed, use) != 0;
  };
  const auto is_private = [&](OperandRef value) {
    const Readers readers = graph.readers(value);
    return !readers.escapes && std::ranges::all_of(readers.all, is_followed) &&
           std::ranges::none_of(match.inputs, [&](OperandRef input) {
             return input.node->order > value.node->order && overlap(*input, *value);
           });
  };
  const auto is_unchanged = [&](OperandRef input) { return graph.is_unchanged(input, last); };
  if (!std::ranges::all_of(match.inner, is_private) ||
      !std::ranges::all_of(match.inputs, is_unchanged))
    return std::nullopt;
  return match;
}

}  // namespace troupe::detail
