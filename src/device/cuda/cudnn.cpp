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
constexpr std::size_t most_workspace = std::size_t{248} << 20;
// A call ends with its SMs half idle, unless others are there to fill them.
constexpr Index wanted_branches = 3, most_branches = 4;

const View& queries_of(const CudnnProblem& problem) {
  return problem.views[problem.views.size() - 3];
}

// Of a backward pass that repeats exactly. It stores each score's gradient, a sum for each query,
// and if heads share keys, the keys' gradients for each.
Index workspace_of_key_head(const View& q, const View& k) {
  const Index group = q.size(2) / k.size(2);
  return group *
         ((((2 * k.size(1)) + 16) * q.size(1)) + (group > 1 ? 4 * k.size(1) * k.size(3) : 0));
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
  workspace = (workspace + 1023) / 1024 * 1024;
  const std::size_t count = std::min({static_cast<std::size_t>(share.branches), calls.size(),
                                      most_workspace / std::max<std::size_t>(workspace, 1)});
  std::byte* space = queue.scratch(count * workspace);
  branches_.run(queue.stream(), count, [&](std::span<const cudaStream_t> streams) {
    for (std::size_t i = 0; i < calls.size(); ++i)
      calls[i].second->run(handle_, streams[i % count], calls[i].first.views,
                           space + (i % count * workspace));
  });
  for (const auto& [part, plan] : calls) queue.keep_for_work(plan);
  return true;
}

bool CudnnAttention::try_forward(CudaQueue& queue, const op::Attention& attention,
                                 std::span<const View> views) {
  const View &q = views[2], &k = views[3];
  return suits(attention.mask, views, q, k) &&
         try_run(queue, {attention.scale, attention.mask.causal, {views.begin(), views.end()}},
                 {q.size(0), k.size(2), 1});
}

bool CudnnAttention::try_backward(CudaQueue& queue, const op::AttentionGrad& grad,
                                  std::span<const View> views) {
  const View &q = views[6], &k = views[7];
  if (!suits(grad.mask, views, q, k)) return false;
  const Index heads = k.size(2), fitting = Index{most_workspace} / workspace_of_key_head(q, k);
  Share share{q.size(0), heads, 1};
  if (fitting < q.size(0) * heads) {
    // Only divisors, so that one plan serves all calls.
    const auto divisor_of = [](Index whole, Index most) {
      for (most = std::clamp<Index>(most, 1, whole); whole % most != 0;) --most;
      return most;
    };
    share = {divisor_of(q.size(0), fitting / wanted_branches / heads),
             divisor_of(heads, fitting / wanted_branches), 0};
    share.branches = std::min(most_branches, fitting / (share.batches * share.key_heads));
    // A block takes so many keys of one head. With too few at a time, troupe's own kernels are
    // faster.
    const Index blocks = share.branches * share.batches * share.key_heads * (q.size(2) / heads) *
                         (k.size(1) / token_multiple);
    if (blocks < queue.sm_count() * 3 / 2) return false;
  }
  return try_run(queue, {grad.scale, grad.mask.causal, {views.begin(), views.end()}}, share);
}

}  // namespace troupe::detail
