// What an op's gradient rule is given, and how it hands back its terms.
#pragma once

#include <troupe/grad.hpp>

#include "api/grad/gradient.hpp"

namespace troupe::detail {

class BackwardPass;

/// Inputs, outputs and saved tensors go by their positions in the `TracedOp`.
class Backward {
 public:
  Backward(BackwardPass& pass, std::size_t step);

  /// The gradient with respect to an output. Undefined if none reaches it, which cannot be so for
  /// an op's only output. It must not be written.
  const Tensor& output_gradient(std::size_t output = 0);
  /// Set if all elements of the first output's gradient are known to have this value.
  std::optional<double> constant() const { return constant_; }
  const Tensor& saved(std::size_t number) const { return saved_[number]; }
  /// A saved tensor on the output gradient's worker, where the op may have read it from another.
  Tensor nearby(std::size_t number);

  /// Whether this input is traced. The calls below do nothing for one that is not.
  bool wants(std::size_t input) const { return step_.inputs[input].variable >= 0; }
  /// Only of an input that it wants.
  const Shape& shape(std::size_t input) const { return step_.inputs[input].layout.shape; }

  /// The term may have a shape that the input broadcasts to, and another type or worker.
  void give(std::size_t input, Tensor term);
  void give(std::size_t input, double constant);
  /// Where an op on the output gradient's worker must write the term, in the input's type. With
  /// `widens`, it may be f32 for a half type.
  Into into(std::size_t input, bool widens = false);
  /// The same for an op that widens, and can also add. The input must be wanted.
  Room room(std::size_t input) { return find_room(input, /*can_add=*/true, /*widens=*/true); }

  /// Calls `give`, which gives only this input its term: now, or if the pass has put that input
  /// off, in its second half. It has the first output's gradient, but no saved tensors.
  void give_when_due(std::size_t input, Rule give);

  /// Calls the rule, if the step needs that.
  void run();

 private:
  friend class BackwardPass;
  void add_terms();
  Room find_room(std::size_t input, bool can_add, bool widens);
  bool take_output_gradients();

  BackwardPass& pass_;
  Tape& tape_;
  std::vector<Gradient>& gradients_;
  std::size_t number_;
  const TapeStep& step_;
  Tensors output_gradients_, saved_;
  std::optional<double> constant_;
  /// They are added after the rule, since some are written only during it.
  std::vector<std::pair<std::size_t, Tensor>> terms_;
};

/// The backward pass of a tape, whose inputs have these shapes. Both must outlive it.
class BackwardPass {
 public:
  /// The gradients of the inputs that are `put_off` are completed in a second half. So are the
  /// products that only they need. It is empty, or goes by input.
  BackwardPass(Tape& tape, const std::vector<Shape>& shapes, GradOptions options,
               std::vector<bool> put_off = {});

  /// Sends that of the sum of `outputs`, and returns the inputs' gradients, but for those that are
  /// put off. `output_gradients` are as in `Pullback::backward`.
  Tensors send(const std::vector<VariableView>& outputs, Tensors output_gradients);
  void send_second_half();

 private:
  friend class Backward;
  struct LateTerm {
    std::size_t step;
    Tensor output_gradient;
    Rule give;
  };

  bool is_put_off(std::size_t variable) const {
    return variable < put_off_.size() && put_off_[variable];
  }
  bool is_direct(std::size_t input) const;
  Tensor finish(std::size_t input);

  Tape& tape_;
  const std::vector<Shape>& shapes_;
  GradOptions options_;
  std::vector<bool> put_off_;
  std::vector<Gradient> gradients_;
  std::vector<LateTerm> late_terms_;
};

}  // namespace troupe::detail
