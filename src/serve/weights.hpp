// Giving a server's replicas their weights, and replacing those.
#pragma once

#include <deque>
#include <span>

#include "serve/model_replica.hpp"

namespace troupe::detail {

/// Copies each weight to the group's worker of its rank, and waits for the copies.
Tensors copy_weights_to(const Tensors& weights, const Group& group, std::span<const int> ranks);

/// All replicas that have not failed get the new weights. If it throws, they keep the old ones. One
/// that cannot even get those back has failed.
void replace_weights(std::deque<ModelReplica>& replicas, const Tensors& weights,
                     std::span<const int> ranks);

}  // namespace troupe::detail
