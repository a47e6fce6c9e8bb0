// The host's kernels. Each runs to the end on the calling thread.
#pragma once

#include <span>
#include <vector>

#include "core/region.hpp"
#include "kernels/map_plan.hpp"

namespace troupe::detail {

void run_on_host(const Op& op, std::span<const View> views, Flag* flag);

/// While it lives, OpenBLAS works on the calling thread alone. Its own threads spin, and with
/// several workers calling it they take the cores from those that have work. The setting is the
/// process's, so it is left alone if the user has chosen one in the environment.
class SerialBlas {
 public:
  SerialBlas();
  SerialBlas(const SerialBlas&) = delete;
  SerialBlas& operator=(const SerialBlas&) = delete;
  ~SerialBlas();

 private:
  int previous_ = 0;
};

void map_on_host(const kernels::MapPlan& plan);
void fused_on_host(const op::Fused& fused, const kernels::FusedPlan& plan);
void region_on_host(const op::Region& region, std::span<const View> places,
                    const Generator& generator);
void reduce_on_host(const op::Reduce& reduce, std::span<const View> views);
void matmul_on_host(const op::Matmul& matmul, std::span<const View> views);
/// False where the portable kernel is faster.
bool try_convolve_on_host(const op::Convolve& convolve, std::span<const View> views);

/// The view itself, or if it has a half type, a copy in f32 that lives in `storage`.
View widened(const View& view, std::vector<float>& storage, bool with_values = true);

}  // namespace troupe::detail
