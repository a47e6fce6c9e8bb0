// The order of one epoch's samples.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <troupe/loader.hpp>

namespace troupe::detail {

/// A checkpoint holds only a seed and a position, so this must stay the same everywhere and for
/// good.
class SampleOrder {
 public:
  /// Without `listed`, it has another order, which takes no memory.
  SampleOrder(std::int64_t count, const LoaderOptions& options, std::uint64_t epoch, bool listed);

  std::int64_t operator[](std::int64_t position) const;

 private:
  std::uint64_t count_;
  bool shuffle_;
  std::vector<std::int64_t> list_;
  std::array<std::uint64_t, 6> keys_{};
};

}  // namespace troupe::detail
