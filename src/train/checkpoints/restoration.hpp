// Putting a saved state back, on any layout.
#pragma once

#include <set>

#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// Gives the values of a weight, a moment or a buffer, by its array's name.
using ArraySource = std::function<HostArray(const std::string& name)>;

/// A saved state that has been found to fit.
class Restoration {
 public:
  /// Throws if it does not fit. It changes nothing, and reads no weight, moment or buffer.
  Restoration(const NamedArrays& state, std::span<const ModelPart> parts);

  /// Overwrites what is `persistent` in every copy, and prints the warnings. If the source throws,
  /// it goes on with zeros, for the other processes' sake, and returns the exception.
  [[nodiscard]] std::exception_ptr load(const ArraySource& source) const;
  /// A rank that is new draws what no other does.
  Generator generator_of(std::size_t rank) const;
  std::int64_t skipped_steps() const { return skipped_steps_; }
  /// Some parameter has taken fewer steps than the optimiser.
  bool has_missed_steps() const;

 private:
  void take_parameter(const NamedArrays& state, const Settings& settings,
                      const FlatIndex::Entry& entry);
  void compare_settings(const NamedArrays& state, const Settings& settings);
  void compare(const std::string& what, double saved, double now);

  std::span<const ModelPart> parts_;
  std::int64_t steps_ = 0, skipped_steps_ = 0;
  std::vector<std::int64_t> generators_;
  /// The weights, buffers and moments that it takes. Moments that are missing become zeros.
  std::set<std::string> loads_;
  /// By parameter.
  std::map<std::string, std::int64_t> missed_steps_;
  std::optional<double> saved_weight_decay_;
  std::vector<std::string> differences_;
};

}  // namespace troupe::detail
