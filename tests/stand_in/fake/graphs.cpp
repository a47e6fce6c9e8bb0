// Capturing and launching graphs.
#include "fake/kernels.hpp"
#include "fake/world.hpp"

namespace troupe::stand_in {
namespace {

// A graph and its executable form are the same here.
Graph* graph_of(void* handle) { return static_cast<Graph*>(handle); }

cudaError_t destroy_graph(void* handle) {
  const Locked world;
  delete graph_of(handle);
  // A communicator's end may be waiting for this.
  advance();
  return cudaSuccess;
}

cudaError_t copy_graph(cudaGraphExec_t* runnable, cudaGraph_t graph) {
  const Locked world;
  *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(*graph_of(graph)));
  return cudaSuccess;
}

cudaError_t describe_capture(cudaStream_t handle, cudaStreamCaptureStatus* status,
                             const cudaGraphNode_t** nodes, size_t* count) {
  const Locked world;
  const auto stream = world.stream(handle);
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (nodes != nullptr) *nodes = stream->ends.data();
  if (count != nullptr) *count = stream->ends.size();
  return cudaSuccess;
}

cudaError_t set_ends(cudaStream_t handle, const cudaGraphNode_t* nodes, size_t count,
                     unsigned flags) {
  const Locked world;
  const auto stream = world.stream(handle);
  if (!stream->capture) return fail(cudaErrorIllegalState);
  if (flags == cudaStreamSetCaptureDependencies) stream->ends.clear();
  stream->ends.insert(stream->ends.end(), nodes, nodes + count);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode /*mode*/) {
  const Locked world;
  const auto stream = world.stream(handle);
  if (stream->capture) return fail(cudaErrorIllegalState);
  stream->capture = std::make_shared<Graph>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Locked world;
  const std::shared_ptr<Graph> capture = world.stream(handle)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  for (const auto& [key, stream] : world->streams) {
    if (stream->capture != capture) continue;
    stream->capture.reset();
    stream->ends.clear();
  }
  // Moving a deque keeps its elements' addresses, which are the nodes' handles.
  *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(*capture)));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status, nullptr, nullptr);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** nodes,
                                     const cudaGraphEdgeData** /*edges*/, size_t* count) {
  return describe_capture(stream, status, nodes, count);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData* /*edges*/, size_t count,
                                                unsigned flags) {
  return set_ends(stream, nodes, count, flags);
}
#else
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                        unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                        const cudaGraphNode_t** nodes, size_t* count) {
  return describe_capture(stream, status, nodes, count);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t* nodes,
                                                size_t count, unsigned flags) {
  return set_ends(stream, nodes, count, flags);
}
#endif

cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t* nodes, size_t* count) {
  Graph& graph = *graph_of(handle);
  if (nodes == nullptr || *count > graph.size()) *count = graph.size();
  for (size_t i = 0; nodes != nullptr && i < *count; ++i)
    nodes[i] = reinterpret_cast<cudaGraphNode_t>(&graph[i]);
  return cudaSuccess;
}

// Its nodes run in their order, and have no edges.
#if CUDART_VERSION >= 13000
cudaError_t cudaGraphGetEdges(
#else
cudaError_t cudaGraphGetEdges_v2(
#endif
    cudaGraph_t /*graph*/, cudaGraphNode_t* /*from*/, cudaGraphNode_t* /*to*/,
    cudaGraphEdgeData* /*kinds*/, size_t* count) {
  *count = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = reinterpret_cast<const Node*>(node)->type;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return copy_graph(runnable, graph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return copy_graph(runnable, graph);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy_graph(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return destroy_graph(runnable); }

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t /*runnable*/, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* parameters) {
  if (reinterpret_cast<const Node*>(node)->type != cudaGraphNodeTypeKernel)
    return fail(cudaErrorInvalidValue);
  const Locked world;
  const cudaError_t status = check_kernel(parameters->func, parameters->gridDim,
                                          parameters->blockDim, parameters->kernelParams);
  return status == cudaSuccess ? status : fail(status);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*runnable*/, cudaStream_t stream) {
  const Locked world;
  if (world.stream(stream)->capture) return fail(cudaErrorStreamCaptureUnsupported);
  ++world->counts.graph_uploads;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t handle) {
  const Locked world;
  const auto stream = world.stream(handle);
  if (stream->capture) return fail(cudaErrorStreamCaptureUnsupported);
  ++world->counts.graph_launches;
  for (const Node& node : *graph_of(runnable)) submit(stream, node);
  return cudaSuccess;
}
}
}  // namespace troupe::stand_in
