// What happens to a program between reading and running it, in this order.
#pragma once

#include "import/exported.hpp"

namespace troupe::detail {

/// Works out which steps are views. An op in place becomes a plain one where nothing would see the
/// write. It marks the values that the others write, and throws if one is a parameter.
void settle_writes(ExportedProgram& program);

/// Finds the makers of values. It sees only steps whose values are never written, so a rewrite may
/// read any of their operands later than they do.
class Makers {
 public:
  explicit Makers(const ExportedProgram& program);

  /// Null unless such a step of this op makes it.
  const ExportedStep* of(std::optional<ValueId> value, std::string_view op) const;
  /// An earlier value with the same shape and elements: it goes back through conversions to the
  /// same type, whole slices and the like. With `any_type`, also through those between floating
  /// types.
  std::optional<ValueId> origin(std::optional<ValueId> value, bool any_type = false) const;
  /// `of` the `origin` of a step's argument.
  const ExportedStep* behind(const ExportedStep* step, std::string_view argument,
                             std::string_view op, bool any_type = false) const;
  bool is_steady(const ExportedStep& step) const;
  const ExportedValue& operator[](std::optional<ValueId> value) const {
    return program_.values[value.value_or(0)];
  }

 private:
  bool changes_nothing(const ExportedStep& step, bool any_type) const;

  const ExportedProgram& program_;
  std::vector<const ExportedStep*> steps_;
};

/// Spelled-out RMS norms and rotary embeddings become troupe's ops, and key heads are not repeated.
void rewrite_layers(ExportedProgram& program);
/// Takes the parts that are all true out of attention's masks, and makes a causal part an option.
void rewrite_masks(ExportedProgram& program);

/// Stochastic depth divides Bernoulli draws by their mean. An evaluation puts that in their place.
void mark_dropped_paths(ExportedProgram& program);

void drop_unused_steps(ExportedProgram& program);

}  // namespace troupe::detail
