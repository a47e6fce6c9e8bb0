// Builds a graph by capturing one stream, whose dependencies are set by hand before each node. So
// libraries' launches are captured like troupe's own, and the edges are still the true ones.
#include "device/cuda/graph.hpp"

#include <algorithm>
#include <deque>
#include <utility>

namespace troupe::detail {
namespace {

using Ends = std::vector<cudaGraphNode_t>;

/// The nodes that the next captured work would wait for.
Ends ends_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
#else
  check(cudaStreamGetCaptureInfo_v2(stream, &status, nullptr, nullptr, &nodes, &count));
#endif
  return {nodes, nodes + count};
}

void set_ends(cudaStream_t stream, Ends ends) {
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
#if CUDART_VERSION >= 13000
  check(cudaStreamUpdateCaptureDependencies(stream, ends.data(), nullptr, ends.size(),
                                            cudaStreamSetCaptureDependencies));
#else
  check(cudaStreamUpdateCaptureDependencies(stream, ends.data(), ends.size(),
                                            cudaStreamSetCaptureDependencies));
#endif
}

// See `follow_predecessor`, which only code compiled for Hopper or later has.
bool may_start_early(const void* kernel, const Ends& before) {
  if (before.size() != 1) return false;
  cudaGraphNodeType type{};
  check(cudaGraphNodeGetType(before[0], &type));
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return type == cudaGraphNodeTypeKernel && attributes.ptxVersion >= 90;
}

struct Node {
  /// troupe's own kernels, in the order of their launches.
  std::vector<cudaGraphNode_t> kernels;
  std::byte* scratch = nullptr;
  std::unordered_set<const void*> with_shared_memory;
};

/// The tracks' scratch space, which lives as long as any graph that shares it.
class Areas {
 public:
  struct OfTrack {
    std::span<std::byte> scratch, workspace;
  };

  explicit Areas(CudaStream& home) : first_home_(home) {}
  Areas(const Areas&) = delete;
  Areas& operator=(const Areas&) = delete;
  ~Areas() {
    const SynchronizingCall may_wait;
    for (void* area : all_) static_cast<void>(cudaFreeAsync(area, first_home_.stream()));
    first_home_.scratch_use().bytes -= bytes_;
  }

  /// Makes `area` at least this large. Earlier nodes keep the memory that it had.
  std::byte* grow(std::span<std::byte>& area, std::size_t bytes, const CudaStream& home) {
    if (bytes > area.size()) {
      bytes = std::max(bytes, area.size() * 3 / 2);
      void* data = nullptr;
      check(cudaMallocFromPoolAsync(&data, bytes, home.pool(), home.stream()));
      all_.push_back(data);
      bytes_ += bytes;
      home.scratch_use().add(bytes);
      area = {static_cast<std::byte*>(data), bytes};
    }
    return area.data();
  }

  std::array<OfTrack, NodeOrder::max_tracks> tracks;

 private:
  CudaStream& first_home_;
  std::vector<void*> all_;
  std::size_t bytes_ = 0;
};

/// What captured work refers to. It lives as long as the graph.
struct CapturedResources {
  std::shared_ptr<Areas> areas;
  std::deque<std::function<void()>> functions{};
  KeptObjects kept{};
};

class Track final : public CudaQueue {
 public:
  Track(const CudaStream& home, cudaStream_t capturing, CapturedResources& resources, int number)
      : CudaQueue(home.owner(), home.sm_count()),
        home_(home),
        capturing_(capturing),
        resources_(resources),
        areas_(resources.areas->tracks.at(number)) {}

  void drain() noexcept override {}
  cudaStream_t stream() const override { return capturing_; }
  std::byte* scratch(std::size_t bytes) override {
    return node->scratch = resources_.areas->grow(areas_.scratch, bytes, home_);
  }
  std::byte* workspace(std::size_t bytes) override {
    return resources_.areas->grow(areas_.workspace, bytes, home_);
  }

  void launch(const void* kernel, kernels::Grid grid, void** arguments) override {
    allow_shared_memory(kernel, grid, node->with_shared_memory);
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        grid.blocks,
        dim3(grid.threads),
        grid.shared_bytes,
        capturing_,
        &early,
        follows && may_start_early(kernel, ends_of(capturing_)) ? 1U : 0U};
    check(cudaLaunchKernelExC(&config, kernel, arguments));
    node->kernels.push_back(ends_of(capturing_).at(0));
  }

  void enqueue(std::function<void()> function) override {
    const auto call = [](void* data) { (*static_cast<std::function<void()>*>(data))(); };
    check(cudaLaunchHostFunc(capturing_, call,
                             &resources_.functions.emplace_back(std::move(function))));
  }

  void keep_for_work(const std::shared_ptr<const void>& object) override {
    resources_.kept.insert(object);
  }

  /// The one that is being captured.
  Node* node = nullptr;
  /// It waits only for the one before it on this track. Where a graph forks, early starts on the
  /// other tracks would take SMs from that one.
  bool follows = false;

 private:
  const CudaStream& home_;
  cudaStream_t capturing_;
  CapturedResources& resources_;
  Areas::OfTrack& areas_;
};

/// Takes an op's launches again, and puts each in the place of the one that was captured.
class NodeUpdater final : public CudaQueue {
 public:
  NodeUpdater(const CudaStream& home, cudaGraphExec_t graph, Node& node, KeptObjects& kept)
      : CudaQueue(home.owner(), home.sm_count()), graph_(graph), node_(node), kept_(kept) {}

