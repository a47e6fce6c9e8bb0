// Which runs are worth compiling, one at a time and on another thread.
#include "device/cuda/compiled.hpp"

#include <utility>

namespace troupe::detail {

namespace {

using kernels::CompiledJob;

// Below this, a launch takes longer than walking the steps does.
constexpr Index least_elements = Index{1} << 18;

}  // namespace

CompiledKernels::CompiledKernels(Compilation when, const DeviceProperties& gpu,
                                 std::size_t capacity)
    : architecture_((10 * gpu.compute_major) + gpu.compute_minor),
      when_(can_compile(architecture_) ? when : Compilation::never),
      kernels_(capacity) {}

void CompiledKernels::collect() {
  const SynchronizingCall may_wait;
  const std::shared_ptr<Kernel> kernel = std::exchange(compiling_, nullptr);
  try {
    const std::vector<char> cubin = cubin_.get();
    cudaLibrary_t library = nullptr;
    check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    kernel->library.reset(library);
    check(cudaLibraryGetKernel(&kernel->handle, library, "fused"));
  } catch (const Error&) {
    kernel->failed = true;
    if (when_ == Compilation::at_once) throw;
  }
}

bool CompiledKernels::try_launch(CudaQueue& queue, const op::Fused& fused,
                                 const kernels::FusedPlan& plan) {
  if (when_ == Compilation::never || plan.count < least_elements) return false;
  const std::optional<KernelForm> form = KernelForm::of(fused, plan);
  if (!form) return false;
  if (compiling_ != nullptr &&
      cubin_.wait_for(std::chrono::seconds(0)) != std::future_status::timeout)
    collect();

  std::string key = form->key();
  const std::shared_ptr<Kernel>* known = kernels_.find(key);
  if (known == nullptr) {
    if (compiling_ != nullptr) {
      queue.provisional = true;
      return false;
    }
    const SynchronizingCall may_wait;
    // With no thread to be had, `collect` does the work.
    cubin_ = std::async(std::launch::async | std::launch::deferred, compile_kernel, form->source(),
                        architecture_);
    compiling_ = std::make_shared<Kernel>();
    known = &kernels_.insert(std::move(key), compiling_);
    if (when_ == Compilation::at_once) collect();
  }
  const std::shared_ptr<Kernel>& kernel = *known;
  if (kernel->handle == nullptr) {
    queue.provisional = !kernel->failed;
    return false;
  }

  CompiledJob job = form->job();
  void* argument = &job;
  const Index blocks = divide_up(job.packs, Index{CompiledJob::threads} * CompiledJob::packs_each);
  const SynchronizingCall first_launch(!std::exchange(kernel->launched, true));
  queue.launch(kernel->handle, {static_cast<unsigned>(blocks), CompiledJob::threads, 0, true},
               &argument);
  queue.keep_for_work(kernel);
  ++launches_;
  return true;
}

}  // namespace troupe::detail
