// Writing the arrays, and checking them before any is loaded.
#include "train/saved_state.hpp"

#include <algorithm>

#include <fmt/format.h>

#include <troupe/troupe.hpp>

#include "core/warning.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_differences_told = 8;

/// As the array "optimizer" has them.
std::vector<std::pair<const char*, double>> numbers_of(const Settings& settings) {
  std::vector<std::pair<const char*, double>> numbers{
      {"weight_decay", settings.usual().weight_decay},
      {"clip_norm", settings.clip_norm.value_or(INFINITY)}};
  if (const auto* sgd = std::get_if<Sgd>(&settings.optimizer))
    numbers.emplace_back("momentum", sgd->momentum);
  if (const auto* adam = std::get_if<AdamW>(&settings.optimizer))
    numbers.insert(numbers.end(),
                   {{"beta1", adam->beta1}, {"beta2", adam->beta2}, {"epsilon", adam->epsilon}});
  return numbers;
}

std::string array_name(const Settings& settings, std::size_t column,
                       const FlatLayout::Entry& entry) {
  return (column == 0 ? "weights" : settings.moments()[column - 1]) + ('.' + entry.name);
}

Tensor kept_buffer(const ModelPart& part, const FlatLayout::Entry& entry) {
  return entry.view(part.copies[0].buffers.at(entry.type).kept);
}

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

std::int64_t saved_count(const NamedArrays& state, const char* name) {
  const std::int64_t count = saved_array(state, name, DType::i64, {}).values<std::int64_t>()[0];
  require_of("restore", count >= 0 && count < std::int64_t{1} << 62, "{} is {}", name, count);
  return count;
}

void require_as_many(const NamedArrays& state, const char* prefix, const char* kind,
                     std::size_t wanted) {
  const auto count = std::ranges::count_if(
      state, [&](const auto& entry) { return entry.first.starts_with(prefix); });
  require_of("restore", std::cmp_equal(count, wanted), "the state has {} {}, but the model has {}",
             count, kind, wanted);
}

}  // namespace

NamedArrays save_state(std::span<const ModelPart> parts) {
  const Settings& settings = parts[0].layout->settings;
  std::vector<double> numbers;
  for (const auto& [name, value] : numbers_of(settings)) numbers.push_back(value);
  NamedArrays state{{"optimizer", HostArray(numbers, {std::ssize(numbers)})}};
  const ModelState& first = parts[0].copies[0];
  std::vector<std::pair<std::string, Future<HostArray>>> downloads{
      {"steps", first.steps.download()}, {"skipped_steps", first.skipped_steps.download()}};
  for (const ModelPart& part : parts) {
    for (std::size_t column = 0; column <= first.moments.size(); ++column) {
      part.read(column, 0, [&](const FlatLayout::Entry& entry, const Tensor& values) {
        downloads.emplace_back(array_name(settings, column, entry), values.download());
      });
    }
    for (const FlatLayout::Entry& entry : part.layout->parameters) {
      const auto [weight_decay, rate_factor, frozen] = entry.treatment;
      if (entry.treatment != settings.usual())
        state["group." + entry.name] = {std::array{weight_decay, rate_factor, frozen ? 1.0 : 0.0},
                                        {3}};
    }
    for (const FlatLayout::Entry& entry : part.layout->buffers)
      downloads.emplace_back("buffers." + entry.name, kept_buffer(part, entry).download());
  }
  for (const auto& [name, values] : downloads) state[name] = values.get();
  return state;
}

HostArray generator_rows(const std::vector<Generator>& generators) {
  std::vector<std::int64_t> values;
  for (const auto& [seed, subsequence, offset] : generators) {
    for (const std::uint64_t value : {seed, subsequence, offset})
      values.push_back(static_cast<std::int64_t>(value));
  }
  return {values, {std::ssize(generators), 3}};
}

