// Each planted mistake is refused, and its legal twin is not: on a card, and on the fake.
#include "cuda/stand_in.hpp"

#include <cstring>

#include "cuda/kernels.hpp"
#include "cuda/raw_gpu.hpp"
#include "device/cuda/event.hpp"
#include "device/cuda/graph.hpp"
#include "device/cuda/share.hpp"

namespace troupe::test {
namespace {

/// GPUs 0 and 1 are peers, and so are 2 and 3.
class StandInRules : public StandInTest {
 protected:
  void SetUp() override {
    StandInTest::SetUp();
    if (!IsSkipped()) arrange(4, Peers::pairs);
  }
};

#define EXPECT_REFUSED(call, status) \
  EXPECT_EQ(call, status);           \
  EXPECT_EQ(refusals(), 1);          \
  static_cast<void>(cudaGetLastError())

cudaError_t try_square(const RawGpu& gpu, void* values) {
  square_on_gpu(gpu.stream(), static_cast<float*>(values), 1);
  const cudaError_t status = cudaGetLastError();
  return status != cudaSuccess ? status : cudaStreamSynchronize(gpu.stream());
}

cudaError_t try_add(const RawGpu& gpu, const Addition& addition) {
  add_on_gpu(gpu.stream(), addition);
  const cudaError_t status = cudaGetLastError();
  return status != cudaSuccess ? status : cudaStreamSynchronize(gpu.stream());
}

cudaError_t open_pool(cudaMemPool_t pool, int reader) {
  const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, reader},
                                 cudaMemAccessFlagsProtReadWrite};
  return cudaMemPoolSetAccess(pool, &access, 1);
}

int current_device() {
  int device = -1;
  detail::check(cudaGetDevice(&device));
  return device;
}

TEST_F(StandInRules, TheGpusSayWhatTheyAreAndHaveIdentitiesOfTheirOwn) {
  EXPECT_EQ(gpu_count(), 4);
  cudaDeviceProp first{}, last{};
  ASSERT_EQ(cudaGetDeviceProperties(&first, 0), cudaSuccess);
  ASSERT_EQ(cudaGetDeviceProperties(&last, 3), cudaSuccess);
  EXPECT_THAT(last.name, HasSubstr("stand-in"));
  EXPECT_NE(std::memcmp(&first.uuid, &last.uuid, sizeof(last.uuid)), 0);
  EXPECT_REFUSED(cudaSetDevice(4), cudaErrorInvalidDevice);
}

TEST_F(StandInRules, AKernelRunsOnlyOnTheCurrentGpusStreams) {
  const RawGpu first(0), second(1);
  EXPECT_REFUSED(try_square(first, first.data()), cudaErrorInvalidResourceHandle);
  first.select();
  EXPECT_EQ(try_square(first, first.data()), cudaSuccess);
}

TEST_F(StandInRules, AnEventIsRecordedAndTimedOnItsOwnGpuAndAwaitedOnAny) {
  const RawGpu first(0);
  const auto early = detail::make_cuda_event(/*timed=*/true);
  const RawGpu second(2);
  const auto late = detail::make_cuda_event(/*timed=*/true);
  EXPECT_REFUSED(cudaEventRecord(early.get(), second.stream()), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaEventRecord(early.get(), first.stream()), cudaSuccess);
  EXPECT_EQ(cudaStreamWaitEvent(second.stream(), early.get(), 0), cudaSuccess);
  EXPECT_EQ(cudaEventRecord(late.get(), second.stream()), cudaSuccess);
  EXPECT_EQ(cudaEventSynchronize(late.get()), cudaSuccess);
  float time = 0;
  EXPECT_REFUSED(cudaEventElapsedTime(&time, early.get(), late.get()),
                 cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaEventElapsedTime(&time, late.get(), late.get()), cudaSuccess);
}

TEST_F(StandInRules, AKernelNeedsPeerAccessInItsOwnDirectionAndACopyNeedsNone) {
  const RawGpu owner(0), reader(1);
  EXPECT_REFUSED(try_square(reader, owner.data() + 3), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaMemcpyAsync(reader.data(), owner.data(), 4, cudaMemcpyDefault, reader.stream()),
            cudaSuccess);
  EXPECT_REFUSED(cudaDeviceEnablePeerAccess(2, 0), cudaErrorPeerAccessUnsupported);
  EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaSuccess);
  EXPECT_EQ(try_square(reader, owner.data() + 3), cudaSuccess);
  owner.select();
  EXPECT_REFUSED(try_square(owner, reader.data()), cudaErrorIllegalAddress);
}

