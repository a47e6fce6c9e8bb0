// Of the nodes that could come next, the one that was made first does.
#include "card/chain.hpp"

#include <map>
#include <set>
#include <vector>

#include "card/next.hpp"

namespace troupe::stand_in {
namespace {

using Nodes = std::vector<cudaGraphNode_t>;

Nodes in_order(const Nodes& nodes, const Nodes& from, const Nodes& to) {
  struct Waiting {
    std::size_t number = 0, earlier = 0;
    Nodes later;
  };
  std::map<cudaGraphNode_t, Waiting> all;
  for (std::size_t i = 0; i < from.size(); ++i) {
    all[from[i]].later.push_back(to[i]);
    ++all[to[i]].earlier;
  }
  std::set<std::size_t> ready;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    all[nodes[i]].number = i;
    if (all[nodes[i]].earlier == 0) ready.insert(i);
  }
  Nodes order;
  while (!ready.empty()) {
    order.push_back(nodes[ready.extract(ready.begin()).value()]);
    for (cudaGraphNode_t next : all[order.back()].later) {
      if (--all[next].earlier == 0) ready.insert(all[next].number);
    }
  }
  return order;
}

}  // namespace

cudaError_t make_chain(cudaGraph_t graph) {
  if (!needs_chains()) return cudaSuccess;
#if CUDART_VERSION >= 13000
  auto* const get_edges = NEXT(cudaGraphGetEdges);
  auto* const add_edges = NEXT(cudaGraphAddDependencies);
  auto* const remove_edges = NEXT(cudaGraphRemoveDependencies);
#else
  auto* const get_edges = NEXT(cudaGraphGetEdges_v2);
  auto* const add_edges = NEXT(cudaGraphAddDependencies_v2);
  auto* const remove_edges = NEXT(cudaGraphRemoveDependencies_v2);
#endif
  std::size_t count = 0, edges = 0;
  cudaError_t status = get_edges(graph, nullptr, nullptr, nullptr, &edges);
  if (status != cudaSuccess || edges == 0) return status;
  const auto attempt = [&](cudaError_t next) { status = status == cudaSuccess ? next : status; };
  attempt(NEXT(cudaGraphGetNodes)(graph, nullptr, &count));
  Nodes nodes(count), from(edges), to(edges);
  std::vector<cudaGraphEdgeData> kinds(edges);
  attempt(NEXT(cudaGraphGetNodes)(graph, nodes.data(), &count));
  attempt(get_edges(graph, from.data(), to.data(), kinds.data(), &edges));

  const Nodes order = in_order(nodes, from, to);
  std::set<std::pair<cudaGraphNode_t, cudaGraphNode_t>> missing;
  for (std::size_t i = 1; i < order.size(); ++i) missing.emplace(order[i - 1], order[i]);
  for (std::size_t i = 0; i < edges; ++i) {
    if (missing.erase({from[i], to[i]}) == 0)
      attempt(remove_edges(graph, &from[i], &to[i], &kinds[i], 1));
  }
  for (const auto& [first, second] : missing)
    attempt(add_edges(graph, &first, &second, nullptr, 1));
  return status;
}

}  // namespace troupe::stand_in
