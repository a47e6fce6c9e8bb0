// The table of patterns. Each entry describes some nodes, and makes one node that does their work.
// To add a pattern, add an entry here and a case to tests/compiler/patterns_test.cpp.
#include <cmath>
#include <numbers>
#include <utility>

#include "compiler/passes/passes.hpp"
#include "compiler/passes/terms.hpp"
#include "compiler/passes/thin_products.hpp"

namespace troupe::detail {
namespace {

using MergedKind = op::MergedMatmul::Kind;
using Rewrite = std::optional<Node>;

// A contiguous slot's elements, in the shape and the role of `model`.
NodeOperand in_place_of(const NodeOperand& model, NodeOperand slot) {
  slot.access = model.access;
  slot.layout = Layout::row_major(model.layout.shape, slot.layout.offset);
  return slot;
}

// The op named "op", with the match's result as this output.
Rewrite op_with_result(const Match& match, std::size_t output = 0) {
  Node node = *match.ops.at("op");
  NodeOperand& out = node.operands[output];
  if (!match.result().layout.contiguous() || (reads(out) && !same_elements(out, match.result())))
    return std::nullopt;
  out = in_place_of(out, match.result());
  return node;
}

// If the slot is one vector, repeated for each row of this length.
std::optional<NodeOperand> as_vector(NodeOperand slot, Index columns) {
  const std::optional<Layout> rows = slot.layout.reshaped({slot.layout.count() / columns, columns});
  if (!rows || (rows->shape[0] > 1 && rows->strides[0] != 0) ||
      (columns > 1 && rows->strides[1] != 1))
    return std::nullopt;
  slot.layout = Layout::row_major({columns}, slot.layout.offset);
  return slot;
}

// Products

bool has_epilogue(const Node& product) {
  return std::get<op::Matmul>(product.op).epilogue != op::Epilogue::none;
}
bool has_bias(const Node& product) { return named(op::Matmul{}, product.operands).bias != nullptr; }

Rewrite add_bias(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node || has_epilogue(*node) || has_bias(*node)) return std::nullopt;
  const std::optional<NodeOperand> bias =
      as_vector(match.tensor("other"), node->operands[0].layout.shape[2]);
  if (!bias) return std::nullopt;
  node->operands.push_back(*bias);
  return node;
}

template <op::Epilogue Activation>
Rewrite activate(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node || has_epilogue(*node)) return std::nullopt;
  std::get<op::Matmul>(node->op).epilogue = Activation;
  return node;
}

Rewrite accumulate(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node || has_epilogue(*node) || has_bias(*node) ||
      !same_elements(match.tensor("other"), match.result()))
    return std::nullopt;
  const auto scale = [&](const char* name) {
    return match.numbers.empty() ? 1 : match.numbers.at(name);
  };
  auto& product = std::get<op::Matmul>(node->op);
  product.alpha *= scale("alpha");
  product.beta = scale("beta");
  node->operands[0].access = Access::update;
  // BLAS does not read what it scales by 0, so a NaN there would be lost.
  const bool is_exact = std::isnormal(static_cast<float>(product.alpha)) &&
                        std::isnormal(static_cast<float>(product.beta));
  return is_exact ? node : std::nullopt;
}

template <MergedKind How>
Rewrite merge_with_product(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node || has_epilogue(*node)) return std::nullopt;
  op::MergedMatmul merged{std::get<op::Matmul>(node->op), How};
  const auto own = named(merged.product, match.ops.at("op")->operands);
  if (merged.product.beta != 0 || own.out.layout.shape[0] != 1 ||
      ThinNode::of(*match.ops.at("op"), *match.options) || !is_half_type(own.out.type) ||
      (How == MergedKind::gelu_grad && own.bias != nullptr))
    return std::nullopt;
  if (merged.writes_another()) {
    merged.product.epilogue = op::Epilogue::gelu;
    node->operands.insert(node->operands.begin(), own.out);
  } else if (match.tensor("other").layout.contiguous()) {
    node->operands.push_back(to_read(in_place_of(own.out, match.tensor("other"))));
  } else {
    return std::nullopt;
  }
  node->op = merged;
  return node;
}

Rewrite rectify_sum(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node) return std::nullopt;
  auto& merged = std::get<op::MergedMatmul>(node->op);
  const op::Epilogue before = std::exchange(merged.product.epilogue, op::Epilogue::relu);
  return merged.kind == MergedKind::adds && before == op::Epilogue::none ? node : std::nullopt;
}

// The product with this name, if it is thin, and the match's result can take the place of its own.
std::optional<ThinNode> thin_with_result(const Match& match, const char* name) {
  std::optional<ThinNode> thin = ThinNode::of(*match.ops.at(name), *match.options);
  if (!thin || !match.result().layout.contiguous() || match.result().type != thin->a.type)
    return std::nullopt;
  thin->outs[0] = in_place_of(thin->outs[0], match.result());
  return thin;
}

