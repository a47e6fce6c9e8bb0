// The options' ranges, and matching names to groups.
#include "train/settings.hpp"

#include <algorithm>
#include <set>

#include <fnmatch.h>

namespace troupe::detail {
namespace {

void check_range(const char* who, const char* name, double value, double end) {
  require_of(who, value >= 0 && value < end, "{} is {}; use 0 or more, and less than {}", name,
             value, end);
}

void check_names(const char* who, const std::vector<Parameter>& parameters,
                 const std::vector<Parameter>& buffers) {
  require_of(who, !parameters.empty(), "there are no parameters");
  std::set<std::string_view> names;
  for (const auto& [name, initial] : parameters) {
    require_of(who, initial.defined() && is_floating(initial.dtype()),
               "the parameter {} needs floating values", name);
    require_of(who, names.insert(name).second, "two parameters are named {}", name);
  }
  for (const auto& [name, initial] : buffers) {
    require_of(who, initial.defined(), "the buffer {} has no tensor", name);
    require_of(who, names.insert(name).second, "the name of the buffer {} is taken", name);
  }
}

}  // namespace

bool name_matches(std::string_view pattern, std::string_view name) {
  std::string escaped;
  for (const char letter : pattern) (letter == '*' ? escaped : escaped += '\\') += letter;
  return fnmatch(escaped.c_str(), std::string(name).c_str(), 0) == 0;
}

Settings::Settings(const char* who, const std::vector<Parameter>& parameters,
                   const OptimizerOptions& options)
    : who(who),
      optimizer(options.optimizer),
      compute(options.compute),
      clip_norm(options.clip_norm),
      groups(options.groups) {
  check_names(who, parameters, options.buffers);
  require_of(who, compute == DType::f32 || compute == DType::bf16,
             "the compute type must be f32 or bf16");
  require_of(who, clip_norm.value_or(1) > 0 && clip_norm.value_or(1) < 1e38,
             "clip_norm must be finite, and more than 0");
  check_range(who, "weight_decay", usual().weight_decay, 1e38);
  if (const auto* sgd = std::get_if<Sgd>(&optimizer))
    check_range(who, "momentum", sgd->momentum, 1);
  if (const auto* adam = std::get_if<AdamW>(&optimizer)) {
    check_range(who, "beta1", adam->beta1, 1);
    check_range(who, "beta2", adam->beta2, 1);
    check_range(who, "epsilon", adam->epsilon, 1e38);
  }

  std::set<std::string_view> names;
  for (const Parameter& parameter : parameters) names.insert(parameter.name);
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const ParameterGroup& group = groups[number];
    check_range(who, "a group's weight_decay", group.weight_decay.value_or(0), 1e38);
    check_range(who, "a group's rate_factor", group.rate_factor, 1e38);
    for (const std::string& pattern : group.names) {
      const bool is_pattern = pattern.find('*') != std::string::npos;
      require_of(who,
                 is_pattern ? std::ranges::any_of(
                                  names, [&](auto name) { return name_matches(pattern, name); })
                            : names.contains(pattern),
                 "a group names {}, which matches no parameter", pattern);
      is_pattern ? static_cast<void>(patterns_.emplace_back(pattern, number))
                 : static_cast<void>(plain_names_.emplace(pattern, number));
    }
  }
}

Treatment Settings::usual() const {
  return {std::visit([](const auto& kind) { return kind.weight_decay; }, optimizer)};
}

Treatment Settings::treatment_of(const std::string& name) const {
  const auto plain = plain_names_.find(name);
  std::size_t first = plain != plain_names_.end() ? plain->second : groups.size();
  for (const auto& [pattern, number] : patterns_) {
    if (number < first && name_matches(pattern, name)) first = number;
  }
  if (first == groups.size()) return usual();
  return {groups[first].weight_decay.value_or(usual().weight_decay), groups[first].rate_factor,
          groups[first].frozen};
}

std::vector<const char*> Settings::moments() const {
  if (std::holds_alternative<Sgd>(optimizer)) return {"velocity"};
  return {"first_moment", "second_moment"};
}

void Settings::check_rate(double rate) const {
  require_of(who, rate >= 0 && rate < 1e30, "the rate is {}; it must be finite, and not negative",
             rate);
}

}  // namespace troupe::detail
