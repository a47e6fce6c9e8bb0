// Collectives between GPUs, through NCCL.
#pragma once

#include "device/device.hpp"

namespace troupe::detail {

CommunicatorId make_nccl_id();
std::unique_ptr<Communicator> connect_nccl(Owner owner, const Rendezvous& rendezvous,
                                           const GiveUp& give_up);

}  // namespace troupe::detail
