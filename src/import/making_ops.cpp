// ATen's ops that make, convert and copy tensors.
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

// A type that the op names is the model's own choice, even if its weights now have another.
DType made_type(const OpCall& c) { return c.has("dtype") ? c.exported_result().type : c.type(); }

// With the sizes that it is given, or else placed and shaped as its tensor.
Tensor unfilled(const OpCall& c) {
  if (c.has("size")) return c.group.empty(Shape(c.integers("size")), made_type(c));
  if (!c.has("self")) return c.group.empty({}, made_type(c));
  const Tensor room = empty_like(stop_gradient(c.tensor()));
  return room.dtype() == made_type(c) ? room : cast(fill_(room, 0), made_type(c));
}

Tensor filled(const OpCall& c, std::string_view name) {
  const Tensor room = unfilled(c);
  const Value value = c.operand_as(name, room.dtype());
  return value.tensor() != nullptr ? copy_(room, *value.tensor()) : fill_(room, value.scalar());
}

OpResults evenly_spaced(const OpCall& c) {
  const std::int64_t steps = c.integer("steps");
  const double start = c.real("start"),
               step = steps > 1 ? (c.real("end") - start) / static_cast<double>(steps - 1) : 0;
  return cast((c.group.arange(0, steps, 1, DType::f64) * step) + start, c.type());
}

OpResults identity_matrix(const OpCall& c) {
  return unsqueeze(c.group.arange(c.integer("n")), 1) ==
         c.group.arange(c.integer("m", c.integer("n")));
}

// If the export changed no type, the tensor keeps whichever it has now.
OpResults converted_tensor(const OpCall& c) {
  if (c.exported("self").type == c.exported_result().type) return c.tensor();
  return c.typed();
}

OpResults dropped(const OpCall& c) {
  const Tensor& x = c.tensor(c.has("input") ? "input" : "self");
  const double p = c.real("p");
  if (!c.flag("train") || p == 0) return x;
  if (c.step.op == "dropout") return dropout(x, p).y;
  // Whole channels.
  Tensor corner = stop_gradient(x);
  for (int axis = 2; axis < x.rank(); ++axis) corner = slice(corner, axis, 0, 1);
  return x * dropout(fill_(empty_like(corner), 1), p).y;
}

// The graph does not say what the module would do in evaluation mode.
Tensor drawn(const OpCall& c, const Distribution& distribution) {
  if (is_evaluating()) {
    throw Error(ErrorCode::invalid_argument,
                "it draws random numbers, which evaluate cannot turn off; export the module again "
                "after eval(), and call that with the trainer's named_weights");
  }
  return random_(unfilled(c), distribution);
}

// `drops_path` is not ATen's. See mark_dropped_paths.
OpResults drawn_by_chance(const OpCall& c) {
  if (c.has("p") && !c.is_tensor("p"))
    return is_evaluating() && c.has("drops_path") ? fill_(unfilled(c), c.real("p"))
                                                  : drawn(c, Bernoulli{c.real("p")});
  return drawn(c, Uniform{}) < c.typed(c.has("p") ? "p" : "self");
}

}  // namespace

std::vector<AtenOp> making_ops() {
  using enum AtenOp::Views;
  // clang-format off
  return {
    {"zeros zeros_like new_zeros zero empty empty_like new_empty", "self size dtype", TROUPE_GIVES(fill_(unfilled(c), 0))},
    {"ones ones_like new_ones", "self size dtype", TROUPE_GIVES(fill_(unfilled(c), 1))},
    {"full full_like new_full", "self size fill_value dtype", TROUPE_GIVES(filled(c, "fill_value"))},
    {"fill", "self value", TROUPE_GIVES(filled(c, "value"))},
    {"scalar_tensor", "s dtype", TROUPE_GIVES(filled(c, "s"))},
    {"copy", "self src", TROUPE_GIVES(broadcast_to(c.tensor_as("src", c.tensor().dtype()), c.tensor().shape()))},
    {"arange", "start end step dtype", TROUPE_GIVES(c.group.arange(c.scalar("start", 0), c.scalar("end"), c.scalar("step", 1), c.type()))},
    {"linspace", "start end steps dtype", evenly_spaced},
    {"eye", "n m dtype", identity_matrix},
    {"rand rand_like uniform", "self size dtype from to", TROUPE_GIVES(drawn(c, Uniform{c.real("from", 0), c.real("to", 1)}))},
    {"randn randn_like", "self size dtype", TROUPE_GIVES(drawn(c, Normal{}))},
    {"normal", "self mean std", TROUPE_GIVES(drawn(c, Normal{c.real("mean", 0), c.real("std", 1)})), never,
     [](const ExportedStep& step, const auto&) { return step.is_in_place ? nullptr : "a new result"; }},
    {"bernoulli", "self p", drawn_by_chance},
    {"dropout feature_dropout", "input self p train", dropped, if_unchanged},

    {"to type_as", "self dtype other copy", converted_tensor, if_unchanged},
    {"_to_copy", "self dtype", converted_tensor},
    {"contiguous", "self", TROUPE_GIVES(c.tensor()), if_unchanged},
    {"clone lift_fresh_copy", "self", TROUPE_GIVES(clone(c.tensor()))},
    {"detach", "self", TROUPE_GIVES(stop_gradient(c.tensor())), always},
    {"alias", "self", TROUPE_GIVES(c.tensor()), always},
  };
  // clang-format on
}

}  // namespace troupe::detail