Rewrite add_to_thin_product(const Match& match) {
  std::optional<ThinNode> thin = thin_with_result(match, "op");
  const NodeOperand& other = match.tensor("other");
  if (!thin || !other.layout.contiguous() || other.type != thin->a.type) return std::nullopt;
  thin->op.ending = ThinNode::Ending::adds;
  thin->last.push_back(to_read(in_place_of(thin->outs[0], other)));
  return thin->node();
}

Rewrite gate_thin_product(const Match& match) {
  std::optional<ThinNode> gate = thin_with_result(match, "gate");
  const std::optional<ThinNode> gated = ThinNode::of(*match.ops.at("op"), *match.options);
  if (!gate || !gated || gate->op.epilogue != op::Epilogue::none || !gate->try_join(*gated))
    return std::nullopt;
  gate->op.ending = ThinNode::Ending::gates;
  gate->outs.pop_back();
  return gate->node();
}

// What comes before attention to a cache

// It takes the inputs of the ops named "q" and "k" in the place of their results.
Rewrite attend_to_inputs(const Match& match) {
  Node node = *match.ops.at("op");
  const auto own = named(std::get<op::PagedAttention>(node.op), node.operands);
  for (const auto& [name, heads] : {std::pair("q", &own.q), std::pair("k", &own.k)}) {
    const NodeOperand& in = match.ops.at(name)->operands[1];
    const std::optional<Layout> layout = in.layout.reshaped(heads->layout.shape);
    if (!layout || in.type != heads->type ||
        in.layout.shape[in.layout.rank() - 1] != layout->shape[3])
      return std::nullopt;
    *heads = in;
    heads->layout = *layout;
  }
  return node;
}

Rewrite attend_with_rotary(const Match& match) {
  Rewrite node = attend_to_inputs(match);
  if (!node || match.result().type == DType::f64) return std::nullopt;
  const auto of_q = std::get<op::Rotary>(match.ops.at("q")->op),
             of_k = std::get<op::Rotary>(match.ops.at("k")->op);
  auto& preparation = std::get<op::PagedAttention>(node->op).preparation;
  if (preparation.turns || preparation.normalises || of_q.backwards || of_k.backwards ||
      of_q.interleaved != of_k.interleaved)
    return std::nullopt;
  const auto [first, second] =
      std::minmax(match.ops.at("q"), match.ops.at("k"),
                  [](NodeRef a, NodeRef b) { return a->order < b->order; });
  const NodeOperand table = match.rotary_tables->table_for(first);
  const Shape& heads = match.result().layout.shape;
  if (table.layout.shape != Shape{1, heads[1], 1, heads[3]} ||
      table.buffer.id != match.rotary_tables->table_for(second).buffer.id)
    return std::nullopt;
  preparation = {.turns = true, .interleaved = of_q.interleaved};
  node->operands.push_back(to_read(table));
  return node;
}

Rewrite attend_with_norms(const Match& match) {
  Rewrite node = attend_to_inputs(match);
  if (!node) return std::nullopt;
  auto& preparation = std::get<op::PagedAttention>(node->op).preparation;
  if (std::exchange(preparation.normalises, true)) return std::nullopt;
  preparation.epsilon = std::get<op::Norm>(match.ops.at("q")->op).epsilon;
  for (const char* name : {"q", "k"}) {
    const auto norm = std::get<op::Norm>(match.ops.at(name)->op);
    const NodeOperand& gain = match.ops.at(name)->operands.back();
    if (norm.centres || !norm.has_gain || norm.has_bias || norm.epsilon != preparation.epsilon ||
        gain.type != match.result().type)
      return std::nullopt;
    node->operands.push_back(gain);
  }
  return node;
}

// Norms, softmax and the loss

Rewrite add_to_norm_grad(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node || !match.tensor("other").layout.contiguous() ||
      std::exchange(std::get<op::NormGrad>(node->op).adds, true))
    return std::nullopt;
  node->operands.push_back(to_read(in_place_of(node->operands[0], match.tensor("other"))));
  return node;
}

Rewrite scale_loss_gradient(const Match& match) {
  Rewrite node = op_with_result(match, 1);
  if (!node) return std::nullopt;
  const double scale = std::get<op::CrossEntropy>(node->op).scale *= match.numbers.at("scale");
  return std::isnormal(static_cast<float>(scale)) ? node : std::nullopt;
}

