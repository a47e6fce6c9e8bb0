// Sends the two ops.
#include "api/for_training.hpp"

#include "api/groups/group.hpp"

namespace troupe::detail {

void latch_failure(const Tensor& latch, const Tensors& tensors) {
  std::vector<OpTensor> operands{latch};
  operands.insert(operands.end(), tensors.begin(), tensors.end());
  Call("step", {&latch}).run(op::LatchFailure{}, operands);
}

void sum_gradients(const Group& group, const Tensors& tensors) {
  send_collective(
      Handles::of(group),
      {.name = "all_reduce", .kind = Collective::Kind::all_reduce, .keeps_outputs = false},
      tensors);
}

}  // namespace troupe::detail
