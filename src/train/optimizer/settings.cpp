// The options' ranges, and matching names to groups.
#include "train/optimizer/settings.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/ranges.h>

#include "api/grad/pullback.hpp"
#include "train/names.hpp"
#include "train/optimizer/rule_call.hpp"

namespace troupe::detail {
namespace {

// The other arrays of a saved state start with these.
constexpr std::array taken_names{"weights", "buffers", "steps", "group",
                                 "rule",    "average", "frozen"};

UpdateRule checked_rule(const char* who, const OptimizerRule& given) {
  UpdateRule rule = std::visit(
      []<class Kind>(const Kind& kind) {
        if constexpr (std::is_same_v<Kind, UpdateRule>) {
          return kind;
        } else {
          return kind.rule();
        }
      },
      given);
  require_of(who, !rule.name.empty() && rule.update, "a rule needs a name and an update function");
  check_range(who, "weight_decay", rule.weight_decay.value_or(0), 1e38);
  std::set<std::string_view> names(taken_names.begin(), taken_names.end());
  for (const std::string& name : rule.state) {
    require_of(
        who, !name.empty() && name.find('.') == std::string::npos && names.insert(name).second,
        "{} has state named \"{}\"; give each a name of its own, with no dot, and none of {}",
        rule.name, name, fmt::join(taken_names, ", "));
  }
  return rule;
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
    require_of(who, !is_float8(initial.dtype()),
               "the buffer {} is {}, which cannot be compared or averaged; convert it with cast",
               name, to_string(initial.dtype()));
    require_of(who, names.insert(name).second, "the name of the buffer {} is taken", name);
  }
}

}  // namespace

void check_range(const char* who, const char* name, double value, double end) {
  require_of(who, value >= 0 && value < end, "{} is {}; use 0 or more, and less than {}", name,
             value, end);
}

std::string describe_rule(const UpdateRule& rule) {
  std::string text = rule.name;
  for (const auto& [name, value] : rule.settings) text += fmt::format(" {}={}", name, value);
  return text;
}

Settings::Settings(const char* who, const std::vector<Parameter>& parameters,
                   const OptimizerOptions& options)
    : who(who),
      rules{checked_rule(who, options.optimizer)},
      compute(options.compute),
      clip_norm(options.clip_norm),
      average_decay(options.average_decay) {
  const std::vector<ParameterGroup>& groups = options.groups;
  check_names(who, parameters, options.buffers);
  require_of(who, compute == DType::f32 || compute == DType::bf16,
             "the compute type must be f32 or bf16");
  require_of(who, clip_norm.value_or(1) > 0 && clip_norm.value_or(1) < 1e38,
             "clip_norm must be finite, and more than 0");
  check_range(who, "average_decay", average_decay.value_or(0), 1);

  std::vector<std::string> listed;
  listed.reserve(parameters.size());
  for (const Parameter& parameter : parameters) listed.push_back(parameter.name);
  const NameIndex names(std::move(listed));
  std::vector<std::size_t> sizes(groups.size());
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const ParameterGroup& group = groups[number];
    check_range(who, "a group's weight_decay", group.weight_decay.value_or(0), 1e38);
    check_range(who, "a group's rate_factor", group.rate_factor, 1e38);
    if (group.optimizer) rules.push_back(checked_rule(who, *group.optimizer));
    const std::size_t rule = group.optimizer ? rules.size() - 1 : 0;
    require_of(who, rules[rule].weight_decay || group.weight_decay.value_or(0) == 0,
               "a group has a weight_decay, but {} declares none, and so would ignore it",
               rules[rule].name);
    treatments_.push_back({group.weight_decay.value_or(rules[rule].weight_decay.value_or(0)),
                           group.rate_factor, group.frozen, rule});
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
    require_of(
        who,
        !group.optimizer || named.empty() ||
            std::ranges::any_of(
                named,
                [&](std::size_t position) { return group_numbers_.at(names[position]) == number; }),
        "earlier groups name all that the group with {} does; list it first", rules[rule].name);
  }
  rehearse_rules(*this, parameters);
}

Treatment Settings::usual() const { return {rules[0].weight_decay.value_or(0)}; }

Treatment Settings::treatment_of(const std::string& name) const {
  const auto number = group_numbers_.find(name);
  return number == group_numbers_.end() ? usual() : treatments_[number->second];
}

bool Settings::has_changing_rule() const {
  return !std::ranges::all_of(rules, &UpdateRule::is_fixed);
}

std::vector<std::pair<std::string, double>> Settings::numbers() const {
  std::vector<std::pair<std::string, double>> all{{"weight_decay", usual().weight_decay},
                                                  {"clip_norm", clip_norm.value_or(INFINITY)}};
  all.insert(all.end(), rules[0].settings.begin(), rules[0].settings.end());
  return all;
}

std::string Settings::description() const {
  return describe_rule(rules[0]) +
         (average_decay ? fmt::format(" with an average_decay of {}", *average_decay) : "");
}

void Settings::check_rate(double rate) const {
  require_of(who, rate >= 0 && rate < 1e30, "the rate is {}; it must be finite, and not negative",
             rate);
}

}  // namespace troupe::detail
