// Each rewrite changes the last step of a pattern, and leaves the others to be dropped if nothing
// else needs them. It happens before differentiation, so the backward pass gains too.
#include <algorithm>

#include "import/op_table.hpp"
#include "import/passes.hpp"

namespace troupe::detail {
namespace {

constexpr std::array<std::array<const char*, 2>, 2> either_order{
    {{"self", "other"}, {"other", "self"}}};

void become(ExportedStep& step, const std::string& op,
            decltype(ExportedStep::arguments) arguments) {
  step.op = op;
  step.kind = find_op(op);
  step.arguments = std::move(arguments);
}

// Whether the step's `dim` is this axis alone, counted from the end.
bool is_along(const Makers& makers, const ExportedStep* step, int from_end,
              std::string_view name = "dim") {
  const Argument* given = step != nullptr ? step->find(name) : nullptr;
  if (given == nullptr) return false;
  if (const auto* list = given->as<Argument::List>())
    given = list->size() == 1 ? list->data() : nullptr;
  const Scalar* axis = given != nullptr ? given->as<Scalar>() : nullptr;
  return axis != nullptr && (axis->integer() == from_end ||
                             axis->integer() == makers[step->results[0]].rank() + from_end);
}

std::vector<ValueId> joined_along_last(const Makers& makers, const ExportedStep* cat) {
  std::vector<ValueId> parts;
  if (is_along(makers, cat, -1))
    cat->for_each_operand([&](ValueId part) { parts.push_back(part); });
  return parts;
}

// x * rsqrt(mean(x ** 2, -1) + epsilon)
void find_rms_norm(const Makers& makers, ExportedStep& step) {
  for (const auto& [of_x, of_scale] : either_order) {
    const ExportedStep *sum = makers.behind(makers.behind(&step, of_scale, "rsqrt"), "self", "add"),
                       *mean = makers.behind(sum, "self", "mean"),
                       *square = makers.behind(mean, "self", "pow");
    const std::optional<ValueId> x = makers.origin(step.value(of_x), /*any_type=*/true);
    if (square == nullptr || square->number("exponent") != 2.0 || !is_along(makers, mean, -1) ||
        mean->number("keepdim") != 1.0 || sum->number("other").value_or(-1) < 0 ||
        sum->find("alpha") != nullptr || !x ||
        makers.origin(square->value("self"), /*any_type=*/true) != x || makers[x].rank() == 0 ||
        !makers[x].sizes.back().is_fixed() ||
        size_of(makers[x].type) > size_of(makers[step.value(of_x)].type))
      continue;
    const Argument::List length{{Scalar(makers[x].sizes.back().example)}};
    return become(step, "rms_norm",
                  {{"input", reference_to(step.value(of_x).value_or(0))},
                   {"normalized_shape", {length}},
                   {"eps", *sum->find("other")}});
  }
}

// The kernel computes in f32 anyway, so the conversions around the norm go too.
void give_norm_its_gain(const Makers& makers, ExportedStep& step) {
  for (const auto& [of_norm, of_gain] : either_order) {
    const ExportedStep* norm = makers.behind(&step, of_norm, "rms_norm", /*any_type=*/true);
    if (norm == nullptr || norm->find("weight") != nullptr || norm->find("eps") == nullptr ||
        !step.value(of_gain))
      continue;
    const std::optional<ValueId> x = makers.origin(norm->value("input"), /*any_type=*/true);
    const ExportedValue &gain = makers[step.value(of_gain)], &in = makers[x];
    const Argument* length = norm->find("normalized_shape");
    const auto* sizes = length != nullptr ? length->as<Argument::List>() : nullptr;
    if (!x || sizes == nullptr || sizes->size() != 1 || in.rank() == 0 ||
        gain.sizes != std::vector{in.sizes.back()} || in.type != makers[step.results[0]].type ||
        size_of(in.type) > size_of(makers[norm->results[0]].type))
      continue;
    return become(step, "rms_norm",
                  {{"input", reference_to(*x)},
                   {"normalized_shape", *length},
                   {"weight", *step.find(of_gain)},
                   {"eps", *norm->find("eps")}});
  }
}

// The value that a chain of views stretches and converts.
std::optional<ValueId> before_stretching(const Makers& makers, std::optional<ValueId> value) {
  for (;;) {
    value = makers.origin(value);
    const ExportedStep* step = makers.of(value, "unsqueeze");
    for (const char* op : {"expand", "detach"})
      step = step != nullptr ? step : makers.of(value, op);
    if (step == nullptr) return value;
    value = step->value("self");
  }
}

struct RotaryAngles {
  std::optional<ValueId> positions, frequencies;
};

// cat([a, a], -1), where a is [batch, tokens, pairs]: positions[..., None] * frequencies, or the
// transpose of frequencies[None, :, None] @ positions[:, None].
RotaryAngles angles_in(const Makers& makers, const ExportedStep* cat) {
  const std::vector<ValueId> halves = joined_along_last(makers, cat);
  if (halves.size() != 2 || halves[0] != halves[1] || makers[halves[0]].rank() != 3) return {};
  const std::vector<ExportedSize>& sizes = makers[halves[0]].sizes;
  RotaryAngles found;
  int single = 2;
  if (const ExportedStep* product = makers.of(makers.origin(halves[0]), "mul")) {
    found = {product->value("self"), product->value("other")};
    if (!found.frequencies || makers[found.frequencies].rank() != 1) return {};
  } else if (const ExportedStep* turn = makers.of(makers.origin(halves[0]), "transpose");
             is_along(makers, turn, -2, "dim0") && is_along(makers, turn, -1, "dim1")) {
    const ExportedStep* outer = makers.behind(turn, "self", "matmul");
    if (outer == nullptr) return {};
    found = {outer->value("other"), before_stretching(makers, outer->value("self"))};
    const ExportedStep* column = makers.behind(outer, "self", "expand");
    if (!is_along(makers,
                  column != nullptr ? makers.behind(column, "self", "unsqueeze")
                                    : makers.behind(outer, "self", "unsqueeze"),
                  -1))
      return {};
    single = 1;
  }
  const ExportedValue& positions = makers[found.positions];
  const bool fits = found.positions && found.frequencies && positions.rank() == 3 &&
                    positions.sizes[single].is(1) && positions.sizes[3 - single] == sizes[1] &&
                    makers[found.frequencies].sizes == std::vector{sizes[2]};
  return fits ? found : RotaryAngles{};
}

// The table of cosines or sines that a factor spreads over the heads.
const ExportedStep* angles_behind(const Makers& makers, const ExportedStep* product,
                                  const char* function) {
  const ExportedStep* spread = makers.behind(product, "other", "unsqueeze", /*any_type=*/true);
  return is_along(makers, spread, -3)
             ? makers.behind(makers.behind(spread, "self", function, /*any_type=*/true), "self",
                             "cat")
             : nullptr;
}

// x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin
void find_rotary(const Makers& makers, ExportedStep& step) {
  const ExportedStep *plain = makers.behind(&step, "self", "mul"),
                     *crossed = makers.behind(&step, "other", "mul");
  const ExportedStep* table = angles_behind(makers, plain, "cos");
  const std::vector<ValueId> halves =
      joined_along_last(makers, makers.behind(crossed, "self", "cat"));
  if (table == nullptr || table != angles_behind(makers, crossed, "sin") || halves.size() != 2 ||
      step.find("alpha") != nullptr)
    return;
  const std::optional<ValueId> x = makers.origin(plain->value("self"));
  const RotaryAngles angles = angles_in(makers, table);
  const ExportedValue &in = makers[x], &out = makers[step.results[0]];
  if (!x || !angles.positions || in.rank() != 4 || in.sizes != out.sizes || in.type != out.type ||
      in.sizes[3] != makers[table->results[0]].sizes.back() ||
      in.sizes[2] != makers[table->results[0]].sizes[1])
    return;
  const auto is_half = [&](const ExportedStep* part, std::int64_t number) {
    return is_along(makers, part, -1) && makers.origin(part->value("self")) == x &&
           makers[part->results[0]].sizes.back().is(in.sizes[3].example / 2) &&
           part->number("step").value_or(1) == 1 && !part->value("start") &&
           part->number("start").value_or(0) ==
               static_cast<double>(number * in.sizes[3].example) / 2;
  };
  if (!is_half(makers.behind(makers.of(halves[0], "neg"), "self", "slice"), 1) ||
      !is_half(makers.of(halves[1], "slice"), 0))
    return;
  become(step, "troupe.rotary",
         {{"self", reference_to(*x)},
          {"positions", reference_to(*angles.positions)},
          {"frequencies", reference_to(angles.frequencies.value_or(0))}});
}

// x[:, :, None].expand(batch, heads, copies, tokens, size).reshape(batch, -1, tokens, size), or
// repeat_interleave along the heads.
std::optional<ValueId> unrepeated_heads(const Makers& makers, std::optional<ValueId> repeated) {
  repeated = makers.origin(repeated);
  const ExportedStep* adding = makers.behind(
      makers.behind(makers.of(repeated, "reshape"), "self", "expand"), "self", "unsqueeze");
  if (adding == nullptr) adding = makers.of(repeated, "repeat_interleave");
  if (!is_along(makers, adding, -3) || !adding->value("self")) return std::nullopt;
  const std::vector<ExportedSize>&few = makers[adding->value("self")].sizes,
        &many = makers[repeated].sizes;
  const bool fits = few.size() == 4 && many.size() == 4 && few[0] == many[0] && few[2] == many[2] &&
                    few[3] == many[3];
  return fits ? adding->value("self") : std::nullopt;
}

void share_key_heads(const Makers& makers, ExportedStep& step) {
  const std::optional<ValueId> keys = unrepeated_heads(makers, step.value("key")),
                               values = unrepeated_heads(makers, step.value("value"));
  if (!keys || !values || makers[keys].sizes[1] != makers[values].sizes[1]) return;
  for (auto& [name, argument] : step.arguments) {
    if (name == "key" || name == "value") argument = reference_to(name == "key" ? *keys : *values);
  }
}

}  // namespace

void rewrite_layers(ExportedProgram& program) {
  const Makers makers(program);
  for (ExportedStep& step : program.steps) {
    if (step.results.size() != 1 || !makers.is_steady(step)) continue;
    if (step.op == "mul") find_rms_norm(makers, step);
    if (step.op == "mul") give_norm_its_gain(makers, step);
    if (step.op == "add") find_rotary(makers, step);
    if (step.op == "scaled_dot_product_attention") share_key_heads(makers, step);
  }
}

void mark_dropped_paths(ExportedProgram& program) {
  std::map<std::optional<ValueId>, ExportedStep*> draws;
  for (ExportedStep& step : program.steps) {
    if (step.op == "bernoulli" && step.number("p") && step.results.size() == 1 && step.results[0])
      draws[step.results[0]] = &step;
    const auto drawn = draws.find(step.value("self"));
    if (step.op == "div" && drawn != draws.end() &&
        drawn->second->number("p") == step.number("other"))
      drawn->second->arguments.emplace_back("drops_path", Argument{Scalar(1)});
  }
}

}  // namespace troupe::detail
