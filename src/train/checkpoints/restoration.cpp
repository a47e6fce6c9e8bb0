// The arrays are checked before any is loaded, and then loaded one at a time.
#include "train/checkpoints/restoration.hpp"

#include <algorithm>

#include <fmt/format.h>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"
#include "core/warning.hpp"
#include "train/checkpoints/state_reader.hpp"
#include "train/optimizer/columns.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_differences_told = 8;

const HostArray& saved_array(const NamedArrays& state, const std::string& name, DType type,
                             const Shape& shape) {
  const auto found = state.find(name);
  require_of("restore", found != state.end(),
             "{} is missing; the state is of another model or optimiser", name);
  const HostArray& array = found->second;
  require_of("restore", array.dtype() == type && array.shape() == shape,
             "{} is {}{}, but must be {}{}", name, to_string(array.dtype()),
             to_string(array.shape()), to_string(type), to_string(shape));
  return array;
}

std::int64_t saved_count(const NamedArrays& state, const std::string& name) {
  const std::int64_t count = saved_array(state, name, DType::i64, {}).values<std::int64_t>()[0];
  require_of("restore", count >= 0 && count < std::int64_t{1} << 62, "{} is {}", name, count);
  return count;
}

std::size_t count_of(const NamedArrays& state, const char* prefix) {
  return std::ranges::count_if(state,
                               [&](const auto& entry) { return entry.first.starts_with(prefix); });
}

void require_as_many(std::size_t count, const char* kind, std::size_t wanted) {
  require_of("restore", count == wanted, "the state has {} {}, but the model has {}", count, kind,
             wanted);
}

