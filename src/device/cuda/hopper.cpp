// What the kernels for sm_90 need from the driver.
#include "device/cuda/driver.hpp"
#include "device/platform.hpp"
#include "kernels/cuda/hopper/launch.hpp"

namespace troupe::detail {

bool has_hopper_kernels_for(const DeviceProperties& gpu) {
  return kernels::hopper::has_kernels<Half, 64> && gpu.compute_major == 9;
}

}  // namespace troupe::detail

namespace troupe::detail::kernels::hopper {

bool is_present() {
  int gpu = 0, major = 0;
  check(cudaGetDevice(&gpu));
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu));
  return major == 9;
}

CUtensorMap map_of(const View& view, std::array<unsigned, 4> box, bool is_swizzled) {
  static auto* const encode = TROUPE_DRIVER(cuTensorMapEncodeTiled);
  // The driver lists the innermost axis first, and takes no stride for it.
  std::ranges::reverse(box);
  std::array<cuuint64_t, 4> sizes{}, strides{};
  const std::size_t size = size_of(view.type);
  for (int axis = 0; axis < 4; ++axis) {
    sizes.at(3 - axis) = view.size(axis);
    strides.at(3 - axis) = view.size(axis) > 1 ? view.stride(axis) * size : pack_bytes;
  }
  constexpr std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map{};
  check(encode(&map,
               size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
               : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                           : CU_TENSOR_MAP_DATA_TYPE_UINT32,
               sizes.size(), view.data, sizes.data(), &strides[1], box.data(), steps.data(),
               CU_TENSOR_MAP_INTERLEAVE_NONE,
               is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace troupe::detail::kernels::hopper