TEST_F(StandInRules, APoolsGrantAndADevicesGrantDoNotCoverEachOthersMemory) {
  const RawGpu owner(0), reader(1);
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, 0};
  cudaMemPool_t pool = nullptr;
  ASSERT_EQ(cudaMemPoolCreate(&pool, &properties), cudaSuccess);
  void* pooled = nullptr;
  ASSERT_EQ(cudaMallocFromPoolAsync(&pooled, 100, pool, owner.stream()), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(owner.stream()), cudaSuccess);

  ASSERT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaSuccess);
  EXPECT_REFUSED(try_square(reader, pooled), cudaErrorIllegalAddress);
  ASSERT_EQ(cudaDeviceDisablePeerAccess(0), cudaSuccess);
  EXPECT_REFUSED(open_pool(pool, 2), cudaErrorInvalidDevice);
  EXPECT_EQ(open_pool(pool, 1), cudaSuccess);
  EXPECT_EQ(try_square(reader, pooled), cudaSuccess);
  EXPECT_REFUSED(try_square(reader, owner.data()), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaFree(pooled), cudaSuccess);
  EXPECT_EQ(cudaMemPoolDestroy(pool), cudaSuccess);
}

TEST_F(StandInRules, MemoryBelongsToTheGpuThatAllocatedItLast) {
  for (const int ordinal : {0, 2}) {
    const RawGpu gpu(ordinal);
    cudaPointerAttributes attributes{};
    EXPECT_EQ(cudaPointerGetAttributes(&attributes, gpu.data() + 1), cudaSuccess);
    EXPECT_EQ(attributes.device, ordinal);
    EXPECT_EQ(try_square(gpu, gpu.data()), cudaSuccess);
  }
}

TEST_F(StandInRules, APeersPointerInAStructFaultsButNotOneThatIsLeftInPadding) {
  const RawGpu owner(0), reader(1);
  Addition padded{reader.data()};
  const float* stale = owner.data();
  std::memcpy(reinterpret_cast<std::byte*>(&padded) + offsetof(Addition, term),
              static_cast<const void*>(&stale), sizeof(stale));
  padded.term = 3;
  EXPECT_EQ(try_add(reader, padded), cudaSuccess);
  EXPECT_EQ(reader.first_value(), on_fake() ? 0 : 3);

  // On a card, the fault ends the process's use of CUDA.
  EXPECT_EXIT(std::_Exit(try_add(reader, {owner.data(), 1}) != cudaSuccess ? 0 : 1),
              testing::ExitedWithCode(0), "points into GPU 0's memory");
}

TEST_F(StandInRules, AGraphsKernelIsCheckedAtCaptureAndUpdateAndLaunchedFromAnyGpu) {
  const RawGpu other(0), gpu(1);
  const auto graph = detail::capture_stream(gpu.stream(), [&] {
    square_on_gpu(gpu.stream(), other.data(), 1);
    EXPECT_REFUSED(cudaGetLastError(), cudaErrorIllegalAddress);
    square_on_gpu(gpu.stream(), gpu.data(), 1);
  });
  const auto runnable = detail::instantiate(graph.get());
  cudaGraphNode_t node = nullptr;
  std::size_t count = 1;
  ASSERT_EQ(cudaGraphGetNodes(graph.get(), &node, &count), cudaSuccess);
  const auto point_at = [&](float* values) {
    void* argument = static_cast<void*>(&values);
    const cudaKernelNodeParams update{
        const_cast<void*>(square_kernel()), 1, 1, 0, &argument, nullptr};
    return cudaGraphExecKernelNodeSetParams(runnable.get(), node, &update);
  };
  EXPECT_REFUSED(point_at(other.data()), cudaErrorIllegalAddress);
  EXPECT_EQ(point_at(gpu.data() + 1), cudaSuccess);
  other.select();
  EXPECT_REFUSED(point_at(gpu.data()), cudaErrorInvalidValue);
  EXPECT_EQ(cudaGraphLaunch(runnable.get(), gpu.stream()), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(gpu.stream()), cudaSuccess);
}

