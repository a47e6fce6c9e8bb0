// CUDA graphs.
#pragma once

#include "device/cuda/stream.hpp"

namespace troupe::detail {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedGraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// Captures what `enqueue` puts on `stream`. No other stream or thread is restricted meanwhile.
OwnedGraph capture_stream(cudaStream_t stream, const std::function<void()>& enqueue);
/// Captures so many branches on the one stream. None of them waits for another.
void capture_side_by_side(cudaStream_t stream, std::size_t count,
                          const std::function<void(std::size_t, cudaStream_t)>& enqueue);
OwnedGraphExec instantiate(cudaGraph_t graph);

/// See `Device::capture`. `home` must outlive the graph.
std::unique_ptr<DeviceGraph> capture_on_gpu(CudaStream& home, std::span<const NodeOrder> nodes,
                                            const DeviceGraph::Enqueue& enqueue,
                                            std::shared_ptr<void>& scratch);

}  // namespace troupe::detail
