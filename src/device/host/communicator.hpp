// The host's stand-in for NCCL, between simulated GPUs and between processes.
#pragma once

#include "device/device.hpp"

namespace troupe::detail {

CommunicatorId make_host_communicator_id();
std::unique_ptr<Communicator> connect_host(Owner owner, const Rendezvous& rendezvous,
                                           const GiveUp& give_up);

}  // namespace troupe::detail
