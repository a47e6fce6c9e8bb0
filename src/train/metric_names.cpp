// A process with no rows, or with no last stage, learns the names from the others.
#include "train/metric_names.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/troupe.hpp>

#include "api/groups/agreement.hpp"
#include "api/internal.hpp"
#include "core/digest.hpp"
#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {

std::int64_t MetricNames::tally_of(const std::string& name) {
  const auto known = std::ranges::find(names_, name);
  if (known != names_.end()) return 1 + (known - names_.begin());
  require_of(trainer_name, name != "loss",
             "a metric is named loss, as the model's own loss is; rename it");
  require_of(trainer_name, std::ssize(names_) < most_metrics, "with {}, there are over {} metrics",
             name, most_metrics);
  require_of(trainer_name, !is_closed,
             "the metric {} is new, but the processes agreed on the names in the first step; "
             "return it there too",
             name);
  names_.push_back(name);
  return std::ssize(names_);
}

// A hash and its negative, and then each name's length and letters.
bool MetricNames::agree(const Group& everyone) {
  const std::vector<std::string> found(names_.begin() + static_cast<std::ptrdiff_t>(agreed_),
                                       names_.end());
  names_.resize(agreed_);
  std::vector<std::int64_t> numbers;
  if (std::exchange(has_called_, false)) {
    for (const std::string& name : found) {
      numbers.push_back(std::ssize(name));
      numbers.insert(numbers.end(), name.begin(), name.end());
    }
    const auto hash = static_cast<std::int64_t>(checksum_of(std::as_bytes(std::span(numbers))) / 2);
    numbers.insert(numbers.begin(), {hash, -hash});
  }
  numbers = longest_in(trainer_name, everyone, numbers);
  if (numbers.empty()) return false;
  require_of(
      trainer_name, numbers[0] == -numbers[1],
      "the processes' models return different metrics; return the same in all. This one's are [{}]",
      fmt::join(found, ", "));
  for (auto at = numbers.begin() + 2; at != numbers.end(); at += 1 + *at)
    names_.emplace_back(at + 1, at + 1 + *at);
  agreed_ = names_.size();
  return true;
}

Future<MetricMeans> MetricNames::means(const Tensor& sums, bool with_loss) const {
  const Tensor tallies = reshape(slice(sums, 0, 0, header_size()), {-1, 2});
  const Tensor all = select(tallies, 1, 0) / select(tallies, 1, 1);
  const auto means = std::make_shared<MetricMeans>();
  // With no metric, it still shows a failure.
  const auto owner = std::make_shared<std::pair<std::shared_ptr<MetricMeans>, double>>(means, 0);
  std::vector<std::pair<Tensor, void*>> places{
      {select(all, 0, 0), with_loss ? &(*means)["loss"] : &owner->second}};
  for (const std::string& name : names_)
    places.emplace_back(select(all, 0, std::ssize(places)), &(*means)[name]);
  return make_future(download_all(places, owner), means);
}

}  // namespace troupe::detail
