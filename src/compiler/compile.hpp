// The compiler: from a recording to what workers run.
#pragma once

#include "compiler/graph/options.hpp"
#include "compiler/lower/crews.hpp"
#include "compiler/lower/schedule.hpp"

namespace troupe::detail {

/// Throws unless each is the name of a pass.
void check_pass_names(std::span<const std::string> names);

/// Moves the collectives whose `Collective::Timing` allows that. `optimise` begins with it.
void float_collectives(std::vector<Node>& nodes);
/// Whether nothing but the recording can reach a storage.
using IsTemporary = std::function<bool(BufferId)>;
/// Of those that come as late as possible, leaves out each whose results nothing reads.
void drop_unused_gathers(std::vector<Node>& nodes, const IsTemporary& is_temporary);

/// Where each collective across processes would float to, among those. The largest that any process
/// proposes for each gives an order that all can keep.
std::vector<std::int64_t> propose_places(std::span<const Node> nodes,
                                         const IsTemporary& is_temporary);
/// Floats the collectives from the node `first` on into that order, and fixes them there. Gathers
/// that no process uses go. With no places, all stay where they are.
void settle_places(std::vector<Node>& all, std::size_t first, std::span<const std::int64_t> agreed);

/// Runs the passes that may change the rounding. The results' bits are then the same whether the
/// nodes are compiled, in any form, or sent one by one.
void optimise(Recording& recording, const CompileOptions& options);

/// Fuses element-wise ops, places collectives and temporaries, and cuts the nodes into pieces.
Schedule compile(Recording recording, const CompileOptions& options, bool collectives_in_graphs);

/// For people to read. docs/compiler.md describes it.
std::string dump(const Schedule& schedule);

}  // namespace troupe::detail
