// Putting a saved state back, on any layout.
#pragma once

#include <set>

#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// Gives the values of a weight, a rule's state or a buffer, by its array's name.
using ArraySource = std::function<HostArray(const std::string& name)>;

/// A saved state that has been found to fit.
class Restoration {
 public:
  /// Throws if it does not fit. It changes nothing, and reads none of the large arrays.
  Restoration(const NamedArrays& state, std::span<const ModelPart> parts);

  bool lacks_frozen_weights() const { return !left_out_.empty(); }
  /// Throws unless those that it lacks have these `frozen_checksums`.
  void compare_frozen(const std::map<std::string, std::int64_t>& sums) const;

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
  void take_array(const NamedArrays& state, const std::string& name, const FlatIndex::Entry& entry);
  void compare_settings(const NamedArrays& state, const Settings& settings);
  void compare(const std::string& what, double saved, double now);

  std::span<const ModelPart> parts_;
  std::int64_t steps_ = 0, skipped_steps_ = 0;
  std::vector<std::int64_t> generators_;
  /// For each array that it takes, the saved one that fills it. State that is missing becomes
  /// zeros.
  std::map<std::string, std::string> loads_;
  /// By parameter: those that were frozen, and the checksums of those that were not saved.
  std::set<std::string> were_frozen_;
  std::map<std::string, std::int64_t> left_out_;
  /// By parameter.
  std::map<std::string, std::int64_t> missed_steps_;
  std::optional<double> saved_weight_decay_;
  std::vector<std::string> differences_;
};

}  // namespace troupe::detail
