// Checking an optimiser's options, and what they come to for each parameter.
#pragma once

#include <map>

#include <fmt/core.h>

#include <troupe/optimizer.hpp>

namespace troupe::detail {

template <class... Arguments>
void require_of(const char* who, bool holds, fmt::format_string<Arguments...> why,
                Arguments&&... arguments) {
  if (holds) return;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: {}", who, fmt::format(why, std::forward<Arguments>(arguments)...)));
}

struct Treatment {
  double weight_decay = 0;
  double rate_factor = 1;
  bool frozen = false;

  bool operator==(const Treatment&) const = default;
};

/// The options that hold for all parameters.
struct Settings {
  /// Throws unless the parameters and the options are sound. `who` is the class, for messages.
  Settings(const char* who, const std::vector<Parameter>& parameters,
           const OptimizerOptions& options);

  /// Of a parameter that is in no group.
  Treatment usual() const;
  Treatment treatment_of(const std::string& name) const;
  /// Their names in a saved state.
  std::vector<const char*> moments() const;
  /// The optimiser's options by name, in the order in which a saved state has them.
  std::vector<std::pair<const char*, double>> numbers() const;
  void check_rate(double rate) const;

  const char* who;
  std::variant<Sgd, AdamW> optimizer;
  DType compute;
  std::optional<double> clip_norm;
  std::vector<ParameterGroup> groups;

 private:
  /// The number of the first group that names each, if any does.
  std::map<std::string, std::size_t> group_numbers_;
};

}  // namespace troupe::detail
