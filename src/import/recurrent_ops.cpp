// ATen's recurrent layers, one step in time after another.
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

/// The hidden state, and for an LSTM, the cell's.
using RecurrentState = std::array<Tensor, 2>;

// `given` and `own` are the products with the input and with the hidden state.
RecurrentState next_state(std::string_view op, const Tensor& given, const Tensor& own,
                          const RecurrentState& state) {
  if (op.starts_with("lstm")) {
    const Tensors gates = split(given + own, 4, -1);
    const Tensor cell = (sigmoid(gates[1]) * state[1]) + (sigmoid(gates[0]) * tanh(gates[2]));
    return {sigmoid(gates[3]) * tanh(cell), cell};
  }
  if (!op.starts_with("gru"))
    return {op.starts_with("rnn_relu") ? relu(given + own) : tanh(given + own)};
  const Tensors a = split(given, 3, -1), b = split(own, 3, -1);
  const Tensor fresh = tanh(a[2] + (sigmoid(a[0] + b[0]) * b[2]));
  return {fresh + (sigmoid(a[1] + b[1]) * (state[0] - fresh))};
}

Tensors in_product_type(const OpCall& c, std::string_view name) {
  Tensors all = c.is_tensor(name) ? Tensors{c.tensor(name)} : c.tensors(name);
  for (Tensor& each : all) each = OpCall::converted(each, c.product_type());
  return all;
}

// One layer in one direction. Its weights are those of the input and of the hidden state, perhaps
// their biases, and perhaps a projection.
Tensor run_through_time(const OpCall& c, const Tensor& x, std::span<const Tensor> weights,
                        bool backwards, RecurrentState& state) {
  const int time = c.flag("batch_first") ? 1 : 0;
  const bool has_biases = weights.size() > 3;
  const Tensor given = linear(x, weights[0], has_biases ? weights[2] : Tensor());
  Tensors outputs(x.size(time));
  for (std::int64_t step = 0; step < x.size(time); ++step) {
    const std::int64_t at = backwards ? x.size(time) - 1 - step : step;
    state = next_state(c.step.op, select(given, time, at),
                       linear(state[0], weights[1], has_biases ? weights[3] : Tensor()), state);
    if (weights.size() % 2 == 1) state[0] = linear(state[0], weights.back());
    outputs[at] = state[0];
  }
  return stack(outputs, time);
}

OpResults recurrent_layers(const OpCall& c) {
  const Tensors weights = in_product_type(c, "params"), first = in_product_type(c, "hx");
  const std::int64_t directions = c.flag("bidirectional") ? 2 : 1, count = first[0].size(0);
  if (count == 0 || std::ssize(weights) / count < 2 || first.size() > 2)
    refuse_exported("it lacks weights");
  const std::size_t each = weights.size() / count;
  Tensor x = c.tensor_as("input", c.product_type());
  std::vector<Tensors> last(first.size());
  for (std::int64_t number = 0; number + directions <= count;) {
    if (number != 0 && c.flag("train") && c.real("dropout") != 0)
      x = dropout(x, c.real("dropout")).y;
    Tensors outputs;
    for (std::int64_t direction = 0; direction < directions; ++direction, ++number) {
      RecurrentState state{select(first[0], 0, number), select(first.back(), 0, number)};
      outputs.push_back(run_through_time(c, x, std::span(weights).subspan(number * each, each),
                                         direction == 1, state));
      for (std::size_t i = 0; i < last.size(); ++i) last[i].push_back(state.at(i));
    }
    x = directions == 1 ? outputs[0] : concatenate(outputs, -1);
  }
  Tensors results{x};
  for (const Tensors& states : last) results.push_back(stack(states));
  return results;
}

OpResults recurrent_cell(const OpCall& c) {
  const Tensors first = in_product_type(c, "hx");
  const auto own = [&](const char* name) { return c.tensor_as(name, c.product_type()); };
  const RecurrentState state =
      next_state(c.step.op, linear(own("input"), own("w_ih"), own("b_ih")),
                 linear(first[0], own("w_hh"), own("b_hh")), {first[0], first.back()});
  return state[1].defined() ? Tensors{state[0], state[1]} : Tensors{state[0]};
}

}  // namespace

std::vector<AtenOp> recurrent_ops() {
  return {{"lstm gru rnn_tanh rnn_relu",
           "input hx params has_biases num_layers dropout train bidirectional batch_first",
           recurrent_layers},
          {"lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx w_ih w_hh b_ih b_hh",
           recurrent_cell}};
}

}  // namespace troupe::detail
