// The layouts that BLAS can take.
#pragma once

#include <algorithm>
#include <optional>

#include "core/layout.hpp"

namespace troupe::detail {

struct BlasMatrix {
  /// Rows are adjacent, rather than columns.
  bool transposed = false;
  Index leading = 0;
};

/// Describes the last two axes, if BLAS can.
inline std::optional<BlasMatrix> as_blas_matrix(const Layout& layout) {
  const int rows = layout.rank() - 2;
  const int columns = layout.rank() - 1;
  for (const bool transposed : {false, true}) {
    const int inner = transposed ? rows : columns;
    const int outer = transposed ? columns : rows;
    const Index length = std::max<Index>(layout.shape[inner], 1);
    const Index leading = layout.shape[outer] > 1 ? layout.strides[outer] : length;
    if ((length == 1 || layout.strides[inner] == 1) && leading >= length) {
      return BlasMatrix{transposed, leading};
    }
  }
  return std::nullopt;
}

/// For layouts that the API has already brought into such a form.
inline BlasMatrix blas_matrix(const Layout& layout) {
  return as_blas_matrix(layout).value_or(BlasMatrix{});
}

}  // namespace troupe::detail
