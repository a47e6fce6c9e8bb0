// Calls of an update rule that leave nothing half done.
#pragma once

#include <functional>
#include <string>

#include "api/programs/held_call.hpp"
#include "core/digest.hpp"

namespace troupe::detail {

/// Refuses any op that writes a tensor from outside the call, or draws random numbers. With
/// `is_elementwise`, it also refuses one that mixes elements. `who` starts the message.
void call_pure(const std::string& who, bool is_elementwise, const std::function<void()>& function);

/// Calls it with the same checks as in a recording, and drops its ops. Returns a hash of what they
/// do, whatever their tensors are.
Digest rehearse(const std::function<void()>& function);

/// If it throws, none of its ops is sent, and so it cannot wait for a value. Unless the thread is
/// recording already, they run as one of these recordings.
void send_all_or_nothing(Recordings& recordings, const std::function<void()>& function);

}  // namespace troupe::detail