Restoration::Restoration(const NamedArrays& state, std::span<const ModelPart> parts)
    : parts_(parts),
      steps_(saved_count(state, "steps")),
      skipped_steps_(state.contains("skipped_steps") ? saved_count(state, "skipped_steps") : 0) {
  const auto rows = state.find("generators");
  const std::int64_t ranks =
      rows != state.end() ? std::max<std::int64_t>(rows->second.shape().count() / 3, 1) : 1;
  generators_ = saved_array(state, "generators", DType::i64, {ranks, 3}).to_vector<std::int64_t>();
  compare_settings(state, parts[0].layout->settings);

  std::size_t parameters = 0, buffers = 0;
  for (const ModelPart& part : parts) {
    for (const FlatLayout::Entry& entry : part.layout->parameters)
      take_parameter(state, part.layout->settings, entry);
    for (const FlatLayout::Entry& entry : part.layout->buffers)
      loads_["buffers." + entry.name] =
          saved_array(state, "buffers." + entry.name, entry.type, entry.shape);
    parameters += part.layout->parameters.size();
    buffers += part.layout->buffers.size();
  }
  require_as_many(state, "weights.", "parameters", parameters);
  require_as_many(state, "buffers.", "buffers", buffers);
}

// The first version of the format has no options.
void Restoration::compare_settings(const NamedArrays& state, const Settings& settings) {
  const auto numbers = numbers_of(settings);
  const auto saved = state.find("optimizer");
  // That of another optimiser is refused for its moments.
  if (saved == state.end() || saved->second.shape() != Shape{std::ssize(numbers)}) return;
  const std::span values =
      saved_array(state, "optimizer", DType::f64, saved->second.shape()).values<double>();
  for (std::size_t i = 0; i < numbers.size(); ++i)
    compare(numbers[i].first, values[i], numbers[i].second);
  saved_weight_decay_ = values[0];
}

void Restoration::take_parameter(const NamedArrays& state, const Settings& settings,
                                 const FlatLayout::Entry& entry) {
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

  const std::size_t moments = now.frozen || saved.frozen ? 0 : settings.moments().size();
  for (std::size_t column = 0; column <= moments; ++column) {
    const std::string name = array_name(settings, column, entry);
    loads_[name] = saved_array(state, name, DType::f32, entry.shape);
  }
}

void Restoration::compare(const std::string& what, double saved, double now) {
  if (saved != now) differences_.push_back(fmt::format("{} was {} and is {}", what, saved, now));
}

void Restoration::load() const {
  const auto fill = [&](const std::string& name, const Tensor& view) {
    const auto found = loads_.find(name);
    found != loads_.end() ? copy_(view, view.worker().upload(found->second)) : fill_(view, 0);
  };
  for (const ModelPart& part : parts_) {
    const ModelState& first = part.copies[0];
    for (std::size_t column = 0; column <= first.moments.size(); ++column) {
      part.write(column, [&](const FlatLayout::Entry& entry, const Tensor& view) {
        fill(array_name(part.layout->settings, column, entry), view);
      });
    }
    for (const FlatLayout::Entry& entry : part.layout->buffers)
      fill("buffers." + entry.name, kept_buffer(part, entry));
    fill_(first.steps, steps_);
    fill_(first.sealed_steps, steps_);
    fill_(first.skipped_steps, skipped_steps_);
    part.spread();
  }
  if (differences_.empty()) return;
  const std::size_t told = std::min(differences_.size(), most_differences_told);
  print_warning(
      fmt::format("restore: the state was saved with other options, so the run will differ: {}{}",
                  fmt::join(std::span(differences_).first(told), "; "),
                  told < differences_.size() ? "; and more" : ""));
}

Generator Restoration::generator_of(std::size_t rank) const {
  const bool known = 3 * rank < generators_.size();
  const auto field = [&](std::size_t i) {
    return static_cast<std::uint64_t>(generators_[(known ? 3 * rank : 0) + i]);
  };
  return {field(0), field(1) + (known ? 0 : rank), field(2)};
}

}  // namespace troupe::detail
