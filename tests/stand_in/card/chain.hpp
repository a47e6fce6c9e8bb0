// Takes the parallel branches out of a graph.
#pragma once

#include <cuda_runtime_api.h>

namespace troupe::stand_in {

/// The branches of several ranks' graphs can land in one of the card's hardware queues. A node that
/// waits for a collective then holds up another rank's part of it for good. So with several ranks,
/// a capture stays one chain, in the order of its calls.
bool needs_chains();

/// NCCL adds branches of its own. If chains are needed, this puts the nodes in one order that all
/// edges allow. Each then has an edge from the one before it, and no other.
cudaError_t make_chain(cudaGraph_t graph);

}  // namespace troupe::stand_in
