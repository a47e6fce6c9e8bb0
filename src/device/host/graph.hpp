// Graphs on the host.
#pragma once

#include "device/device.hpp"

namespace troupe::detail {

std::unique_ptr<DeviceGraph> capture_on_host(Owner owner, std::span<const NodeOrder> nodes,
                                             const DeviceGraph::Enqueue& enqueue,
                                             std::shared_ptr<void>& scratch);

}  // namespace troupe::detail
