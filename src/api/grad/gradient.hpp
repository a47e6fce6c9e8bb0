// One variable's gradient, while the backward pass adds up its terms.
#pragma once

#include "api/grad/tape.hpp"

namespace troupe::detail {

/// Where an op can put a term.
struct Room {
  Tensor tensor;
  /// It holds earlier terms. Otherwise it holds nothing yet.
  bool adds = false;
};

/// It sends no fill, copy or addition that it can do without. Layouts are views of the variable,
/// and none repeats an element.
class Gradient {
 public:
  explicit Gradient(const Variable& variable) : variable_(&variable) {}

  /// Terms will go straight into this contiguous tensor.
  void keep_in(Tensor destination, bool adds);

  bool exists() const { return values_.defined() || constant_; }
  /// Set if all elements are known to have this value.
  std::optional<double> constant() const { return constant_; }
  DType type() const { return destination_.defined() ? destination_.dtype() : variable_->type; }
  const Worker& worker() const { return variable_->worker; }
  bool is_whole(const Layout& layout) const { return layout.count() == variable_->count; }

  /// Empty if the term must go elsewhere, and then to `add`.
  std::optional<Room> room_for(const Layout& layout, bool can_add);
  void add(const Layout& layout, Tensor term);
  /// Takes a first term that is this number in every element, with no op. False if there are
  /// others, if the view is not the whole variable once, or if there is a destination.
  bool try_set(const Layout& view, double constant);
  /// A term that is this number throughout, on its worker and in its type.
  Tensor filled(const Shape& shape, double constant) const;

  /// It may share memory with other gradients, so it must not be written.
  Tensor read(const Layout& layout);
  void zero(const Layout& layout);
  void reset();
  /// A contiguous tensor that nothing else shares.
  Tensor finish(const Shape& shape);

 private:
  Tensor view(const Layout& layout) const;
  Tensor new_values() const;
  /// Makes the elements that no term has reached zeros.
  void complete();
  void own();

  const Variable* variable_;
  Tensor destination_;
  /// In the order of the variable's elements, under any shape and strides.
  Tensor values_;
  std::optional<double> constant_;
  /// It is contiguous, and may be written.
  bool is_owned_ = false;
  /// If there are any, only these hold values.
  std::vector<Layout> parts_;
  Index elements_in_parts_ = 0;
};

}  // namespace troupe::detail
