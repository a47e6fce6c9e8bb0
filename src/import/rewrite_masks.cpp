// Models build their masks from aranges, in many ways. So this follows what is known of each tensor
// of integers or bools: whether its elements are a linear function of their position.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "import/op_table.hpp"
#include "import/passes.hpp"

namespace troupe::detail {
namespace {

/// The element at a position is `start` plus each index times its axis's slope. Axes count from
/// the end, so broadcasting changes nothing.
struct Ramp {
  bool is_constant() const {
    return std::ranges::all_of(slopes, [](double slope) { return slope == 0; });
  }
  bool is_never_negative() const { return start >= 0 && std::ranges::min(slopes) >= 0; }
  Ramp plus(const Ramp& other, double factor) const {
    Ramp sum{start + (factor * other.start), slopes};
    for (std::size_t axis = 0; axis < slopes.size(); ++axis)
      sum.slopes.at(axis) += factor * other.slopes.at(axis);
    return sum;
  }
  friend bool operator==(const Ramp&, const Ramp&) = default;

  double start = 0;
  std::array<double, Shape::max_rank + 1> slopes{};
};

/// A query's index less a key's.
constexpr Ramp keys_behind{0, {-1, 1}};

class MaskFacts {
 public:
  explicit MaskFacts(const Makers& makers) : makers_(makers) {}

  void follow(const ExportedStep& step) {
    const ExportedValue& out = makers_[step.results[0]];
    if (out.type != DType::i64 && out.type != DType::boolean) return;
    const std::optional<Ramp> margin = margin_of(step);
    const std::optional<Ramp> lower = step.op == "tril" ? operand(step, "self") : std::nullopt;
    if (out.rank() >= 2 && !out.sizes.back().is(1) && !out.sizes.end()[-2].is(1) &&
        (margin == keys_behind ||
         (lower == Ramp{1} && step.number("diagonal").value_or(0) == 0 && !step.value("diagonal"))))
      causal_.insert(step.results[0].value_or(0));
    std::optional<Ramp> ramp = margin && margin->is_never_negative() ? Ramp{1} : ramp_of(step, out);
    if (!ramp || (out.type == DType::boolean && *ramp != Ramp{0} && *ramp != Ramp{1})) return;
    for (int axis = 0; axis < out.rank(); ++axis) {
      if (out.sizes.end()[-1 - axis].is(1)) ramp->slopes.at(axis) = 0;
    }
    ramps_[step.results[0].value_or(0)] = *ramp;
  }

  /// The parts of a mask that are joined by "and".
  void split(ValueId mask, bool& is_causal, Argument::List& others) const {
    std::set<ValueId> seen;
    for (std::vector left{mask}; !left.empty();) {
      const ValueId part = makers_.origin(left.back()).value_or(0);
      left.pop_back();
      if (!seen.insert(part).second) continue;
      const ExportedStep* both = makers_.of(part, "__and__");
      for (const char* op : {"logical_and", "bitwise_and"})
        both = both != nullptr ? both : makers_.of(part, op);
      const auto is_mask = [&](const char* name) {
        return both->value(name) && makers_[both->value(name)].type == DType::boolean;
      };
      if (const ExportedStep* stretching = makers_.of(part, "expand");
          stretching != nullptr && stretching->value("self")) {
        left.push_back(stretching->value("self").value_or(0));
      } else if (both != nullptr && is_mask("self") && is_mask("other")) {
        both->for_each_operand([&](ValueId each) { left.push_back(each); });
      } else if (causal_.contains(part)) {
        is_causal = true;
      } else if (known(part) != Ramp{1}) {
        others.push_back(reference_to(part));
      }
    }
  }

 private:
  std::optional<Ramp> known(std::optional<ValueId> value) const {
    const auto found = value ? ramps_.find(*value) : ramps_.end();
    return found != ramps_.end() ? std::optional(found->second) : std::nullopt;
  }
  std::optional<Ramp> operand(const ExportedStep& step, std::string_view name) const {
    const std::optional<double> number = step.number(name);
    if (!number) return known(step.value(name));
    return *number == std::trunc(*number) && std::abs(*number) < 0x1p30
               ? std::optional(Ramp{*number})
               : std::nullopt;
  }
  std::optional<Ramp> combined(const ExportedStep& step, double sign) const {
    const std::optional<Ramp> a = operand(step, "self"), b = operand(step, "other");
    return a && b && step.find("alpha") == nullptr ? std::optional(a->plus(*b, sign))
                                                   : std::nullopt;
  }

