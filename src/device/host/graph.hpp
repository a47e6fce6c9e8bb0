// Graphs on the host.
#pragma once

#include "device/device.hpp"

namespace troupe::detail {

std::unique_ptr<DeviceGraph> capture_on_host(Owner owner, std::span<const NodeOrder> nodes,
                                             const DeviceGraph::Enqueue& enqueue);

}  // namespace troupe::detail
