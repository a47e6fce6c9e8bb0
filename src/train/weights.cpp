// Weights and metrics, by name.
#include <troupe/weights.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe {

Weights::Weights(NamedTensors tensors)
    : tensors_(std::make_shared<const NamedTensors>(std::move(tensors))) {}

const Tensor& Weights::operator[](std::string_view name) const {
  detail::require_of("Weights", tensors_ != nullptr, "it has been moved from");
  const std::string whole = prefix_ + std::string(name);
  const auto found = tensors_->find(whole);
  detail::require_of("Weights", found != tensors_->end(), "there is no weight or buffer named {}",
                     whole);
  return found->second;
}

bool Weights::contains(std::string_view name) const {
  detail::require_of("Weights", tensors_ != nullptr, "it has been moved from");
  return tensors_->contains(prefix_ + std::string(name));
}

Weights Weights::within(std::string_view prefix) const {
  Weights part = *this;
  part.prefix_ += prefix;
  return part;
}

Weights Weights::to(const Worker& worker) const {
  NamedTensors moved;
  for (const auto& [name, tensor] : all())
    moved[prefix_ + name] =
        !tensor.is_on_group() && tensor.worker() == worker ? tensor : tensor.to(worker);
  return Weights(std::move(moved)).within(prefix_);
}

NamedTensors Weights::all() const {
  detail::require_of("Weights", tensors_ != nullptr, "it has been moved from");
  NamedTensors found;
  for (auto at = tensors_->lower_bound(prefix_);
       at != tensors_->end() && at->first.starts_with(prefix_); ++at)
    found[at->first.substr(prefix_.size())] = at->second;
  return found;
}

Losses Losses::with(const std::string& name, Metric metric) const {
  Losses more = *this;
  detail::require_of("Losses", more.metrics.emplace(name, std::move(metric)).second,
                     "two metrics are named {}", name);
  return more;
}

}  // namespace troupe
