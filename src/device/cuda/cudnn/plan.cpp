// The only file that includes cuDNN's front end, which is slow to compile.
#include <cudnn_frontend.h>

#include "device/cuda/cudnn_plan.hpp"

namespace troupe::detail {
namespace {

namespace frontend = cudnn_frontend;
using GraphTensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

void check_cudnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error(ErrorCode::device, std::string("cuDNN: ") + cudnnGetErrorString(status));
}

cudnnHandle_t raw(const CudnnHandle& handle) { return static_cast<cudnnHandle_t>(handle.get()); }

/// A graph whose tensors have the numbers of an op's views, from 1 on.
class FrontendPlan : public CudnnPlan {
 public:
  explicit FrontendPlan(DType type) {
    using Type = frontend::DataType_t;
    graph_
        .set_io_data_type(type == DType::f16    ? Type::HALF
                          : type == DType::bf16 ? Type::BFLOAT16
                                                : Type::FLOAT)
        .set_intermediate_data_type(Type::FLOAT)
        .set_compute_data_type(Type::FLOAT);
  }

  std::size_t workspace_bytes() const override { return graph_.get_workspace_size(); }

  void run(const CudnnHandle& handle, cudaStream_t stream, std::span<const View> views,
           std::byte* workspace) const override {
    const SynchronizingCall first_launch(!std::exchange(has_run_, true));
    std::unordered_map<std::int64_t, void*> addresses;
    for (const View& view : views) addresses.emplace(std::ssize(addresses) + 1, view.data);
    check_cudnn(cudnnSetStream(raw(handle), stream));
    auto status = graph_.execute(raw(handle), addresses, workspace);
    if (status.is_bad()) throw Error(ErrorCode::device, "cuDNN: " + status.get_message());
  }

 protected:
  frontend::graph::Graph graph_;

 private:
  mutable bool has_run_ = false;
};

class AttentionPlan final : public FrontendPlan {
 public:
  explicit AttentionPlan(const CudnnProblem& problem) : FrontendPlan(problem.views[0].type) {
    const std::vector<View>& views = problem.views;
    const auto input = [&](std::size_t i) { return described(graph_.tensor({}), views, i); };
    const auto set_outputs = [&](const auto& outputs) {
      for (std::size_t i = 0; i < outputs.size(); ++i)
        described(outputs[i], views, i)->set_output(true);
    };
    if (views.size() == 5) {
      set_outputs(
          graph_.sdpa(input(2), input(3), input(4),
                      masked<frontend::graph::SDPA_attributes>(problem).set_generate_stats(true)));
    } else {
      set_outputs(graph_.sdpa_backward(
          input(6), input(7), input(8), input(4), input(3), input(5),
          masked<frontend::graph::SDPA_backward_attributes>(problem).set_deterministic_algorithm(
              true)));
    }
  }

  bool build(cudnnHandle_t handle) {
    return graph_.build(handle, {frontend::HeurMode_t::A}).is_good();
  }

 private:
  // cuDNN's axes are [batch, heads, tokens, size].
  static GraphTensor described(GraphTensor tensor, std::span<const View> views,
                               std::size_t number) {
    const View& view = views[number];
    tensor->set_uid(static_cast<std::int64_t>(number) + 1);
    if (view.layout.rank() == 3) {
      tensor->set_dim({view.size(0), view.size(1), view.size(2), 1})
          .set_stride({view.size(1) * view.size(2), view.size(2), 1, 1})
          .set_data_type(frontend::DataType_t::FLOAT);
    } else {
      tensor->set_dim({view.size(0), view.size(2), view.size(1), view.size(3)})
          .set_stride({view.stride(0), view.size(2) > 1 ? view.stride(2) : view.size(3),
                       view.stride(1), 1});
    }
    return tensor;
  }