  // For a comparison: what is 0 or more just where that is true.
  std::optional<Ramp> margin_of(const ExportedStep& step) const {
    const bool is_order = step.op == "ge" || step.op == "gt" || step.op == "le" || step.op == "lt";
    const std::optional<Ramp> difference = is_order ? combined(step, -1) : std::nullopt;
    if (!difference) return std::nullopt;
    return Ramp{step.op[1] == 't' ? -1.0 : 0.0}.plus(*difference, step.op[0] == 'g' ? 1 : -1);
  }

  std::optional<Ramp> ramp_of(const ExportedStep& step, const ExportedValue& out) const {
    const std::string& op = step.op;
    if (op == "ones" || op == "new_ones" || op == "ones_like") return Ramp{1};
    if (op == "full") return operand(step, "fill_value");
    if (op == "arange" && step.find("start") == nullptr && step.find("step") == nullptr)
      return Ramp{0, {1}};
    if (op == "add" || op == "sub") return combined(step, op == "add" ? 1 : -1);
    if (const std::optional<Ramp> gap =
            op == "eq" || op == "ne" ? combined(step, -1) : std::nullopt)
      return gap->is_constant() ? std::optional(Ramp{(gap->start == 0) == (op == "eq") ? 1.0 : 0.0})
                                : std::nullopt;
    std::optional<Ramp> x = known(step.value("self"));
    if (!x) return std::nullopt;
    if (op == "to" || op == "expand" || op == "contiguous" || (op == "cumsum" && *x == Ramp{0}))
      return x;
    return op == "index" ? looked_up(step, *x) : along_an_axis(step, out, *x);
  }

  std::optional<Ramp> along_an_axis(const ExportedStep& step, const ExportedValue& out,
                                    Ramp x) const {
    const double given = step.number("dim").value_or(step.op == "diff" ? -1 : 0);
    if (std::isnan(given) || given < -out.rank() || given >= out.rank()) return std::nullopt;
    const auto axis = static_cast<int>(given < 0 ? -1 - given : out.rank() - 1 - given);
    if (step.op == "unsqueeze") {
      std::rotate(x.slopes.begin() + axis, x.slopes.end() - 1, x.slopes.end());
      return x;
    }
    if (step.op == "slice" && step.number("start").value_or(0) == 0 && !step.value("start") &&
        step.find("step") == nullptr)
      return x;
    const double slope = std::exchange(x.slopes.at(axis), 0);
    const ExportedValue& before = makers_[step.value("prepend")];
    const bool goes_on_evenly = step.op == "diff" && step.number("n").value_or(1) == 1 &&
                                step.find("append") == nullptr &&
                                known(step.value("prepend")) == x.plus(Ramp{slope}, -1) &&
                                before.rank() == out.rank() && before.sizes.end()[-1 - axis].is(1);
    return goes_on_evenly ? std::optional(Ramp{slope}) : std::nullopt;
  }

  // With an index for each axis.
  std::optional<Ramp> looked_up(const ExportedStep& step, const Ramp& x) const {
    const Argument* given = step.find("indices");
    const auto* indices = given != nullptr ? given->as<Argument::List>() : nullptr;
    if (indices == nullptr || std::ssize(*indices) != makers_[step.value("self")].rank())
      return std::nullopt;
    Ramp result{x.start};
    for (std::size_t i = 0; i < indices->size(); ++i) {
      const auto* reference = (*indices)[i].as<Argument::Reference>();
      const std::optional<Ramp> index =
          reference != nullptr ? known(reference->value) : std::nullopt;
      if (!index || !index->is_never_negative()) return std::nullopt;
      result = result.plus(*index, x.slopes.at(indices->size() - 1 - i));
    }
    return result;
  }

  const Makers& makers_;
  std::map<ValueId, Ramp> ramps_;
  std::set<ValueId> causal_;
};

}  // namespace

void rewrite_masks(ExportedProgram& program) {
  const Makers makers(program);
  MaskFacts facts(makers);
  for (ExportedStep& step : program.steps) {
    if (step.results.size() != 1 || !makers.is_steady(step)) continue;
    facts.follow(step);
    const std::optional<ValueId> mask =
        step.op == "scaled_dot_product_attention" ? step.value("attn_mask") : std::nullopt;
    if (!mask || makers[mask].type != DType::boolean) continue;
    bool is_causal = step.number("is_causal").value_or(0) != 0;
    Argument::List others;
    facts.split(*mask, is_causal, others);
    std::erase_if(step.arguments, [](const auto& each) {
      return each.first == "attn_mask" || each.first == "is_causal";
    });
    step.arguments.emplace_back("is_causal", Argument{Scalar(is_causal)});
    if (!others.empty()) step.arguments.emplace_back("masks", Argument{std::move(others)});
  }
}

}  // namespace troupe::detail
