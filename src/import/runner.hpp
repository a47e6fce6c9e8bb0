// Sending the ops of some of a program's steps.
#pragma once

#include "import/op_call.hpp"

namespace troupe::detail {

/// Some steps, with what they take and give.
class Runner {
 public:
  /// The program must outlive it. `steps` are their numbers, in order.
  Runner(const ExportedProgram& program, std::vector<std::size_t> steps,
         std::vector<ValueId> results);

  /// The weights that the steps read, by their place in the program's list.
  const std::vector<std::size_t>& weights() const { return weights_; }

  /// Values that hold the model's inputs, once those are checked.
  std::vector<Computed> take_inputs(const Tensors& inputs) const;
  /// `values` has whatever else the steps read but do not make. `beside` says where new tensors go,
  /// if the steps read no weight.
  std::vector<Computed> run(std::vector<Computed> values, const Weights& weights,
                            const Tensors& beside) const;

 private:
  void run_step(const ExportedStep& step, std::vector<Computed>& values, const Group& group) const;
  Tensor finished(const ExportedStep& step, const OpCall& call, Tensor result,
                  const ExportedValue& exported) const;

  const ExportedProgram& program_;
  bool misdescribes_states_;
  std::vector<std::size_t> steps_, weights_;
  std::vector<ValueId> results_;
  /// By step, the values that no later one reads. Dropping them frees their memory.
  std::vector<std::vector<ValueId>> last_reads_;
};

Tensors as_outputs(const std::vector<Computed>& results);

}  // namespace troupe::detail
