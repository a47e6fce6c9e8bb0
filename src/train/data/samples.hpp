// Where a loader's samples come from: arrays, or a function.
#pragma once

#include <troupe/loader.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe::detail {

/// Also of positions, over all epochs.
inline constexpr std::int64_t most_samples = std::int64_t{1} << 62;
/// A list of that many takes a gibibyte.
inline constexpr std::int64_t most_listed_samples = std::int64_t{1} << 27;

struct Samples {
  /// Of a batch's tensors, with an axis for the rows.
  struct Form {
    Shape shape;
    DType type;
  };

  std::int64_t count;
  std::vector<Form> forms;
  /// Copies a sample to this row of each tensor's memory.
  std::function<void(std::int64_t sample, std::span<std::byte* const> to, std::int64_t row)> copy;
  /// See `SampleOrder`.
  bool lists_order;
  /// A hash of some of the values of arrays, to compare processes by.
  std::uint64_t fingerprint = 0;
  /// Throws if it finds that the values have changed. It may be empty.
  std::function<void()> check{};
};

std::string describe_sample(const std::vector<HostArray>& arrays);

Samples samples_in(std::vector<HostArray> arrays);
Samples samples_from(std::int64_t count, Loader::Source source);

/// Throws unless all have the same number of rows.
template <class Arrays>
std::int64_t common_rows(const char* name, const Arrays& arrays) {
  if (arrays.empty())
    throw Error(ErrorCode::invalid_argument, fmt::format("{}: there is no data", name));
  for (const auto& array : arrays) {
    if (array.shape().rank() > 0 && array.shape()[0] == arrays[0].shape()[0]) continue;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: all need one row for each sample, but the shapes are {} and {}",
                            name, to_string(arrays[0].shape()), to_string(array.shape())));
  }
  return arrays[0].shape()[0];
}

}  // namespace troupe::detail
