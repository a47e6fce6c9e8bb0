// A stand-in's storage is never allocated, since no command names it.
#include "api/ops/narrowed.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <troupe/ops/elementwise.hpp>
#include <troupe/ops/float8.hpp>
#include <troupe/ops/reduce.hpp>

#include "api/send/call.hpp"

namespace troupe::detail {
namespace {

// Below e4m3's least normal value, 2^-6, the steps no longer shrink. Until half of a bell curve is
// there, that adds less error than the usual rounding.
bool keeps_its_digits(const Tensor& tensor, float scale) {
  const Tensor sizes = abs(tensor);
  const Tensor spare = sum(sizes > 0) - (2 * sum(sizes >= scale * 0x1p-6));
  return spare.item<Index>().get() <= 0;
}

}  // namespace

bool try_narrowing(const std::vector<Tensor*>& tensors) {
  const Tensor first = *tensors.at(0);
  const auto count =
      static_cast<Index>(Handles::of(first).storage->spec.bytes / size_of(first.dtype()));
  // Rows of this length suit the kernels.
  const Index columns = std::gcd(count, 4096);
  const auto [values, scale] =
      quantize(view_of(first, Layout::row_major({count / columns, columns})));
  const float factor = scale.item<float>().get();
  if (!std::isfinite(factor) || !std::ranges::all_of(tensors, [&](const Tensor* each) {
        return keeps_its_digits(*each, factor);
      }))
    return false;
  const Tensor stand_in = Call("quantize", {&first}).make({count}, first.dtype());
  Handles::of(stand_in).storage->narrowed =
      std::make_unique<const Narrowed>(Narrowed{values, factor});
  for (Tensor* tensor : tensors) *tensor = view_of(stand_in, layout_of(*tensor));
  return true;
}

}  // namespace troupe::detail
