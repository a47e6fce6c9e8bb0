// Where each metric has its sum and its count in a header.
#pragma once

#include <troupe/collectives.hpp>
#include <troupe/weights.hpp>

namespace troupe::detail {

/// A header is a row of *tallies*, each a sum and a count. The first is the loss's, and the metrics
/// follow as they have turned up.
class MetricNames {
 public:
  static constexpr std::int64_t most_metrics = 60, largest_header = 2 * (1 + most_metrics);

  std::int64_t tally_of(const std::string& name);
  std::int64_t header_size() const { return 2 * (1 + std::ssize(names_)); }
  /// The model has returned in this process.
  void note_call() { has_called_ = true; }

  /// Every process calls it, and learns the names that those whose model has returned since the
  /// last time have found. It throws if they differ. False if no model has.
  bool agree(const Group& everyone);
  /// From then on, a new name is an error.
  bool is_closed = false;

  /// From the f64 sums of headers.
  Future<MetricMeans> means(const Tensor& sums, bool with_loss) const;

 private:
  std::vector<std::string> names_;
  /// So many are the same in every process.
  std::size_t agreed_ = 0;
  bool has_called_ = false;
};

}  // namespace troupe::detail
