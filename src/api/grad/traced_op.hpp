// How a public op puts itself, and its gradient rule, on the tape.
//
// It begins with `if (is_tracing())`. There it makes a `TracedOp`, which pauses the tracing, and
// calls itself again.
#pragma once

#include "api/grad/backward.hpp"

namespace troupe::detail {

inline bool is_tracing() { return thread_choices().is_tracing; }
/// Only while tracing.
inline bool is_traced(const Tensor& tensor) {
  return Tape::current().place_of(tensor, "value_and_grad").variable >= 0;
}
/// `needed` if a gradient of `input` will be asked for, and otherwise undefined.
inline Tensor if_traced(const Tensor& input, const Tensor& needed) {
  return is_traced(input) ? needed : Tensor();
}

class TracedOp {
 public:
  /// The op reads `inputs`, and writes `targets` beside any new tensors. Its rule needs `saved` as
  /// they are now. Any of these may be undefined. `is_joint` is as in `TapeStep`.
  TracedOp(const char* name, const Tensors& inputs, const Tensors& targets,
           const Tensors& saved = {}, bool is_joint = false);

  /// Whether its rule may be called.
  bool is_traced() const { return is_traced_; }
  void note_reduced_rows(Index rows) { step_.reduced_rows = rows; }
  /// After the op. `saved` follow those of the constructor.
  void finish(const Tensors& results, const Tensors& saved, Rule rule);

 private:
  Tape& tape_ = Tape::current();
  TracingPause pause_;
  TapeStep step_;
  bool is_traced_;
};

/// What the rule of an op with one output needs.
struct Needs {
  Tensors tensors{};
  /// The output follows them.
  bool result = false;
};

template <class Forward>
Tensor traced(const char* name, const Tensors& inputs, const Into& out, const Needs& needs,
              const Forward& forward, Rule rule) {
  TracedOp op(name, inputs, {out.tensor()}, needs.tensors);
  Tensor result = forward();
  op.finish({result}, needs.result ? Tensors{result} : Tensors{}, std::move(rule));
  return result;
}

/// The same elements under another shape: a view if it can be, or else a copy.
Tensor reshaped(const Tensor& x, const Shape& shape);
/// Throws if a gradient reaches this output, which is itself a part of one.
void refuse_second_derivative(Backward& back, std::size_t output, const char* what);

}  // namespace troupe::detail
