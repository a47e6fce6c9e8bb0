// A traced call whose backward pass is yet to be sent.
#pragma once

#include <memory>

#include <troupe/grad.hpp>

namespace troupe::detail {

class Pullback {
 public:
  /// Calls the function, as `value_and_grad` does.
  Pullback(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs);
  Pullback(Pullback&& other) noexcept;
  Pullback& operator=(Pullback&& other) noexcept;
  ~Pullback();

  /// What the function returned. The backward pass does not need them.
  Tensors outputs;

  /// Returns the inputs' gradients. `errors` has those of the outputs, or an undefined tensor for
  /// zeros. If it is empty, they are ones. It can be called once.
  Tensors backward(const Tensors& errors, const GradOptions& options);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::detail
