// The CUDA back end.
#include <limits>

#include "core/physical_memory.hpp"
#include "device/cuda/blas.hpp"
#include "device/cuda/communicator.hpp"
#include "device/cuda/compiled.hpp"
#include "device/cuda/dispatch.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/event.hpp"
#include "device/cuda/graph.hpp"
#include "device/cuda/share.hpp"
#include "device/platform.hpp"
#include "kernels/pack.hpp"

namespace troupe::detail {
namespace {

CudaQueue& own(DeviceStream& stream) { return static_cast<CudaQueue&>(stream); }

// A build for other GPUs should fail at the start, and not in some later op.
void require_kernel_code() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernels::some_vector_map()));
}

// CUDA loads a kernel at its first launch, and may wait for all running ones to do so. Timing
// decides which ops are fused, so no warm-up of the user's could be sure to load these.
void load_elementwise_kernels() {
  auto* const load = TROUPE_DRIVER(cuFuncLoad);
  for (const void* kernel : {kernels::some_vector_map(), kernels::some_strided_map(),
                             kernels::some_vector_fused(), kernels::some_strided_fused()}) {
    cudaFunction_t function = nullptr;
    check(cudaGetFuncBySymbol(&function, kernel));
    CUmodule file = nullptr;
    check(TROUPE_DRIVER(cuFuncGetModule)(&file, function));
    unsigned count = 0;
    check(TROUPE_DRIVER(cuModuleGetFunctionCount)(&count, file));
    std::vector<CUfunction> functions(count);
    check(TROUPE_DRIVER(cuModuleEnumerateFunctions)(functions.data(), count, file));
    for (CUfunction each : functions) check(load(each));
  }
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const Platform& platform, Owner owner, const Options& options)
      : Device(owner, platform.usable_from(owner.gpu)),
        sm_count_(platform.gpus[owner.gpu].properties.sm_count),
        total_memory_(platform.gpus[owner.gpu].properties.global_memory),
        blas_(options),
        cudnn_(options.cudnn && has_cudnn_for(platform.gpus[owner.gpu].properties),
               has_hopper_kernels_for(platform.gpus[owner.gpu].properties)),
        compiled_(options.compile, platform.gpus[owner.gpu].properties) {
    check(cudaSetDevice(platform.gpus[owner.gpu].ordinal));
    require_kernel_code();
    const auto gpus = static_cast<int>(platform.gpus.size());
    if (const auto sharing = static_cast<int>(divide_up(platform.workers - owner.gpu, gpus));
        options.split_sms && sharing > 1) {
      sm_count_ =
          share_.emplace(platform.gpus[owner.gpu].ordinal, owner.worker / gpus, sharing).sm_count();
      blas_.limit_to(sm_count_);
    }
    if (options.fuse) load_elementwise_kernels();
    tensor_cores_ = kernels::has_tensor_core_code();
    make_pool(platform.gpus[owner.gpu].ordinal);
    open_to_peers(platform);
    if (options.make_allocator) allocator_ = options.make_allocator(owner.worker);
  }

  // The allocator may need the share, which goes before the base class does.
  ~CudaDevice() override { allocator_.reset(); }

  void trim(std::span<DeviceStream* const> streams) override {
    const SynchronizingCall may_wait;
    // The pool releases only memory whose free the host has seen finish.
    for (DeviceStream* stream : streams) check(cudaStreamSynchronize(own(*stream).stream()));
    check(cudaMemPoolTrimTo(pool_.get(), 0));
  }

  MemoryInfo memory_info() const override {
    MemoryInfo info;
    check(cudaMemGetInfo(&info.free, &info.total));
    std::uint64_t reserved = 0;
    std::uint64_t used = 0;
    check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrReservedMemCurrent, &reserved));
    check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrUsedMemCurrent, &used));
    info.cached = reserved - used;
    info.peak_scratch = scratch_use_.peak;
    return info;
  }

  void reset_peak_scratch() override { scratch_use_.peak = scratch_use_.bytes; }

  std::uint64_t compiled_launches() const override { return compiled_.launches(); }

  void prepare(const op::Region& region, std::span<const View> views) override {
    compiled_.prepare({region, views, sm_count_});
  }

  CommunicatorId make_communicator_id() override { return make_nccl_id(); }

  std::unique_ptr<Communicator> connect(const Rendezvous& rendezvous,
                                        const GiveUp& give_up) override {
    return connect_nccl(owner(), rendezvous, give_up);
  }

 private:
  void make_pool(int ordinal) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, ordinal};
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties));
    pool_.reset(pool);
    std::uint64_t keep_everything = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything));
    // Or the pool would make one stream wait for another, only to reuse its memory.
    int no = 0;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &no));
  }

  // A pool grants access itself. `connect_cuda_gpus` has seen to memory from cudaMalloc.
  void open_to_peers(const Platform& platform) {
    for (int other = 0; platform.peer_access && other < std::ssize(platform.gpus); ++other) {
      const Gpu& peer = platform.gpus[other];
      if (other == owner().gpu || !peer.reaches[owner().gpu]) continue;
      const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, peer.ordinal},
                                     cudaMemAccessFlagsProtReadWrite};
      check(cudaMemPoolSetAccess(pool_.get(), &access, 1));
    }
  }

  std::unique_ptr<DeviceStream> do_make_stream(StreamKind kind) override {
    return std::make_unique<CudaStream>(owner(), kind, pool_.get(), sm_count_, scratch_use_);
  }

  std::unique_ptr<DeviceEvent> do_make_event(bool timed) override {
    return std::make_unique<CudaEvent>(owner(), timed);
  }

  void do_record(DeviceEvent& event, DeviceStream& stream) override {
    check(cudaEventRecord(raw(event), own(stream).stream()));
  }
  void do_wait(DeviceStream& stream, const DeviceEvent& event) override {
    check(cudaStreamWaitEvent(own(stream).stream(), raw(event), 0));
  }

  bool do_finished(const DeviceEvent& event) override { return has_passed(raw(event)); }

  double do_seconds_between(const DeviceEvent& start, const DeviceEvent& end) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, raw(start), raw(end)));
    return milliseconds / 1e3;
  }

  void* do_allocate(std::size_t bytes, Memory memory, DeviceStream& stream) override {
    // The driver would take a long time to find that out.
    if (bytes > (memory == Memory::pinned ? physical_memory() : total_memory_)) return nullptr;
    // Kernels read whole aligned words, which a memory checker would otherwise report.
    const std::size_t whole_words =
        (bytes + kernels::pack_bytes - 1) / kernels::pack_bytes * kernels::pack_bytes;
    void* data = nullptr;
    const cudaError_t status =
        memory == Memory::pinned
            ? cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped)
            : cudaMallocFromPoolAsync(&data, whole_words, pool_.get(), own(stream).stream());
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      return nullptr;
    }
    check(status);
    return data;
  }

  void do_free(const Block& block, DeviceStream& stream) override {
    check(block.memory == Memory::pinned ? cudaFreeHost(block.data)
                                         : cudaFreeAsync(block.data, own(stream).stream()));
  }
  bool has_ordered_pool() const override { return true; }

  void do_run(DeviceStream& stream, const Op& op, std::span<const View> views,
              const RunOptions& options) override {
    std::visit(CudaDispatch{own(stream), views, options, blas_, cudnn_, tensor_cores_}, op);
    own(stream).end_op();
  }

  void do_run_fused(DeviceStream& stream, const op::Fused& fused,
                    std::span<const View> views) override {
    const kernels::FusedPlan plan = kernels::plan_fused(views);
    if (!compiled_.try_launch(own(stream), fused, plan)) launch_fused(own(stream), fused, plan);
  }
  void do_run_region(DeviceStream& stream, const std::shared_ptr<const op::Region>& region,
                     std::span<const View> views, const Generator& generator) override {
    compiled_.launch(own(stream), RegionKernel(*region, views, sm_count_), generator);
    own(stream).end_op();
  }
  std::unique_ptr<DeviceGraph> do_capture(DeviceStream& stream, std::span<const NodeOrder> nodes,
                                          const DeviceGraph::Enqueue& enqueue,
                                          std::shared_ptr<void>& scratch) override {
    return capture_on_gpu(static_cast<CudaStream&>(stream), nodes, enqueue, scratch);
  }

  void do_enqueue(DeviceStream& stream, std::function<void()> function) override {
    own(stream).enqueue(std::move(function));
  }

  std::span<std::byte> do_scratch(DeviceStream& stream, std::size_t bytes) override {
    bytes = std::max(bytes, own(stream).usual_scratch());
    return {own(stream).scratch(bytes), bytes};
  }
  void* do_blas(DeviceStream& stream, int handle) override {
    return blas_.bind(handle, own(stream));
  }

  void do_end_op(DeviceStream& stream) override {
    check(cudaGetLastError());
    own(stream).end_op();
  }

  std::optional<SmShare> share_;
  int sm_count_;
  std::size_t total_memory_;
  bool tensor_cores_ = false;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  Blas blas_;
  Cudnn cudnn_;
  ScratchUse scratch_use_;
  CompiledKernels compiled_;
};

}  // namespace

bool has_cudnn_for(const DeviceProperties& gpu) {
  return cudnn_suits(gpu.compute_major, cudnn_version());
}

std::unique_ptr<Device> open_cuda_device(const Platform& platform, Owner owner,
                                         const Options& options) {
  return std::make_unique<CudaDevice>(platform, owner, options);
}

}  // namespace troupe::detail
