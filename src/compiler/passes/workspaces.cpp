// cuDNN's backward pass is fastest in one call, which needs room for every score. cuBLASLt cuts a
// weight's gradient into parts, and needs room for those. By then, much of what the program needs
// at its peak is dead, so they can have that.
#include "compiler/memory/lifetimes.hpp"
#include "compiler/passes/passes.hpp"
#include "device/cudnn_attention.hpp"
#include "device/device.hpp"

namespace troupe::detail {
namespace {

// A causal model may be given any number of lengths, padded at the right. Any other model would
// have to say where its padding starts.
bool affords_any_length(const op::AttentionMask& mask, const CompileOptions& options) {
  return options.is_frozen || !mask.causal;
}

std::size_t plan_attention(Node& node, std::size_t dead_bytes, const CompileOptions& options) {
  if (auto* attention = std::get_if<op::Attention>(&node.op))
    attention->plans_any_length = affords_any_length(attention->mask, options);
  auto* grad = std::get_if<op::AttentionGrad>(&node.op);
  if (grad == nullptr) return 0;
  grad->plans_any_length = affords_any_length(grad->mask, options);
  const auto own = named(*grad, node.operands).forward;
  const Shape &q = own.q.layout.shape, &k = own.k.layout.shape;
  if (!suits_cudnn(grad->mask, grad->plans_any_length, own.q.type, q, k) ||
      (options.has_hopper_kernels && suits_hopper_backward(q)))
    return 0;
  const std::optional<CudnnCalls> calls =
      backward_calls(q, k, std::max(usual_attention_workspace, dead_bytes), options.sm_count);
  // With a little more, for what cuDNN aligns and counts.
  return calls ? calls->workspace + (calls->workspace / 256) + (64 << 10) : 0;
}

// Long sums with too few results to fill the GPU are cut up. Other products need next to nothing.
std::size_t plan_product(const Node& node, std::size_t dead_bytes, const CompileOptions& options) {
  constexpr Index results_of_an_sm = Index{128} * 256, least_cut = 4096;
  const auto* product = node.as<op::Matmul>();
  if (product == nullptr || dead_bytes < 4 * blas_workspace_bytes) return 0;
  const auto own = named(*product, node.operands);
  return own.a.layout.shape[2] >= least_cut &&
                 own.out.layout.count() < results_of_an_sm * options.sm_count
             ? blas_workspace_bytes
             : 0;
}

}  // namespace

void give_workspaces(Graph& graph, const CompileOptions& options) {
  if (!options.is_on_gpu) return;
  std::vector<Node> nodes = graph.nodes();
  const Lifetimes lifetimes(nodes, graph.recording(), {.expects_fusion = true});
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    Node& node = nodes[i];
    const std::size_t dead_bytes = lifetimes.most_live - lifetimes.live[i];
    std::size_t bytes = plan_product(node, dead_bytes, options);
    if (bytes == 0 && node.is_plain() && options.has_cudnn)
      bytes = plan_attention(node, dead_bytes, options);
    if (bytes == 0) continue;
    node.operands.push_back(
        graph.recording().make_temporary(node.worker, {static_cast<Index>(bytes)}, DType::u8));
    node.has_workspace = true;
  }
  graph.assign(std::move(nodes));
}

}  // namespace troupe::detail