template <bool op::Norm::* Has>
Rewrite give_norm_vector(const Match& match) {
  Rewrite node = op_with_result(match);
  if (!node) return std::nullopt;
  auto& norm = std::get<op::Norm>(node->op);
  const std::optional<NodeOperand> vector =
      as_vector(match.tensor("other"), node->operands[0].layout.shape[1]);
  if (!vector || norm.has_bias || std::exchange(norm.*Has, true)) return std::nullopt;
  node->operands.push_back(*vector);
  return node;
}

// The op on the rows of "x", and of any further input, which gives the match's result.
Rewrite on_rows(const Match& match, const Op& op, const NodeOperand* further = nullptr) {
  Node node = *match.members.front();
  node.op = op;
  node.operands = {match.result(), match.tensor("x")};
  if (further != nullptr) node.operands.push_back(to_read(*further));
  for (NodeOperand& slot : node.operands) {
    const std::optional<Layout> rows =
        slot.layout.reshaped({slot.layout.count() / match.columns, match.columns});
    if (!rows || rows->strides[1] != 1 || slot.type != match.result().type) return std::nullopt;
    slot.layout = *rows;
  }
  return node;
}

Rewrite make_rms_norm(const Match& match) {
  const double epsilon = match.numbers.at("epsilon");
  return epsilon >= 0 ? on_rows(match, op::Norm{.epsilon = epsilon, .centres = false})
                      : std::nullopt;
}

Rewrite centre_norm(const Match& match) {
  const Node& old = *match.ops.at("op");
  op::Norm norm = std::get<op::Norm>(old.op);
  if (std::exchange(norm.centres, true) || norm.has_gain || norm.has_bias ||
      old.operands[0].layout.shape[1] != match.columns)
    return std::nullopt;
  return on_rows(match, norm);
}

Rewrite make_softmax(const Match& match) { return on_rows(match, op::Softmax{}); }

Rewrite make_softmax_grad(const Match& match) {
  return on_rows(match, op::SoftmaxGrad{}, match.ops.at("y")->operands.data());
}

// Of "x", with "other" before it if the formula takes two.
template <class Formula>
Rewrite make_map(const Match& match) {
  Node node = *match.members.front();
  node.op = op::Map{.formula = kernels::Formulas::id<Formula>(), .type = match.tensor("x").type};
  node.operands = {match.result(), match.tensor("x")};
  if (Formula::arity == 2) node.operands.insert(node.operands.begin() + 1, match.tensor("other"));
  for (NodeOperand& slot : std::span(node.operands).subspan(1)) {
    const std::optional<Layout> layout = slot.layout.reshaped(match.result().layout.shape);
    if (!layout) return std::nullopt;
    slot.layout = *layout;
  }
  return node;
}

// The gradient of the weights' share of their row's sum, where "x" is the output gradient. The
// last term, for the maximum that was taken out, adds up to 0.
Term spelled_softmax_grad() {
  using namespace kernels::formula;
  using namespace terms;
  using terms::map;
  const auto spread_sum = [](const Term& rows) {
    return spread(of_each_row<op::Reduction::sum>(rows));
  };
  const Term dy = tensor("x"), weights = tensor("weights"), total = kept(spread_sum(weights));
  Term y = kept(map<Div>(weights, total));
  y.name = "y";
  const Term of_total = spread_sum(map<Neg>(map<Div>(map<Mul>(dy, y), total)));
  const Term direct = map<Mul>(map<Add>(map<Div>(dy, total), of_total), weights);
  return map<Add>(direct,
                  map<Where>(tensor("is greatest"), spread_sum(map<Neg>(direct)), number(0)));
}

struct Pattern {
  Term term;
  /// Empty if it does not apply after all.
  Rewrite (*rewrite)(const Match&);
};

