// Which attentions go to cuDNN, and in how many calls.
#include "device/cuda/cudnn.hpp"

#include <bit>

#include "device/library_call.hpp"
#include "kernels/portable/rows.hpp"

namespace troupe::detail {
namespace {

// Planning takes most of a second, and a plan serves one length. So other lengths, of which a
// program may have any number, go to troupe's own kernels.
constexpr Index token_multiple = 128;
// With fewer scores, cuDNN saves too little to be worth planning.
constexpr Index least_scores = Index{1} << 22;
constexpr std::size_t most_workspace = std::size_t{240} << 20;

const View& queries_of(const CudnnProblem& problem) {
  return problem.views[problem.views.size() - 3];
}

// Of a backward pass that repeats exactly. It stores each score's gradient, and widened gradients.
std::size_t workspace_of_key_head(const View& q, const View& k) {
  return q.size(2) / k.size(2) *
         ((2 * q.size(1) * k.size(1)) + (4 * (q.size(1) + k.size(1)) * (q.size(3) + 1)));
}

CudnnProblem part_of(const CudnnProblem& whole, Index batch, Index batches, Index key_head,
                     Index key_heads) {
  CudnnProblem part = whole;
  for (View& view : part.views) {
    const int heads = view.layout.rank() == 4 ? 2 : 1;
    const Index each = view.size(heads) / whole.views.back().size(2);
    view.data +=
        ((batch * view.stride(0)) + (key_head * each * view.stride(heads))) * size_of(view.type);
    view.layout.shape[0] = batches;
    view.layout.shape[heads] = key_heads * each;
    // These do not matter then, so more shapes can share a plan.
    if (batches == 1) view.layout.strides[0] = view.stride(1) * view.size(1);
  }
  return part;
}

}  // namespace

// Its kernels read the padding, so a NaN there would spoil results. They get no lengths.
bool CudnnAttention::suits(const op::AttentionMask& mask, std::span<const View> views,
                           const View& q, const View& k) const {
  if (!is_on_ || size_of(q.type) != 2 || mask.has_key_lengths || mask.has_query_lengths ||
      mask.has_starts)
    return false;
  return q.size(1) % token_multiple == 0 && k.size(1) % token_multiple == 0 &&
         (!mask.causal || q.size(1) <= k.size(1)) &&
         q.size(0) * q.size(2) >= divide_up(least_scores, q.size(1) * k.size(1)) &&
         q.size(3) <= 256 && std::ranges::all_of(views, [](const View& view) {
           return view.memory == Memory::device && !view.layout.repeats() &&
                  (view.layout.rank() == 3 || kernels::is_in_packs(view, 8));
         });
}

std::shared_ptr<const CudnnPlan> CudnnAttention::plan_for(const CudnnProblem& problem) {
  std::vector<Index> key{std::bit_cast<Index>(problem.scale), problem.causal ? 1 : 0,
                         static_cast<Index>(problem.views[0].type)};
  for (const View& view : problem.views) {
    for (int axis = 0; axis < view.layout.rank(); ++axis)
      key.insert(key.end(), {view.size(axis), view.stride(axis)});
  }
  if (const auto* known = plans_.find(key)) return *known;
  const SynchronizingCall may_wait;
  return plans_.insert(std::move(key), CudnnPlan::make(handle_, problem, most_workspace));
}

bool CudnnAttention::try_run(CudaQueue& queue, const CudnnProblem& whole, Share share) {
  const LibraryCall in_cudnn;
  std::vector<std::pair<CudnnProblem, std::shared_ptr<const CudnnPlan>>> calls;
  std::size_t workspace = 0;
  const Index batches = queries_of(whole).size(0);
  for (Index batch = 0; batch < batches; batch += share.batches) {
    for (Index head = 0; head < whole.views.back().size(2); head += share.key_heads) {
      CudnnProblem part =
          part_of(whole, batch, std::min(share.batches, batches - batch), head, share.key_heads);
      std::shared_ptr<const CudnnPlan> plan = plan_for(part);
      if (!plan) return false;
      workspace = std::max(workspace, plan->workspace_bytes());
      calls.emplace_back(std::move(part), std::move(plan));
    }
  }
  std::byte* space = queue.scratch(workspace);
  for (const auto& [part, plan] : calls) {
    plan->run(handle_, queue.stream(), part.views, space);
    queue.keep_for_work(plan);
  }
  return true;
}

bool CudnnAttention::try_forward(CudaQueue& queue, const op::Attention& attention,
                                 std::span<const View> views) {
  const View &q = views[2], &k = views[3];
  return suits(attention.mask, views, q, k) &&
         try_run(queue, {attention.scale, attention.mask.causal, {views.begin(), views.end()}},
                 {q.size(0), k.size(2)});
}

bool CudnnAttention::try_backward(CudaQueue& queue, const op::AttentionGrad& grad,
                                  std::span<const View> views) {
  const View &q = views[6], &k = views[7];
  if (!suits(grad.mask, views, q, k)) return false;
  const auto fitting = static_cast<Index>(most_workspace / workspace_of_key_head(q, k));
  Share share{1, std::min(fitting, k.size(2))};
  while (share.key_heads > 0 && k.size(2) % share.key_heads != 0) --share.key_heads;
  if (share.key_heads == k.size(2)) {
    share.batches = divide_up(q.size(0), divide_up(q.size(0), fitting / k.size(2)));
  } else if (share.key_heads * (q.size(2) / k.size(2)) * (k.size(1) / token_multiple) <
             queue.sm_count() * 3 / 4) {
    // Each call would leave too many SMs idle.
    return false;
  }
  return try_run(queue, {grad.scale, grad.mask.causal, {views.begin(), views.end()}}, share);
}

}  // namespace troupe::detail
