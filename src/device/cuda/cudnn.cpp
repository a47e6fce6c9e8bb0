// Keeping cuDNN's plans, and cutting an attention into calls.
#include "device/cuda/cudnn.hpp"

#include <bit>

#include "device/library_call.hpp"
#include "kernels/portable/rows.hpp"

namespace troupe::detail {
namespace {

const View& queries_of(const CudnnProblem& problem) {
  return problem.views[problem.views.size() - 3];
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

bool Cudnn::suits(const op::AttentionMask& mask, bool plans_any_length,
                  const op::ViewsOf<op::Attention>& forward, std::span<const View> views) const {
  return is_on_ &&
         suits_cudnn(mask, plans_any_length, forward.q.type, forward.q.layout.shape,
                     forward.k.layout.shape) &&
         std::ranges::all_of(views, [](const View& view) {
           return view.memory == Memory::device && !view.layout.repeats() &&
                  (view.layout.rank() == 3 || kernels::is_in_packs(view, 8));
         });
}

std::shared_ptr<const CudnnPlan> Cudnn::plan_for(const CudnnProblem& problem) {
  std::vector<Index> key{std::bit_cast<Index>(problem.scale), problem.causal ? 1 : 0,
                         static_cast<Index>(problem.views[0].type)};
  for (const View& view : problem.views) {
    for (int axis = 0; axis < view.layout.rank(); ++axis)
      key.insert(key.end(), {view.size(axis), view.stride(axis)});
  }
  if (const auto* known = plans_.find(key)) return *known;
  const SynchronizingCall may_wait;
  return plans_.insert(std::move(key), CudnnPlan::make(handle_, problem));
}

bool Cudnn::try_run(CudaQueue& queue, const CudnnProblem& whole, const CudnnCalls& share,
                    const View* lent) {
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
  const std::size_t given = lent != nullptr ? lent->layout.count() : 0;
  const std::size_t count =
      std::min({static_cast<std::size_t>(share.branches), calls.size(),
                std::max(given, usual_attention_workspace) / std::max<std::size_t>(workspace, 1)});
  if (count == 0) return false;
  std::byte* space =
      lent != nullptr && count * workspace <= given ? lent->data : queue.scratch(count * workspace);
  branches_.run(queue, count, [&](std::size_t branch, cudaStream_t stream) {
    for (std::size_t i = branch; i < calls.size(); i += count)
      calls[i].second->run(handle_, stream, calls[i].first.views, space + (branch * workspace));
  });
  for (const auto& [part, plan] : calls) queue.keep_for_work(plan);
  return true;
}

bool Cudnn::try_forward(CudaQueue& queue, const op::Attention& attention,
                        std::span<const View> views) {
  const auto own = named(attention, views);
  return suits(attention.mask, attention.plans_any_length, own, views) &&
         try_run(queue, {attention.scale, attention.mask.causal, {views.begin(), views.end()}},
                 {own.q.size(0), own.k.size(2)}, nullptr);
}

bool Cudnn::try_backward(CudaQueue& queue, const op::AttentionGrad& grad,
                         std::span<const View> views, const View* workspace) {
  const auto own = named(grad, views).forward;
  if (!suits(grad.mask, grad.plans_any_length, own, views) ||
      (has_hopper_kernels_ && suits_hopper_backward(own.q.layout.shape)))
    return false;
  const std::optional<CudnnCalls> share =
      backward_calls(own.q.layout.shape, own.k.layout.shape,
                     workspace != nullptr ? workspace->layout.count() : usual_attention_workspace,
                     queue.sm_count());
  return share && try_run(queue, {grad.scale, grad.mask.causal, {views.begin(), views.end()}},
                          *share, workspace);
}

std::shared_ptr<const CudnnPlan> Cudnn::plan_for(const op::Convolve& convolve,
                                                 std::span<const View> views) {
  // An attention's key has another length.
  std::vector<Index> key{convolve.result, convolve.tf32 ? 1 : 0, static_cast<Index>(views[0].type)};
  for (const auto& [stride, padding, dilation] : convolve.slides)
    key.insert(key.end(), {stride, padding, dilation});
  for (const View& view : views)
    key.insert(key.end(), view.layout.shape.begin(), view.layout.shape.end());
  if (const auto* known = plans_.find(key)) return *known;
  const SynchronizingCall may_wait;
  return plans_.insert(std::move(key), CudnnPlan::make(handle_, convolve, views));
}

// A plan takes its tensors to start on 16 bytes. Any that does not goes through scratch space, so
// the bits do not depend on addresses.
bool Cudnn::try_convolve(CudaQueue& queue, const op::Convolve& convolve,
                         std::span<const View> views) {
  // cuDNN's front end gives a convolution its factors as f32, and a kernel for f64 misreads those.
  if (!is_on_ || views[0].type == DType::f64) return false;
  const LibraryCall in_cudnn;
  const std::shared_ptr<const CudnnPlan> plan = plan_for(convolve, views);
  if (!plan) return false;
  const auto rounded = [](std::size_t bytes) { return (bytes + 255) / 256 * 256; };
  const auto bytes_of = [](const View& view) { return view.layout.count() * size_of(view.type); };
  std::array<std::optional<std::size_t>, 3> offsets;
  std::size_t bytes = rounded(plan->workspace_bytes() + 1);
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    if (reinterpret_cast<std::uintptr_t>(views[i].data) % kernels::pack_bytes != 0 ||
        views[i].memory != Memory::device)
      offsets[i] = std::exchange(bytes, bytes + rounded(bytes_of(views[i])));
  }
  std::byte* space = queue.scratch(bytes);
  const auto copy = [&](const View& to, const View& from) {
    if (to.data != from.data) launch_map(queue, kernels::plan_copy(std::array{to, from}));
  };
  std::array own{views[0], views[1], views[2]};
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (const std::optional<std::size_t> offset = offsets[i]) own[i].data = space + *offset;
    if (i != 0) copy(own[i], views[i]);
  }
  plan->run(handle_, queue.stream(), own, space);
  queue.keep_for_work(plan);
  copy(views[0], own[0]);
  return true;
}

}  // namespace troupe::detail