std::vector<Pattern> make_patterns() {
  using namespace kernels::formula;
  using namespace terms;
  using terms::map;
  using enum op::Reduction;
  const Term x = tensor("x"), other = tensor("other");
  const Term product = any<op::Matmul>("op"), normalised = any<op::Norm>("op");
  const Term alpha = number("alpha"), beta = number("beta");
  const Term square = either(map<Mul>(x, x), map<Pow>(x, number(2)));
  const Term cube = either(map<Mul>(square, x), map<Pow>(x, number(3)));
  const Term mean_square = map<Add>(of_each_row<mean>(square), number("epsilon"));
  const Term weight = map<Exp>(map<Sub>(x, spread(of_each_row<max>(x))));
  const Term cubic = number(Gelu::cubic), slope = number(Gelu::scale / 2);
  const Term second_order = either(map<Mul>(cubic, square), map<Mul>(map<Mul>(cubic, x), x));
  const Term third_order = either(map<Mul>(cubic, cube), map<Mul>(second_order, x));
  const Term angle = either(map<Mul>(slope, map<Add>(x, third_order)),
                            map<Mul>(map<Mul>(slope, x), map<Add>(number(1), second_order)));
  const Term gate = map<Add>(number(1), map<Tanh>(angle));
  const auto over_root_two = [](const Term& value) {
    return either(map<Div>(value, number(std::numbers::sqrt2)),
                  map<Mul>(value, number(std::numbers::sqrt2 / 2)));
  };
  const auto half = [](const Term& value) { return map<Mul>(number(0.5), value); };
  const Term exact_gate = map<Add>(number(1), map<Erf>(over_root_two(x)));
  const auto through_erf = [&](const Term& dy) {
    return over_root_two(map<ErfGrad>(dy, kept(over_root_two(x))));
  };
  // clang-format off
  return {
      {map<Add>(product, other), accumulate},
      {either(map<Axpby>(alpha, product, beta, other), map<Axpby>(beta, other, alpha, product)), accumulate},
      {map<Add>(product, other), add_bias},
      {map<Add>(product, other), merge_with_product<MergedKind::adds>},
      {map<Add>(product, other), add_to_thin_product},
      {map<Mul>(map<Silu>(any<op::Matmul>("gate")), product), gate_thin_product},
      {map<Relu>(product), activate<op::Epilogue::relu>},
      {map<Relu>(any<op::MergedMatmul>("op")), rectify_sum},
      {map<Gelu>(product), activate<op::Epilogue::gelu>},
      {map<Gelu>(shared(product)), merge_with_product<MergedKind::keeps_gelu_input>},
      {map<GeluGrad>(product, other), merge_with_product<MergedKind::gelu_grad>},

      {any<op::PagedAttention>("op", {any<op::Rotary>("q"), any<op::Rotary>("k")}), attend_with_rotary},
      {any<op::PagedAttention>("op", {any<op::Norm>("q"), any<op::Norm>("k")}), attend_with_norms},

      {map<Add>(any<op::NormGrad>("op"), other), add_to_norm_grad},
      {map<Mul>(output(1, any<op::CrossEntropy>("op")), number("scale")), scale_loss_gradient},

      {either(map<Mul>(x, spread(map<Rsqrt>(mean_square))), map<Div>(x, spread(map<Sqrt>(mean_square)))), make_rms_norm},
      {any<op::Norm>("op", {map<Sub>(x, spread(of_each_row<mean>(x)))}), centre_norm},
      {map<Mul>(normalised, other), give_norm_vector<&op::Norm::has_gain>},
      {map<Add>(normalised, other), give_norm_vector<&op::Norm::has_bias>},
      {map<Div>(weight, spread(of_each_row<sum>(weight))), make_softmax},
      {spelled_softmax_grad(), make_softmax_grad},
      {either(map<Mul>(half(x), gate), map<Mul>(x, half(gate))), make_map<Gelu>},
      {either(map<Mul>(half(x), exact_gate), map<Mul>(x, half(exact_gate))), make_map<ExactGelu>},
      {either(map<Add>(through_erf(map<Mul>(other, kept(half(x)))), half(map<Mul>(other, kept(exact_gate)))),
              map<Add>(through_erf(half(map<Mul>(other, x))), map<Mul>(other, kept(half(exact_gate))))), make_map<ExactGeluGrad>},
  };
  // clang-format on
}

std::optional<NodeRef> try_patterns(Graph& graph, const CompileOptions& options,
                                    RotaryTables& tables, NodeRef last, bool& has_freed_values) {
  static const std::vector<Pattern> patterns = make_patterns();
  for (const Pattern& pattern : patterns) {
    for (const bool swapped : {false, true}) {
      std::optional<Match> match = match_term(graph, pattern.term, last, swapped);
      if (!match) continue;
      match->rotary_tables = &tables;
      match->options = &options;
      Rewrite node = pattern.rewrite(*match);
      if (!node || !has_separate_outputs(*node)) continue;
      const std::optional<NodeRef> merged = graph.replace(match->members, std::move(*node));
      if (!merged) continue;
      has_freed_values = has_freed_values || match->has_kept;
      return merged;
    }
  }
  return std::nullopt;
}

}  // namespace

void match_patterns(Graph& graph, const CompileOptions& options) {
  // Once a backward pass has no use for its forward pass's inner values, that can match too.
  for (bool has_freed_values = true; std::exchange(has_freed_values, false);) {
    RotaryTables tables(graph);
    for (auto node = graph.begin(); node != graph.end();) {
      const std::optional<NodeRef> merged =
          try_patterns(graph, options, tables, node, has_freed_values);
      node = merged ? *merged : std::next(node);
    }
    if (has_freed_values) drop_dead_nodes(graph);
  }
}

}  // namespace troupe::detail
