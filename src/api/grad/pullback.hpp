// A traced call whose backward pass is yet to be sent.
#pragma once

#include <memory>

#include <troupe/grad.hpp>

namespace troupe::detail {

/// The sum of its elements, in f32 for a half type.
Tensor total_of(const Tensor& x);

class Pullback {
 public:
  /// Calls the function, as `value_and_grad` does. It may not write `weights`.
  Pullback(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
           const Tensors& weights = {});
  Pullback(Pullback&& other) noexcept;
  Pullback& operator=(Pullback&& other) noexcept;
  ~Pullback();

  /// What the function returned. The backward pass does not need them.
  Tensors outputs;
  /// Whether one of those is made from an input.
  bool is_traced(std::size_t output) const;
  /// Copies what the backward pass needs of this tensor, which may then be written before that.
  void keep_from(const Tensor& tensor);

  /// Returns the gradients of the outputs' sum, by input. Or `errors` are the gradients with
  /// respect to the outputs, where an undefined one stands for zeros. It can be called once.
  Tensors backward(const GradOptions& options, Tensors errors = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::detail
