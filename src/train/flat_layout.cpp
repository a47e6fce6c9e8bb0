// Placing the parameters and the buffers, and taking their views.
#include "train/flat_layout.hpp"

#include <utility>

#include <troupe/ops/views.hpp>

namespace troupe::detail {
namespace {

void place_entry(FlatLayout::Entry& entry, std::int64_t& end) {
  constexpr std::int64_t chunk = FlatLayout::chunk;
  entry.offset = std::exchange(end, end + ((entry.shape.count() + chunk - 1) / chunk * chunk));
}

template <class Numbers>
std::optional<std::size_t> number_in(const Numbers& numbers, std::string_view name) {
  const auto found = numbers.find(name);
  return found != numbers.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

Tensor FlatLayout::Entry::view(const Tensor& flat) const {
  return reshape(slice(flat, 0, offset, offset + shape.count()), shape);
}

FlatLayout::FlatLayout(Settings settings, const std::vector<Parameter>& parameters,
                       const std::vector<Parameter>& buffers)
    : settings(std::move(settings)) {
  for (const auto& [name, initial] : parameters) {
    parameter_numbers_[name] = this->parameters.size();
    Entry& entry = this->parameters.emplace_back(
        Entry{name, initial.shape(), DType::f32, this->settings.treatment_of(name)});
    if (!entry.treatment.frozen) place_entry(entry, trained_end);
  }
  size = trained_end;
  for (Entry& entry : this->parameters) {
    if (entry.treatment.frozen) place_entry(entry, size);
  }
  for (const auto& [name, initial] : buffers) {
    buffer_numbers_[name] = this->buffers.size();
    place_entry(this->buffers.emplace_back(Entry{name, initial.shape(), initial.dtype()}),
                buffer_sizes[initial.dtype()]);
  }
}

Tensor FlatLayout::trained(const Tensor& flat) const {
  return reshape(slice(flat, 0, chunk, trained_end), {(trained_end / chunk) - 1, chunk});
}

std::optional<std::size_t> FlatLayout::find_parameter(std::string_view name) const {
  return number_in(parameter_numbers_, name);
}
std::optional<std::size_t> FlatLayout::find_buffer(std::string_view name) const {
  return number_in(buffer_numbers_, name);
}

}  // namespace troupe::detail
