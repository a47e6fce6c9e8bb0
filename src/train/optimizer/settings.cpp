// The options' ranges, and matching names to groups.
#include "train/optimizer/settings.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "api/grad/pullback.hpp"
#include "train/names.hpp"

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
  TrainedTensors earlier;
  for (const std::vector<Parameter>* list : {&parameters, &buffers}) {
    for (const auto& [name, initial] : *list)
      require_of(who, initial.on_host() == nullptr,
                 "{} is in host memory, so it has no worker; upload it, or use a DataParallel",
                 name);
  }
  for (const auto& [name, initial] : parameters) {
    require_of(who, initial.defined() && is_floating(initial.dtype()),
               "the parameter {} needs floating values", name);
    require_of(who, names.insert(name).second, "two parameters are named {}", name);
    if (const std::string* other = earlier.name_of(initial)) {
      require_of(who, false,
                 "{} and {} start from one tensor, but would be trained apart; to tie "
                 "them, list it once and use that name for both, or else give one a clone",
                 *other, name);
    }
    earlier.add(initial, name);
  }
  for (const auto& [name, initial] : buffers) {
    require_of(who, initial.defined(), "the buffer {} has no tensor", name);
    require_of(who, names.insert(name).second, "the name of the buffer {} is taken", name);
  }
}

}  // namespace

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

  std::vector<std::string> listed;
  listed.reserve(parameters.size());
  for (const Parameter& parameter : parameters) listed.push_back(parameter.name);
  const NameIndex names(std::move(listed));
  std::vector<std::size_t> sizes(groups.size());
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const ParameterGroup& group = groups[number];
    check_range(who, "a group's weight_decay", group.weight_decay.value_or(0), 1e38);
    check_range(who, "a group's rate_factor", group.rate_factor, 1e38);
    std::set<std::size_t> named;
    for (const std::string& pattern : group.names) {
      const std::vector<std::size_t> found = names.matching(pattern);
      require_of(who, !found.empty(), "a group names {}, which matches no parameter", pattern);
      named.insert(found.begin(), found.end());
    }
    // An earlier group that lies within a frozen one is an exception to it. Any other is a mistake.
    std::map<std::size_t, std::pair<std::size_t, std::size_t>> count_and_example;
    for (const std::size_t position : named) {
      const std::size_t first = group_numbers_.emplace(names[position], number).first->second;
      ++sizes[number];
      if (!group.frozen || groups[first].frozen) continue;
      ++count_and_example[first].first;
      count_and_example[first].second = position;
    }
    for (const auto& [first, shared] : count_and_example) {
      require_of(who, shared.first == sizes[first],
                 "{} is in a frozen group, but an earlier group would train it; list the frozen "
                 "group first, or give it a group of its own",
                 names[shared.second]);
    }
  }
}

Treatment Settings::usual() const {
  return {std::visit([](const auto& kind) { return kind.weight_decay; }, optimizer)};
}

Treatment Settings::treatment_of(const std::string& name) const {
  const auto number = group_numbers_.find(name);
  if (number == group_numbers_.end()) return usual();
  const ParameterGroup& group = groups[number->second];
  return {group.weight_decay.value_or(usual().weight_decay), group.rate_factor, group.frozen};
}

std::vector<const char*> Settings::moments() const {
  if (std::holds_alternative<Sgd>(optimizer)) return {"velocity"};
  return {"first_moment", "second_moment"};
}

std::vector<std::pair<const char*, double>> Settings::numbers() const {
  std::vector<std::pair<const char*, double>> all{{"weight_decay", usual().weight_decay},
                                                  {"clip_norm", clip_norm.value_or(INFINITY)}};
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) all.emplace_back("momentum", sgd->momentum);
  if (const auto* adam = std::get_if<AdamW>(&optimizer))
    all.insert(all.end(),
               {{"beta1", adam->beta1}, {"beta2", adam->beta2}, {"epsilon", adam->epsilon}});
  return all;
}

void Settings::check_rate(double rate) const {
  require_of(who, rate >= 0 && rate < 1e30, "the rate is {}; it must be finite, and not negative",
             rate);
}

}  // namespace troupe::detail
