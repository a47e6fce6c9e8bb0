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

/// Throws unless it is from 0 to before `end`.
void check_range(const char* who, const char* name, double value, double end);

/// Its name and its settings.
std::string describe_rule(const UpdateRule& rule);

struct Treatment {
  double weight_decay = 0;
  double rate_factor = 1;
  bool frozen = false;
  /// Among `Settings::rules`.
  std::size_t rule = 0;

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
  /// Whether each step has to call one of the rules.
  bool has_changing_rule() const;
  /// The optimiser's options by name, in the order in which a saved state has them.
  std::vector<std::pair<std::string, double>> numbers() const;
  /// The first rule and the average.
  std::string description() const;
  void check_rate(double rate) const;

  const char* who;
  /// That of the options, and then those of the groups that have one.
  std::vector<UpdateRule> rules;
  DType compute;
  std::optional<double> clip_norm, average_decay;

 private:
  /// By group.
  std::vector<Treatment> treatments_;
  /// The number of the first group that names each, if any does.
  std::map<std::string, std::size_t> group_numbers_;
};

}  // namespace troupe::detail