  template <class Attributes>
  static Attributes masked(const CudnnProblem& problem) {
    Attributes attributes;
    attributes.set_attn_scale(static_cast<float>(problem.scale));
    if (!problem.causal) return attributes;
    const bool is_square = problem.views[0].size(1) == problem.views.back().size(1);
    return attributes
        .set_diagonal_alignment(is_square ? frontend::DiagonalAlignment_t::TOP_LEFT
                                          : frontend::DiagonalAlignment_t::BOTTOM_RIGHT)
        .set_diagonal_band_right_bound(0);
  }
};

class ConvolutionPlan final : public FrontendPlan {
 public:
  ConvolutionPlan(const op::Convolve& convolve, std::span<const View> views)
      : FrontendPlan(views[0].type), is_full_f32_(views[0].type == DType::f32 && !convolve.tf32) {
    namespace graph = frontend::graph;
    const GraphTensor a = described(graph_.tensor({}), views, 1),
                      b = described(graph_.tensor({}), views, 2);
    const GraphTensor result =
        convolve.result == op::Convolve::response
            ? graph_.conv_fprop(a, b, sliding<graph::Conv_fprop_attributes>(convolve))
        : convolve.result == op::Convolve::image
            ? graph_.conv_dgrad(b, a, sliding<graph::Conv_dgrad_attributes>(convolve))
            : graph_.conv_wgrad(b, a, sliding<graph::Conv_wgrad_attributes>(convolve));
    described(result, views, 0)->set_output(true);
  }

  /// Takes the first kernel of the heuristics' list that is as exact as a product, and repeats.
  bool build(cudnnHandle_t handle) {
    using Note = frontend::NumericalNote_t;
    if (graph_.validate().is_bad() || graph_.build_operation_graph(handle).is_bad() ||
        graph_.create_execution_plans({frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK})
            .is_bad())
      return false;
    std::vector unwanted{Note::NONDETERMINISTIC, Note::DOWN_CONVERT_INPUTS,
                         Note::REDUCED_PRECISION_REDUCTION, Note::FFT, Note::WINOGRAD};
    if (is_full_f32_) unwanted.push_back(Note::TENSOR_CORE);
    graph_.deselect_numeric_notes(unwanted)
        .deselect_behavior_notes({frontend::BehaviorNote_t::RUNTIME_COMPILATION})
        .deselect_workspace_greater_than(most_workspace);
    return graph_.check_support().is_good() && graph_.build_plans().is_good();
  }

 private:
  static constexpr std::int64_t most_workspace = std::int64_t{256} << 20;

  // cuDNN lists the channels second, wherever they lie. It finds the groups from their numbers.
  static GraphTensor described(GraphTensor tensor, std::span<const View> views,
                               std::size_t number) {
    const Layout dense = Layout::row_major(views[number].layout.shape);
    tensor->set_uid(static_cast<std::int64_t>(number) + 1)
        .set_dim({dense.shape[0], dense.shape[3], dense.shape[1], dense.shape[2]})
        .set_stride({dense.strides[0], dense.strides[3], dense.strides[1], dense.strides[2]});
    return tensor;
  }

  template <class Attributes>
  static Attributes sliding(const op::Convolve& convolve) {
    const auto& [down, across] = convolve.slides;
    return Attributes()
        .set_padding({down.padding, across.padding})
        .set_stride({down.stride, across.stride})
        .set_dilation({down.dilation, across.dilation});
  }

  bool is_full_f32_;
};

template <class Plan, class... Arguments>
std::shared_ptr<const CudnnPlan> built(CudnnHandle& handle, const Arguments&... arguments) {
  if (!handle) {
    cudnnHandle_t made = nullptr;
    check_cudnn(cudnnCreate(&made));
    handle.reset(made, cudnnDestroy);
  }
  const auto plan = std::make_shared<Plan>(arguments...);
  return plan->build(raw(handle)) ? plan : nullptr;
}

}  // namespace

std::size_t cudnn_version() { return cudnnGetVersion(); }

std::shared_ptr<const CudnnPlan> CudnnPlan::make(CudnnHandle& handle, const CudnnProblem& problem) {
  return built<AttentionPlan>(handle, problem);
}

std::shared_ptr<const CudnnPlan> CudnnPlan::make(CudnnHandle& handle, const op::Convolve& convolve,
                                                 std::span<const View> views) {
  return built<ConvolutionPlan>(handle, convolve, views);
}

}  // namespace troupe::detail
