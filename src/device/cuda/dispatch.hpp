// Which kernel, or which library call, runs each built-in op on a GPU.
#pragma once

#include <bit>
#include <functional>

#include "device/cuda/blas.hpp"
#include "device/cuda/cudnn.hpp"
#include "device/epilogue.hpp"
#include "device/scaled_product.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {

/// A visitor for `Op`. An op that has no overload here, and is neither a `RowOp` nor a
/// `PortableOp`, does not compile.
struct CudaDispatch {
  static constexpr std::size_t small_bytes = std::size_t{128} << 10;

  void operator()(const op::Reduce& reduce) const { launch_reduce(queue, reduce, views); }

  void operator()(const op::Map& map) const {
    const View& out = views[0];
    const auto bits = std::bit_cast<Index>(map.constants[0]);
    const std::size_t bytes = out.layout.count() * size_of(out.type);
    const bool sets_bytes = map.formula == kernels::Formulas::id<kernels::formula::Identity>() &&
                            map.constant_mask == 1 && (bits == 0 || size_of(out.type) == 1) &&
                            out.memory == Memory::device && !out.lent && out.layout.contiguous();
    if (!sets_bytes || queue.in_graph() || (bytes > small_bytes && is_floating(out.type)))
      return launch_map(queue, kernels::plan_map(map, views));
    // That takes the host less than half as long as a launch.
    const SynchronizingCall first_fill(!std::exchange(queue.has_filled, true));
    check(cudaMemsetAsync(out.data, static_cast<std::uint8_t>(bits), bytes, queue.stream()));
  }

  void operator()(const op::Copy& /*copy*/) const {
    const kernels::MapPlan plan = kernels::plan_copy(views);
    // A copy between two pinned buffers would run on this thread, after waiting for the stream.
    const bool on_host = views[0].memory == Memory::pinned && views[1].memory == Memory::pinned;
    const std::size_t bytes = plan.count * size_of(plan.type);
    // In a graph, a small copy starts sooner as a kernel than on a copy engine.
    const bool small = queue.in_graph() && bytes <= small_bytes;
    if (is_plain_copy(plan) && small && try_kernel_copy(queue, views[0], views[1], bytes)) return;
    if (is_plain_copy(plan) && !on_host) {
      // The driver has kernels of its own for some copies.
      const SynchronizingCall first_copy(!std::exchange(queue.has_copied, true));
      check(
          cudaMemcpyAsync(views[0].data, views[1].data, bytes, cudaMemcpyDefault, queue.stream()));
    } else if (!try_transpose(queue, plan)) {
      launch_map(queue, plan);
    }
  }

  void operator()(const op::Matmul& matmul) const {
    if (has_tensor_cores && try_thin_product(queue, matmul, views)) return;
    if (!try_with_widened_weights(matmul)) blas.matmul(options, queue, matmul, views);
  }

  void operator()(const op::MergedMatmul& merged) const {
    if (try_with_widened_weights(merged)) return;
    if (blas.try_merged(options.blas_handle, queue, merged, views)) return;
    for_each_merged_op(merged, views, std::bind_front(&CudaDispatch::run_part, this));
  }
  void operator()(const op::ThinProducts& products) const {
    if (has_tensor_cores && try_thin_products(queue, products, views)) return;
    if (try_with_widened_weights(products, spare_bytes(products, views))) return;
    for_each_merged_op(products, views, queue.scratch(spare_bytes(products, views)),
                       std::bind_front(&CudaDispatch::run_part, this));
  }
  void operator()(const op::ScaledMatmul& product) const {
    if (blas.try_scaled(options.blas_handle, queue, product, views)) return;
    const WidenedProduct widened(product, views);
    widened.for_each_op(queue.scratch(widened.spare_bytes()),
                        std::bind_front(&CudaDispatch::run_part, this));
  }
  /// False if none is in 8 bits. The op itself uses the first `reserved` bytes of the scratch
  /// space.
  template <class Kind>
  bool try_with_widened_weights(const Kind& op, std::size_t reserved = 0) const {
    const WidenedWeights weights(views);
    const std::size_t bytes = weights.spare_bytes(),
                      first = spare_room(static_cast<Index>(reserved), DType::u8);
    if (bytes == 0) return false;
    run_part(op, weights.convert(queue.scratch(first + bytes) + first,
                                 std::bind_front(&CudaDispatch::run_part, this)));
    return true;
  }
  void run_part(const Op& part, std::span<const View> own) const {
    std::visit(CudaDispatch{queue, own, options, blas, cudnn, has_tensor_cores}, part);
  }

  void operator()(const op::Float8Cast& cast) const {
    if (!try_widening(queue, views)) (*this)(kernels::PortableOp(cast));
  }
  void operator()(const op::Quantize& quantize) const {
    if (!try_quantize(queue, quantize, views)) (*this)(kernels::PortableOp(quantize));
  }

  void operator()(const op::Combine& combine) const {
    if (!try_vector_combine(queue, combine, views)) launch_portable(queue, combine, views, nullptr);
  }

  void operator()(const op::Softmax& softmax) const {
    if (!try_softmax(queue, softmax, views)) (*this)(kernels::RowOp(softmax));
  }
  void operator()(const op::CrossEntropy& loss) const {
    if (!try_cross_entropy(queue, loss, views, options.flag)) (*this)(kernels::RowOp(loss));
  }
  void operator()(const op::NormGrad& norm) const {
    if (norm.only_rows || !try_norm_grad(queue, norm, views)) (*this)(kernels::RowOp(norm));
  }
  void operator()(const kernels::RowOp& op) const { launch_row_op(queue, op, views, options.flag); }

  void operator()(const op::Attention& attention) const {
    if (cudnn.try_forward(queue, attention, views)) return;
    if (!has_tensor_cores || !try_attention(queue, attention, views, options.flag))
      (*this)(kernels::PortableOp(attention));
  }
  void operator()(const op::AttentionGrad& grad) const {
    if (cudnn.try_backward(queue, grad, views, options.workspace)) return;
    if (!has_tensor_cores || !try_attention_grad(queue, grad, views, options.flag))
      (*this)(kernels::PortableOp(grad));
  }

  void operator()(const op::Convolve& convolve) const {
    if (!cudnn.try_convolve(queue, convolve, views)) (*this)(kernels::PortableOp(convolve));
  }

  void operator()(const op::PagedAttention& attention) const {
    if (!has_tensor_cores || !try_paged_attention(queue, attention, views))
      (*this)(kernels::PortableOp(attention));
  }

  void operator()(const op::Cumsum& cumsum) const {
    views[1].size(2) == 1 ? launch_row_scan(queue, views) : (*this)(kernels::PortableOp(cumsum));
  }
  void operator()(const op::TopK& top) const {
    if (!try_top_k(queue, views)) (*this)(kernels::PortableOp(top));
  }

  void operator()(const op::ScatterRows& scatter) const {
    if (!scatter.adds || !try_small_table(queue, views, options.flag))
      (*this)(kernels::PortableOp(scatter));
  }

  void operator()(const kernels::PortableOp& op) const {
    // These sort with CUB, whose first launches troupe cannot tell from later ones.
    const SynchronizingCall may_load(std::holds_alternative<op::TopK>(op) ||
                                     std::holds_alternative<op::ScatterRows>(op));
    launch_portable(queue, op, views, options.flag);
  }

  CudaQueue& queue;
  std::span<const View> views;
  const RunOptions& options;
  Blas& blas;
  Cudnn& cudnn;
  bool has_tensor_cores;
};

}  // namespace troupe::detail