  void drain() noexcept override {}
  cudaStream_t stream() const override { return nullptr; }
  std::byte* scratch(std::size_t /*bytes*/) override { return node_.scratch; }
  std::byte* workspace(std::size_t /*bytes*/) override { refuse(); }
  void enqueue(std::function<void()> /*function*/) override { refuse(); }
  void keep_for_work(const std::shared_ptr<const void>& object) override { kept_.insert(object); }

  void launch(const void* kernel, kernels::Grid grid, void** arguments) override {
    allow_shared_memory(kernel, grid, node_.with_shared_memory);
    const cudaKernelNodeParams parameters{const_cast<void*>(kernel),
                                          grid.blocks,
                                          dim3(grid.threads),
                                          static_cast<unsigned>(grid.shared_bytes),
                                          arguments,
                                          nullptr};
    check(cudaGraphExecKernelNodeSetParams(graph_, node_.kernels.at(launches_++), &parameters));
  }

 private:
  [[noreturn]] static void refuse() {
    throw Error(ErrorCode::device, "only troupe's own kernels can be updated");
  }

  cudaGraphExec_t graph_;
  Node& node_;
  KeptObjects& kept_;
  std::size_t launches_ = 0;
};

class CudaGraph final : public DeviceGraph {
 public:
  CudaGraph(CudaStream& home, std::span<const NodeOrder> order, const Enqueue& enqueue,
            std::shared_ptr<Areas> areas)
      : DeviceGraph(home.owner()), home_(home), resources_{std::move(areas)}, nodes_(order.size()) {
    const OwnedStream capturing = make_cuda_stream();
    std::deque<Track> tracks;
    for (int i = 0; i < NodeOrder::max_tracks; ++i)
      tracks.emplace_back(home, capturing.get(), resources_, i);
    graph_ = capture_stream(capturing.get(), [&] {
      std::vector<Ends> ends(order.size());
      for (std::size_t i = 0; i < order.size(); ++i) {
        Ends before;
        for (const int earlier : order[i].after)
          before.insert(before.end(), ends[earlier].begin(), ends[earlier].end());
        set_ends(capturing.get(), std::move(before));
        tracks[order[i].track].node = &nodes_[i];
        tracks[order[i].track].follows =
            order[i].after.size() == 1 && order[order[i].after[0]].track == order[i].track;
        enqueue(i, tracks[order[i].track]);
        ends[i] = ends_of(capturing.get());
        if (std::exchange(tracks[order[i].track].provisional, false))
          provisional.push_back(static_cast<int>(i));
      }
      // NCCL forks streams of its own, which must have been joined when a capture ends.
      Ends all;
      for (const Ends& each : ends) all.insert(all.end(), each.begin(), each.end());
      set_ends(capturing.get(), std::move(all));
    });
    runnable_ = instantiate(graph_.get());
    // Otherwise its first launch would do this, which may allocate.
    check(cudaGraphUpload(runnable_.get(), home.stream()));
  }

  ~CudaGraph() override {
    const SynchronizingCall may_wait;
    runnable_.reset();
    graph_.reset();
    resources_.kept.clear();
  }

 private:
  void update_node(std::size_t node, const Enqueue& enqueue) override {
    const SynchronizingCall may_load(std::ranges::count(provisional, node) != 0);
    NodeUpdater updater(home_, runnable_.get(), nodes_[node], resources_.kept);
    enqueue(node, updater);
    if (!updater.provisional) std::erase(provisional, node);
  }

  void launch(DeviceStream& stream) override {
    check(cudaGraphLaunch(runnable_.get(), static_cast<CudaStream&>(stream).stream()));
  }

  CudaStream& home_;
  CapturedResources resources_;
  std::vector<Node> nodes_;
  /// An update of `runnable_` names nodes of this.
  OwnedGraph graph_;
  OwnedGraphExec runnable_;
};

}  // namespace

OwnedGraph capture_stream(cudaStream_t stream, const std::function<void()>& enqueue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    static_cast<void>(cudaStreamEndCapture(stream, &graph));
    const OwnedGraph abandoned(graph);
    static_cast<void>(cudaGetLastError());
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  return OwnedGraph(graph);
}

void capture_side_by_side(cudaStream_t stream, std::size_t count,
                          const std::function<void(std::size_t, cudaStream_t)>& enqueue) {
  const Ends before = ends_of(stream);
  Ends all;
  for (std::size_t branch = 0; branch < count; ++branch) {
    set_ends(stream, before);
    enqueue(branch, stream);
    std::ranges::copy(ends_of(stream), std::back_inserter(all));
  }
  set_ends(stream, std::move(all));
}

OwnedGraphExec instantiate(cudaGraph_t graph) {
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  return OwnedGraphExec(runnable);
}

std::unique_ptr<DeviceGraph> capture_on_gpu(CudaStream& home, std::span<const NodeOrder> nodes,
                                            const DeviceGraph::Enqueue& enqueue,
                                            std::shared_ptr<void>& scratch) {
  if (!scratch) scratch = std::make_shared<Areas>(home);
  return std::make_unique<CudaGraph>(home, nodes, enqueue,
                                     std::static_pointer_cast<Areas>(scratch));
}

}  // namespace troupe::detail
