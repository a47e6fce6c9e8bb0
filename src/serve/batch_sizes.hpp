// The sizes that a server records its model for. A batch is padded to the next of them.
#pragma once

#include <vector>

#include <troupe/server.hpp>

namespace troupe::detail {

struct BatchSize {
  /// A token is a row.
  std::int64_t rows;
  /// How many there is room for. 0 for a model of rows.
  std::int64_t sequences;
};

class BatchSizes {
 public:
  BatchSizes(const ServerOptions& options, bool of_sequences);

  bool of_sequences() const { return all_[0].sequences != 0; }
  /// By falling rows, and then by rising sequences.
  const std::vector<BatchSize>& all() const { return all_; }
  /// The position there of the smallest that holds these. The options must allow such a batch.
  std::size_t fitting(std::int64_t rows, std::int64_t requests) const;
  std::int64_t padded(std::int64_t rows) const { return all_[fitting(rows, 1)].rows; }

 private:
  std::vector<BatchSize> all_;
};

}  // namespace troupe::detail
