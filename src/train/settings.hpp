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

/// Only `*` is special, since names such as "layers[0].weight" are common.
bool name_matches(std::string_view pattern, std::string_view name);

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
  void check_rate(double rate) const;

  const char* who;
  std::variant<Sgd, AdamW> optimizer;
  DType compute;
  std::optional<double> clip_norm;
  std::vector<ParameterGroup> groups;

 private:
  /// Each with the number of its group.
  std::map<std::string, std::size_t> plain_names_;
  std::vector<std::pair<std::string, std::size_t>> patterns_;
};

}  // namespace troupe::detail
