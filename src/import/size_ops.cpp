// Numbers that depend on the inputs' sizes, and assertions about them.
#include "import/arithmetic.hpp"
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

// "_operator.and_" is "and", and "torch.sym_max" is "max".
OpResults python_function(const OpCall& c) {
  std::string_view name = c.step.op;
  if (name.ends_with('_')) name.remove_suffix(1);
  name.remove_prefix(name.find_last_of("._") + 1);
  const auto argument = [&](std::size_t at) {
    return at < c.step.arguments.size() ? c.scalar(c.step.arguments[at].first) : 0;
  };
  return python_arithmetic(name == "int" ? "trunc" : name, argument(0), argument(1));
}

OpResults assert_scalar(const OpCall& c) {
  if (!c.flag("self"))
    refuse_exported("the inputs' sizes break an assumption of the export: {}",
                    c.text("assert_msg"));
  return {};
}

}  // namespace

std::vector<AtenOp> size_ops() {
  // clang-format off
  return {
    {"sym_size size", "self dim", TROUPE_GIVES(Scalar(c.tensor().size(c.axis())))},
    {"sym_numel numel", "self", TROUPE_GIVES(Scalar(c.tensor().count()))},
    {"_operator.add _operator.sub _operator.mul _operator.floordiv _operator.truediv _operator.mod "
     "_operator.pow _operator.neg _operator.pos _operator.eq _operator.ne _operator.lt _operator.le "
     "_operator.gt _operator.ge _operator.and_ _operator.or_ torch.sym_max torch.sym_min torch.sym_not "
     "torch.sym_int torch.sym_float torch.sym_sqrt torch._sym_sqrt math.floor math.ceil math.trunc", "a b x", python_function},
    {"_assert_scalar", "self assert_msg", assert_scalar},
    {"_assert_tensor_metadata", "a size stride dtype", [](const OpCall&) { return OpResults(); }},
  };
  // clang-format on
}

}  // namespace troupe::detail
