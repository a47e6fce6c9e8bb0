// The entry points of the CUDA kernels. Each enqueues on the given stream and returns.
#pragma once

#include <cstddef>
#include <span>

#include <cuda_runtime_api.h>

#include "core/fused.hpp"
#include "core/op.hpp"
#include "kernels/map_plan.hpp"

namespace troupe::detail::kernels {

struct Grid {
  unsigned blocks;
  int threads;
  std::size_t shared_bytes = 0;
  /// The kernel is a `cudaKernel_t`, rather than a function of this library.
  bool compiled = false;
};

/// What a block may have on the current GPU.
int most_shared_bytes();
/// The same, if so many are to share an SM. CUDA takes 1 KiB more for each.
inline Index shared_bytes_for_each(Index blocks) {
  return ((most_shared_bytes() + 1024) / blocks) - 1024;
}

/// Where kernels run: a stream, or a graph that is being built or updated.
class Queue {
 public:
  virtual void launch(const void* kernel, Grid grid, void** arguments) = 0;
  /// For a library's own launches. Null while a graph is updated, when those stay as they are.
  virtual cudaStream_t stream() const = 0;
  virtual int sm_count() const = 0;
  /// The stream's scratch space, at least this large. A second call may move it.
  virtual std::byte* scratch(std::size_t bytes) = 0;

 protected:
  ~Queue() = default;
};

void launch_map(Queue& queue, const MapPlan& plan);
/// These take the plans that they are fast for, and return false for the rest.
bool try_vector_map(Queue& queue, const MapPlan& plan);
bool try_transpose(Queue& queue, const MapPlan& copy);
bool try_vector_combine(Queue& queue, const op::Combine& combine, std::span<const View> views);
bool try_kernel_copy(Queue& queue, const View& to, const View& from, std::size_t bytes);

struct PeerExchange;
void launch_peer_exchange(Queue& queue, const PeerExchange& job);

void launch_fused(Queue& queue, const op::Fused& fused, const FusedPlan& plan);
bool try_vector_fused(Queue& queue, const op::Fused& fused, const FusedPlan& plan);

/// One kernel from each file of element-wise kernels, by which the others can be found.
const void* some_vector_map();
const void* some_strided_map();
const void* some_vector_fused();
const void* some_strided_fused();

/// Whether the current GPU's code has the instructions that the next five need.
bool has_tensor_core_code();
bool try_thin_product(Queue& queue, const op::Matmul& matmul, std::span<const View> views);
bool try_thin_products(Queue& queue, const op::ThinProducts& products, std::span<const View> views);
/// False for f64, and for heads of over 512 bytes.
bool try_paged_attention(Queue& queue, const op::PagedAttention& attention,
                         std::span<const View> views);
bool try_attention(Queue& queue, const op::Attention& attention, std::span<const View> views,
                   Flag* flag);
bool try_attention_grad(Queue& queue, const op::AttentionGrad& grad, std::span<const View> views,
                        Flag* flag);

/// An `op::Float8Cast`. False unless it is from e4m3 to a half type, in whole aligned packs.
bool try_widening(Queue& queue, std::span<const View> views);
/// False unless the rows are bf16, and whole aligned packs.
bool try_quantize(Queue& queue, const op::Quantize& quantize, std::span<const View> views);

void launch_reduce(Queue& queue, const op::Reduce& reduce, std::span<const View> views);
/// An `op::Cumsum` whose inner size is 1.
void launch_row_scan(Queue& queue, std::span<const View> views);
/// False for a k of several thousand.
bool try_top_k(Queue& queue, std::span<const View> views);
/// An `op::ScatterRows` that adds. False unless both the table's rows and the indices are few.
bool try_small_table(Queue& queue, std::span<const View> views, Flag* flag);

/// The ops of portable/row_op.hpp. The three functions after it take the rows that they are faster
/// for.
using RowOp = std::variant<op::Softmax, op::SoftmaxGrad, op::CrossEntropy, op::Norm, op::NormGrad>;
void launch_row_op(Queue& queue, const RowOp& op, std::span<const View> views, Flag* flag);
bool try_softmax(Queue& queue, const op::Softmax& softmax, std::span<const View> views);
bool try_cross_entropy(Queue& queue, const op::CrossEntropy& options, std::span<const View> views,
                       Flag* flag);
bool try_norm_grad(Queue& queue, const op::NormGrad& norm, std::span<const View> views);

/// Pairs before and after they are sorted, and the room that this takes.
struct SortSpace {
  Index count = 0;
  std::uint64_t *keys = nullptr, *sorted_keys = nullptr;
  Index *values = nullptr, *sorted_values = nullptr;
  std::byte *spare = nullptr, *more = nullptr;
  std::size_t spare_bytes = 0;
};
SortSpace sort_space(Queue& queue, Index count, std::size_t more);
void launch_sort(Queue& queue, const SortSpace& space, int bits);

/// The ops that run as portable kernels on a GPU, always or where their own kernel declines. An op
/// that is listed here and has no portable kernel does not compile.
using PortableOp =
    std::variant<op::Attention, op::AttentionGrad, op::Rotary, op::Cumsum, op::GatherRows,
                 op::GatherAlong, op::ScatterRows, op::OneHot, op::ExpandFrames, op::TopK,
                 op::Arange, op::Random, op::Combine, op::LatchFailure, op::DecideStep, op::Pool,
                 op::StoreTokens, op::PagedAttention, op::ChooseTokens, op::Convolve, op::Resample,
                 op::Float8Cast, op::Quantize>;
void launch_portable(Queue& queue, const PortableOp& op, std::span<const View> views, Flag* flag);

}  // namespace troupe::detail::kernels
