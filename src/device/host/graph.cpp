// A host graph is a list of tasks. It runs them in the order that is furthest from the recorded one
// and still legal, so that a missing edge gives a wrong result here as it might on a GPU.
#include "device/host/graph.hpp"

#include <queue>
#include <utility>

#include "device/host/stream.hpp"

namespace troupe::detail {
namespace {

using Tasks = std::vector<std::function<void()>>;

class Track final : public HostQueue {
 public:
  using HostQueue::HostQueue;

  void drain() noexcept override {}
  // Another graph may outgrow the scratch space that this task uses.
  void push(std::function<void()> task) override {
    tasks.emplace_back([task = std::move(task), kept = scratch_memory()] { task(); });
  }

  Tasks tasks;
};

std::vector<int> latest_first(std::span<const NodeOrder> nodes) {
  std::vector<std::vector<int>> followers(nodes.size());
  std::vector<std::size_t> awaited(nodes.size());
  std::priority_queue<int> ready;
  for (int node = 0; node < std::ssize(nodes); ++node) {
    for (const int earlier : nodes[node].after) followers[earlier].push_back(node);
    awaited[node] = nodes[node].after.size();
    if (awaited[node] == 0) ready.push(node);
  }
  std::vector<int> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const int follower : followers[order.back()]) {
      if (--awaited[follower] == 0) ready.push(follower);
    }
  }
  return order;
}

class HostGraph final : public DeviceGraph {
 public:
  HostGraph(Owner owner, std::span<const NodeOrder> nodes, const Enqueue& enqueue,
            std::shared_ptr<Track> track)
      : DeviceGraph(owner),
        order_(latest_first(nodes)),
        tasks_(nodes.size()),
        track_(std::move(track)) {
    for (std::size_t node = 0; node < nodes.size(); ++node) update_node(node, enqueue);
  }

 private:
  // Launches that are under way keep the tasks that they began with.
  void update_node(std::size_t node, const Enqueue& enqueue) final {
    // A capture that has failed may have left some.
    track_->tasks.clear();
    enqueue(node, *track_);
    tasks_[node] = std::make_shared<const Tasks>(std::exchange(track_->tasks, {}));
  }

  void launch(DeviceStream& stream) override {
    std::vector<std::shared_ptr<const Tasks>> run;
    run.reserve(order_.size());
    for (const int node : order_) run.push_back(tasks_[node]);
    static_cast<HostStream&>(stream).push([run = std::move(run)] {
      for (const auto& node : run) {
        for (const auto& task : *node) task();
      }
    });
  }

  std::vector<int> order_;
  std::vector<std::shared_ptr<const Tasks>> tasks_;
  /// Nodes run one at a time, so one scratch space serves all.
  std::shared_ptr<Track> track_;
};

}  // namespace

std::unique_ptr<DeviceGraph> capture_on_host(Owner owner, std::span<const NodeOrder> nodes,
                                             const DeviceGraph::Enqueue& enqueue,
                                             std::shared_ptr<void>& scratch) {
  if (!scratch) scratch = std::make_shared<Track>(owner);
  return std::make_unique<HostGraph>(owner, nodes, enqueue,
                                     std::static_pointer_cast<Track>(scratch));
}

}  // namespace troupe::detail
