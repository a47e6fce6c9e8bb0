// Every collective against a serial reference. Each process of the group makes the same call.
#pragma once

#include "support/array.hpp"

namespace troupe::test {

void check_collectives(const Group& group, unsigned seed, int rounds);
void check_collective_gradients(const Group& group);

/// Twenty steps of the example's network, with uneven and empty shards. Returns the weights of each
/// of this process's replicas.
std::vector<Array> train_briefly(const Group& group, const DataParallelOptions& options = {},
                                 int steps = 20, int width = 512, bool by_hand = true);

/// A run with steps that are skipped or fail must end with the bits of one that never had them.
void check_steps_that_do_not_count(const Group& group, bool recorded);

double distance(const Array& a, const Array& b);

}  // namespace troupe::test
