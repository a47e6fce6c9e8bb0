// What other losses build on.
#pragma once

#include <troupe/ops/nn.hpp>

namespace troupe::detail {

/// It looks only at `scale` and `ignore`, and tells no trainer.
CrossEntropy plain_cross_entropy(const Tensor& logits, const Tensor& labels,
                                 const CrossEntropyOptions& options, const Into& loss,
                                 const Into& gradient);
/// In a trainer's step, tells it what the mean divides by, unless all rows count alike.
void note_uneven_loss(const Tensor& loss, const Tensor& labels, const CrossEntropyOptions& options);

}  // namespace troupe::detail