TEST_F(StandInRules, TheDriversLaunchesFollowTheSameRules) {
  const RawGpu other(0), gpu(1);
  detail::ScratchUse scratch_use;
  detail::CudaStream stream({}, detail::StreamKind::plain, nullptr, 1, scratch_use);
  const auto copy_from = [&](const RawGpu& source) {
    const detail::View to{reinterpret_cast<std::byte*>(gpu.data() + 4)};
    const detail::View from{reinterpret_cast<std::byte*>(source.data())};
    return detail::kernels::try_kernel_copy(stream, to, from, 16);
  };
  EXPECT_TRUE(copy_from(gpu));
  EXPECT_FAILS(device, copy_from(other), "cudaErrorIllegalAddress");
  other.select();
  EXPECT_FAILS(device, copy_from(gpu), "cudaErrorInvalidResourceHandle");
  EXPECT_EQ(refusals(), 2);
}

TEST_F(StandInRules, RestoringAContextRestoresItsGpuAlsoForAShare) {
  const auto after_a_visit_elsewhere = [] {
    {
      const detail::ContextKeeper keeper;
      detail::check(cudaSetDevice(1));
    }
    return current_device();
  };
  ASSERT_EQ(cudaSetDevice(2), cudaSuccess);
  EXPECT_EQ(after_a_visit_elsewhere(), 2);
  const detail::SmShare share(3, 0, 2);
  EXPECT_EQ(current_device(), 3);
  EXPECT_EQ(after_a_visit_elsewhere(), 3);
}

TEST_F(StandInRules, ABlasHandleWorksOnlyOnItsOwnGpu) {
  const RawGpu other(0), gpu(1);
  cublasHandle_t handle = nullptr;
  ASSERT_EQ(cublasCreate(&handle), CUBLAS_STATUS_SUCCESS);
  const auto scale = [&](const RawGpu& current, const RawGpu& stream, const RawGpu& memory) {
    const float factor = 2;
    current.select();
    cublasSetStream(handle, stream.stream());
    return cublasSscal(handle, 1, &factor, memory.data(), 1);
  };
  EXPECT_REFUSED(scale(other, other, other), CUBLAS_STATUS_EXECUTION_FAILED);
  EXPECT_REFUSED(scale(gpu, other, gpu), CUBLAS_STATUS_EXECUTION_FAILED);
  EXPECT_REFUSED(scale(gpu, gpu, other), CUBLAS_STATUS_EXECUTION_FAILED);
  EXPECT_EQ(scale(gpu, gpu, gpu), CUBLAS_STATUS_SUCCESS);
  cublasDestroy(handle);
}

TEST_F(StandInRules, ACommunicatorTakesOnlyItsOwnGpusStreamsAndMemory) {
  const RawGpu first(0), second(2);
  std::array<ncclComm_t, 2> ranks{};
  EXPECT_REFUSED(ncclCommInitAll(ranks.data(), 2, std::array{2, 2}.data()), ncclInvalidUsage);
  ASSERT_EQ(ncclCommInitAll(ranks.data(), 2, std::array{0, 2}.data()), ncclSuccess);
  const auto all_reduce = [&](int rank, const RawGpu& stream, const RawGpu& memory) {
    return ncclAllReduce(memory.data(), memory.data(), 1, ncclFloat, ncclSum, ranks.at(rank),
                         stream.stream());
  };
  EXPECT_REFUSED(all_reduce(0, second, first), ncclUnhandledCudaError);
  EXPECT_REFUSED(all_reduce(0, first, second), ncclInvalidArgument);
  ncclGroupStart();
  EXPECT_EQ(all_reduce(0, first, first), ncclSuccess);
  EXPECT_EQ(all_reduce(1, second, second), ncclSuccess);
  EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
  for (const RawGpu* gpu : {&first, &second})
    EXPECT_EQ(cudaStreamSynchronize(gpu->stream()), cudaSuccess);
  for (ncclComm_t rank : ranks) ncclCommDestroy(rank);
}

}  // namespace
}  // namespace troupe::test
