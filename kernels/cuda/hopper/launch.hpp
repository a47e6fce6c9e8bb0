// Attention and thin products on the instructions that only sm_90 has. Each function returns false
// for another GPU, and for tensors that bulk copies cannot read. They take f16 and bf16, and heads
// of up to 128.
#pragma once

#include <cuda.h>
#include <hopper_build.hpp>

#include "kernels/cuda/launch.hpp"
#include "kernels/portable/attention_grad.hpp"
#include "kernels/portable/paged.hpp"

namespace troupe::detail::kernels {

struct SpanList;

namespace hopper {

/// The build has them if it is for sm_90, and has found CUTLASS.
template <class T, int Size>
inline constexpr bool has_kernels =
    TROUPE_HAS_HOPPER != 0 && is_half<T> && (Size == 64 || Size == 128);

/// Of the current GPU.
bool is_present();
/// For bulk copies of a view of four axes, in boxes of this shape. What lies outside it reads as 0.
/// In a *swizzled* box a row has 128 bytes, whose packs are in the order that products need.
CUtensorMap map_of(const View& view, std::array<unsigned, 4> box, bool is_swizzled);

template <class T, int Size>
struct Kernels {
  static bool try_forward(Queue& queue, const AttentionOperands<T>& job, const ScoreRule<T>& rule,
                          const op::ViewsOf<op::Attention>& views);
  /// Those of q, k and v. It also writes the job's terms.
  static bool try_grads(Queue& queue, const AttentionGradOperands<T>& job,
                        const ScoreGradRule<T>& rule, const op::ViewsOf<op::AttentionGrad>& views);
  static bool try_runs(Queue& queue, const PagedHeads<T>& job, const SpanList& list,
                       const op::ViewsOf<op::PagedAttention>& views);
};

/// All its matrices have adjacent columns in whole aligned packs.
template <class T>
bool try_thin_tiles(Queue& queue, const op::ThinProducts& products,
                    const op::ViewsOf<op::ThinProducts>& views);

}  // namespace hopper
}  // namespace troupe::detail::kernels