// Empty if there is none.
std::string saved_text(const NamedArrays& state, const std::string& name) {
  const auto found = state.find(name);
  if (found == state.end()) return {};
  const std::span bytes = found->second.bytes();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

Restoration::Restoration(const NamedArrays& state, std::span<const ModelPart> parts)
    : parts_(parts),
      steps_(saved_count(state, "steps")),
      skipped_steps_(state.contains("skipped_steps") ? saved_count(state, "skipped_steps") : 0) {
  const auto rows = state.find("generators");
  const std::int64_t ranks =
      rows != state.end() ? std::max<std::int64_t>(rows->second.shape().count() / 3, 1) : 1;
  generators_ = saved_array(state, "generators", DType::i64, {ranks, 3}).to_vector<std::int64_t>();
  compare_settings(state, parts[0].index->settings);

  std::size_t parameters = 0, buffers = 0, frozen = 0;
  for (const ModelPart& part : parts) {
    if (part.index->tensor_rank != 0) continue;
    for (const FlatIndex::Entry& entry : part.index->parameters)
      take_parameter(state, part.index->settings, entry);
    part.index->for_each_array(std::bind_front(&Restoration::take_array, this, std::cref(state)));
    for (const FlatIndex::Entry& entry : part.index->buffers) {
      const std::string name = "buffers." + entry.name;
      saved_array(state, loads_[name] = name, entry.type, entry.whole_shape());
    }
    frozen += std::ranges::count_if(part.index->parameters,
                                    [](const auto& each) { return each.treatment.frozen; });
    parameters += part.index->parameters.size();
    buffers += part.index->buffers.size();
  }
  require_as_many(count_of(state, "weights.") + count_of(state, "frozen."), "parameters",
                  parameters);
  require_as_many(count_of(state, "buffers."), "buffers", buffers);
  require_of("restore", left_out_.empty() || left_out_.size() == frozen,
             "it lacks the frozen weights, so the same ones must be frozen here");
}

// The first version of the format has no options.
void Restoration::compare_settings(const NamedArrays& state, const Settings& settings) {
  const auto numbers = settings.numbers();
  if (state.contains("compute_bits") &&
      saved_count(state, "compute_bits") != bits_of(settings.compute)) {
    differences_.push_back(fmt::format("compute was {} and is {}",
                                       settings.compute == DType::f32 ? "bf16" : "f32",
                                       to_string(settings.compute)));
  }
  const auto saved = state.find("optimizer");
  if (saved != state.end() && saved->second.shape() == Shape{std::ssize(numbers)}) {
    const std::span values =
        saved_array(state, "optimizer", DType::f64, saved->second.shape()).values<double>();
    for (std::size_t i = 0; i < numbers.size(); ++i)
      compare(numbers[i].first, values[i], numbers[i].second);
    saved_weight_decay_ = values[0];
  }
  // Before version 3 there was no average, and the moments show which of two rules it was.
  std::string rule = saved_text(state, "rule");
  if (rule.empty()) rule = count_of(state, "velocity.") != 0 ? "Sgd" : "AdamW";
  const std::string wanted = state.contains("rule") || settings.average_decay
                                 ? settings.description()
                                 : settings.rules[0].name;
  if (rule != wanted)
    differences_.push_back(fmt::format("the optimiser was {} and is {}", rule, wanted));
}

void Restoration::take_parameter(const NamedArrays& state, const Settings& settings,
                                 const FlatIndex::Entry& entry) {
  Treatment saved{saved_weight_decay_.value_or(settings.usual().weight_decay)};
  const bool had_group = state.contains("group." + entry.name);
  if (had_group) {
    const std::span values =
        saved_array(state, "group." + entry.name, DType::f64, {3}).values<double>();
    saved = {values[0], values[1], values[2] != 0};
  }
  const Treatment& now = entry.treatment;
  if (saved.frozen != now.frozen) {
    differences_.push_back(fmt::format("{} was {}frozen", entry.name, saved.frozen ? "" : "not "));
  } else if (!now.frozen && (had_group || now != settings.usual())) {
    compare("the weight_decay of " + entry.name, saved.weight_decay, now.weight_decay);
    compare("the rate_factor of " + entry.name, saved.rate_factor, now.rate_factor);
  }

  const std::string rule = saved_text(state, "rule." + entry.name),
                    wanted = now.rule == 0 ? "" : describe_rule(settings.rules[now.rule]);
  if (!saved.frozen && !now.frozen && rule != wanted) {
    const char* usual = "the optimiser's own";
    differences_.push_back(fmt::format("the rule of {} was {} and is {}", entry.name,
                                       rule.empty() ? usual : rule,
                                       wanted.empty() ? usual : wanted));
  }
  if (saved.frozen) were_frozen_.insert(entry.name);

  // Before version 3, every step counted for every parameter that was not frozen.
  const std::string count = "steps." + entry.name;
  const std::int64_t steps = state.contains(count) ? saved_count(state, count)
                             : saved.frozen        ? 0
                                                   : steps_;
  require_of("restore", steps <= steps_, "{} is {}, of {} steps in all", count, steps, steps_);
  missed_steps_[entry.name] = now.frozen ? 0 : steps_ - steps;
}

void Restoration::take_array(const NamedArrays& state, const std::string& name,
                             const FlatIndex::Entry& entry) {
  const std::string weights = "weights." + entry.name, checksum = "frozen." + entry.name;
  if (name == weights && state.contains(checksum)) {
    require_of("restore", entry.treatment.frozen,
               "{} was frozen and left out, so it cannot be trained here; freeze it", entry.name);
    left_out_[entry.name] = saved_array(state, checksum, DType::i64, {}).values<std::int64_t>()[0];
    return;
  }
  const std::string& from = name.starts_with("average.") && !state.contains(name) ? weights : name;
  const bool was_frozen = were_frozen_.contains(entry.name);
  if (was_frozen && from != weights) return;
  const bool was_narrow =
      was_frozen && state.contains(from) && state.at(from).dtype() == DType::bf16;
  saved_array(state, loads_[name] = from, was_narrow ? DType::bf16 : DType::f32,
              entry.whole_shape());
}

void Restoration::compare_frozen(const std::map<std::string, std::int64_t>& sums) const {
  for (const auto& [name, sum] : left_out_) {
    require_of("restore", sums.at(name) == sum,
               "the frozen weight {} was left out, and had other values than it has here; start "
               "from the same weights",
               name);
  }
}

void Restoration::compare(const std::string& what, double saved, double now) {
  if (saved != now) differences_.push_back(fmt::format("{} was {} and is {}", what, saved, now));
}

std::exception_ptr Restoration::load(const ArraySource& source) const {
  std::exception_ptr failure;
  const auto fill = [&](const std::string& name, const FlatIndex::Entry& entry,
                        const Tensors& views) {
    if (!views[0].defined()) return;
    std::optional<HostArray> whole;
    try {
      if (loads_.contains(name) && !failure) whole = source(loads_.at(name));
    } catch (...) {
      failure = std::current_exception();
    }
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (!whole) {
        fill_(views[i], 0);
        continue;
      }
      HostArray part = part_of(*whole, entry.like, i);
      if (i + 1 == views.size()) whole.reset();
      copy_(views[i], upload_own(views[i].worker(), std::move(part)));
    }
  };
  for (const std::span<const ModelPart> stage : stages_of(parts_)) {
    const FlatIndex& index = *stage[0].index;
    for (std::size_t column = 0; column < index.columns.size(); ++column) {
      write_column(
          stage, column,
          [&](std::size_t parameter, const Tensors& views) {
            const FlatIndex::Entry& entry = index.parameters[parameter];
            fill(index.columns[column].name + '.' + entry.name, entry, views);
          },
          /*with_frozen=*/!lacks_frozen_weights());
    }
    for (std::size_t i = 0; i < index.buffers.size(); ++i)
      fill("buffers." + index.buffers[i].name, index.buffers[i], kept_buffer(stage, i));
  }
  for (const ModelPart& part : parts_) {
    if (part.copies.empty()) continue;
    const ModelState& first = part.copies[0];
    std::vector<std::int64_t> missed;
    for (const FlatIndex::Entry& entry : part.index->parameters)
      missed.push_back(missed_steps_.at(entry.name));
    copy_(first.missed_steps, first.worker.upload(missed, {std::ssize(missed)}));
    copy_(first.tallies,
          first.worker.upload(std::vector<std::int64_t>{steps_, skipped_steps_, 0}, {3}));
    fill_(first.unsealed_steps, 0);
    part.spread();
  }
  if (differences_.empty()) return failure;
  const std::size_t told = std::min(differences_.size(), most_differences_told);
  print_warning(
      fmt::format("restore: the state was saved with other options, so the run will differ: {}{}",
                  fmt::join(std::span(differences_).first(told), "; "),
                  told < differences_.size() ? "; and more" : ""));
  return failure;
}

bool Restoration::has_missed_steps() const {
  return std::ranges::any_of(missed_steps_, [](const auto& each) { return each.second != 0; });
}

Generator Restoration::generator_of(std::size_t rank) const {
  const bool known = 3 * rank < generators_.size();
  const auto field = [&](std::size_t i) {
    return static_cast<std::uint64_t>(generators_[(known ? 3 * rank : 0) + i]);
  };
  return {field(0), field(1) + (known ? 0 : rank), field(2)};
}

}  // namespace troupe::detail
