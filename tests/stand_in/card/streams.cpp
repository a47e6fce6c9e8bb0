// Streams, events and graphs belong to the GPU that was current when they were made. Any GPU may
// wait for or query another's event, and launch another's graph.
#include "card/streams.hpp"

#include <atomic>

#include "card/chain.hpp"

namespace troupe::stand_in {
namespace {

// Once a capture has spread to a second GPU, a graph no longer has one owner.
std::atomic<bool> graphs_span_gpus = false;

template <class Handle>
cudaError_t made_here(cudaError_t status, const Handle* handle) {
  if (status == cudaSuccess) owners<Handle>().add(*handle, current_gpu);
  return status;
}

cudaError_t event_made(cudaError_t status, const cudaEvent_t* event) {
  return strict() ? made_here(status, event) : status;
}

bool check_record(const char* call, cudaEvent_t event, cudaStream_t stream) {
  if (!strict()) return true;
  const int gpu = gpu_of(stream);
  const int owner = owners<cudaEvent_t>().find(event).value_or(gpu);
  if (owner != gpu) report(call, "the event is GPU %d's, but the stream is GPU %d's", owner, gpu);
  return owner == gpu;
}

cudaError_t instantiated(cudaError_t status, const cudaGraphExec_t* runnable, cudaGraph_t graph) {
  if (status != cudaSuccess || !strict()) return status;
  if (const auto gpu = owners<cudaGraph_t>().find(graph))
    owners<cudaGraphExec_t>().add(*runnable, *gpu);
  return status;
}

}  // namespace

std::optional<int> gpu_of_graph(cudaGraphExec_t graph) {
  return graphs_span_gpus ? std::nullopt : owners<cudaGraphExec_t>().find(graph);
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return made_here(NEXT(cudaStreamCreate)(stream), stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return made_here(NEXT(cudaStreamCreateWithFlags)(stream, flags), stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return made_here(NEXT(cudaStreamCreateWithPriority)(stream, flags, priority), stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  owners<cudaStream_t>().forget(stream);
  return NEXT(cudaStreamDestroy)(stream);
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  const cudaError_t status = NEXT(cudaStreamGetDevice)(stream, device);
  if (status == cudaSuccess) *device = gpu_of(stream);
  return status;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return event_made(NEXT(cudaEventCreate)(event), event);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return event_made(NEXT(cudaEventCreateWithFlags)(event, flags), event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  if (strict()) owners<cudaEvent_t>().forget(event);
  return NEXT(cudaEventDestroy)(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (!check_record(__func__, event, stream)) return fail(cudaErrorInvalidResourceHandle);
  return NEXT(cudaEventRecord)(event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (!check_record(__func__, event, stream)) return fail(cudaErrorInvalidResourceHandle);
  return NEXT(cudaEventRecordWithFlags)(event, stream, flags);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (strict()) {
    const auto first = owners<cudaEvent_t>().find(start);
    const auto second = owners<cudaEvent_t>().find(end);
    if (first && second && *first != *second) {
      report(__func__, "the events are GPU %d's and GPU %d's", *first, *second);
      return fail(cudaErrorInvalidResourceHandle);
    }
  }
  return NEXT(cudaEventElapsedTime)(milliseconds, start, end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const cudaError_t status = NEXT(cudaStreamWaitEvent)(stream, event, flags);
  if (status != cudaSuccess || !strict()) return status;
  const auto waiter = owners<cudaStream_t>().find(stream);
  if (waiter && waiter != owners<cudaEvent_t>().find(event)) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    NEXT(cudaStreamIsCapturing)(stream, &capture);
    if (capture == cudaStreamCaptureStatusActive) graphs_span_gpus = true;
  }
  return status;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const cudaError_t status = NEXT(cudaStreamEndCapture)(stream, graph);
  if (status == cudaSuccess && strict() && graph != nullptr)
    owners<cudaGraph_t>().add(*graph, gpu_of(stream));
  return status;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (strict()) owners<cudaGraph_t>().forget(graph);
  return NEXT(cudaGraphDestroy)(graph);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long flags) {
  if (const cudaError_t status = make_chain(graph); status != cudaSuccess) return status;
  return instantiated(NEXT(cudaGraphInstantiate)(runnable, graph, flags), runnable, graph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  if (const cudaError_t status = make_chain(graph); status != cudaSuccess) return status;
  return instantiated(NEXT(cudaGraphInstantiateWithFlags)(runnable, graph, flags), runnable, graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  if (strict()) owners<cudaGraphExec_t>().forget(runnable);
  return NEXT(cudaGraphExecDestroy)(runnable);
}
}
}  // namespace troupe::stand_in
