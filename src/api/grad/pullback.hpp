// A traced call whose backward pass is yet to be sent.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <troupe/grad.hpp>

namespace troupe::detail {

/// The sum of its elements, in f32 for a half type.
Tensor total_of(const Tensor& x);

/// Gives each copy of a replicated gradient the sum of all. See `Pullback`.
void add_up_copies(const Tensor& gradient);

/// The memory of a trainer's weights, and of the tensors that they started from. It keeps none
/// alive.
class TrainedTensors {
 public:
  TrainedTensors();
  TrainedTensors(const TrainedTensors&) = delete;
  TrainedTensors& operator=(const TrainedTensors&) = delete;
  ~TrainedTensors();

  void add(const Tensor& tensor, const std::string& name);
  /// For a whole storage that holds trained weights for a while. Any thread may call it.
  void add_copy(const Tensor& tensor) const;
  bool is_copy(const Tensor& tensor) const;
  /// Of one that may share an element with it. Null if there is none.
  const std::string* name_of(const Tensor& tensor) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The gradient of a replicated tensor is the sum of those of its copies. That holds for all that a
/// pullback takes and gives, so its copies differ, and whoever needs the gradient adds them up.
class Pullback {
 public:
  /// Calls the function, as `value_and_grad` does. It may not write `weights`, and it may read
  /// `trained` only through its argument, and so too what the passes with the `earlier` marks have
  /// traced.
  Pullback(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
           const Tensors& weights = {}, const TrainedTensors* trained = nullptr,
           std::vector<std::uint64_t> earlier = {});
  Pullback(Pullback&& other) noexcept;
  Pullback& operator=(Pullback&& other) noexcept;
  ~Pullback();

  /// What the function returned. The backward pass does not need them.
  Tensors outputs;
  /// Whether one of those is made from an input.
  bool is_traced(std::size_t output) const;
  /// The same for any tensor.
  bool is_traced(const Tensor& tensor) const;
  /// Whether the first output is made only of reductions over a first axis that has so many rows,
  /// or a multiple of them.
  bool is_reduced_over(std::int64_t rows) const;
  /// By input, whether any output is made from it.
  std::vector<bool> reached_inputs() const;
  /// A hash of what decides the backward pass's ops, beside the forward pass's. It says nothing if
  /// the pass `has_users_rule`.
  std::uint64_t outline() const;
  bool has_users_rule() const;
  std::uint64_t mark() const;
  /// Copies what the backward pass needs of this tensor, which may then be written before that.
  void keep_from(const Tensor& tensor);
  /// What the backward pass needs of `from`, a whole storage, it takes from a new tensor with the
  /// same values instead. `make` gives that, and is called only if it needs any.
  void read_anew(const Tensor& from, const std::function<Tensor()>& make);

  /// Returns the gradients of the outputs' sum, by input. Or `output_gradients` are the gradients
  /// with respect to the outputs, where an undefined one stands for zeros. It can be called once.
  ///
  /// The inputs that are `put_off`, such as weights, get their gradients only in `second_half`.
  Tensors backward(const GradOptions& options, Tensors output_gradients = {},
                   const std::vector<bool>& put_off = {});
  void second_half();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::detail
