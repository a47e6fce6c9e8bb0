// It takes as much workspace as cuDNN asks for.
#include "raw_cudnn.hpp"

#ifdef TROUPE_BENCH_CUDNN
#include <cudnn_frontend.h>

#include "raw_cuda.hpp"

namespace bench {
namespace {

namespace frontend = cudnn_frontend;
using GraphTensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

class RawPass {
 public:
  RawPass(const RawAttentionProblem& problem, std::shared_ptr<void> stats, bool backward)
      : problem_(problem), memory_{std::move(stats)} {
    cudnnHandle_t handle = nullptr;
    if (cudnnCreate(&handle) != CUDNN_STATUS_SUCCESS)
      throw std::runtime_error("cuDNN does not start");
    handle_.reset(handle, cudnnDestroy);
    graph_
        .set_io_data_type(problem.type == troupe::DType::f16 ? frontend::DataType_t::HALF
                                                             : frontend::DataType_t::BFLOAT16)
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
    const auto input = [&](int number) { return as_heads(graph_.tensor({}), number); };
    if (backward) {
      auto attributes =
          masked<frontend::graph::SDPA_backward_attributes>().set_deterministic_algorithm(true);
      const auto grads = graph_.sdpa_backward(input(0), input(1), input(2), input(3), input(4),
                                              as_stats(graph_.tensor({})), attributes);
      for (int i = 0; i < 3; ++i) as_heads(grads.at(i), 5 + i)->set_output(true);
    } else {
      const auto [y, sums] =
          graph_.sdpa(input(0), input(1), input(2),
                      masked<frontend::graph::SDPA_attributes>().set_generate_stats(true));
      as_heads(y, 3)->set_output(true);
      as_stats(sums)->set_output(true);
    }
    require_good(graph_.build(handle, {frontend::HeurMode_t::A}));
    workspace_ = device_memory(graph_.get_workspace_size() + 1);
  }

  void run(void* stream) {
    cudnnSetStream(handle_.get(), static_cast<cudaStream_t>(stream));
    require_good(graph_.execute(handle_.get(), addresses_, workspace_.get()));
  }

 private:
  static void require_good(frontend::error_t status) {
    if (status.is_bad()) throw std::runtime_error("cuDNN: " + status.get_message());
  }

  GraphTensor at(GraphTensor tensor, void* address) {
    tensor->set_uid(std::ssize(addresses_) + 1);
    addresses_[tensor->get_uid()] = address;
    return tensor;
  }

  GraphTensor numbers(const std::vector<int>& values) {
    const auto array = std::make_shared<DeviceArray<int>>(values);
    memory_.push_back(array);
    GraphTensor tensor = at(graph_.tensor({}), array->get());
    tensor->set_dim({std::ssize(values), 1, 1, 1})
        .set_stride({1, 1, 1, 1})
        .set_data_type(frontend::DataType_t::INT32);
    return tensor;
  }

  GraphTensor as_heads(GraphTensor tensor, int number) {
    const bool of_keys = number == 1 || number == 2 || number > 5;
    const std::int64_t heads = of_keys ? problem_.key_heads : problem_.query_heads,
                       tokens = of_keys ? problem_.key_tokens : problem_.query_tokens;
    const std::int64_t width = heads * problem_.size;
    tensor->set_dim({problem_.batch, heads, tokens, problem_.size})
        .set_stride({tokens * width, problem_.size, width, 1});
    std::vector<int> offsets = problem_.starts;
    for (int& offset : offsets) offset *= static_cast<int>(width);
    if (!offsets.empty()) tensor->set_ragged_offset(numbers(offsets));
    return at(std::move(tensor), problem_.heads.at(number));
  }

  GraphTensor as_stats(GraphTensor tensor) {
    const std::int64_t heads = problem_.query_heads, tokens = problem_.query_tokens;
    tensor->set_dim({problem_.batch, heads, tokens, 1})
        .set_stride({heads * tokens, tokens, 1, 1})
        .set_data_type(frontend::DataType_t::FLOAT);
    return at(std::move(tensor), memory_[0].get());
  }

  template <class Attributes>
  Attributes masked() {
    Attributes attributes;
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(problem_.size)));
    if (problem_.causal) attributes.set_diagonal_band_right_bound(0);
    if (problem_.starts.empty()) return attributes;
    std::vector<int> lengths(problem_.batch);
    for (std::size_t i = 0; i < lengths.size(); ++i)
      lengths[i] = problem_.starts[i + 1] - problem_.starts[i];
    return attributes.set_padding_mask(true)
        .set_seq_len_q(numbers(lengths))
        .set_seq_len_kv(numbers(lengths));
  }

  RawAttentionProblem problem_;
  /// The first holds the softmax's statistics.
  std::vector<std::shared_ptr<void>> memory_;
  std::shared_ptr<cudnnContext> handle_;
  frontend::graph::Graph graph_;
  std::unordered_map<std::int64_t, void*> addresses_;
  std::shared_ptr<void> workspace_;
};

}  // namespace

RawAttention plan_raw_attention(const RawAttentionProblem& problem) {
  const auto stats =
      device_memory(problem.batch * problem.query_heads * problem.query_tokens * sizeof(float));
  const auto pass = [&](bool backward) {
    return [own = std::make_shared<RawPass>(problem, stats, backward)](void* stream) {
      own->run(stream);
    };
  };
  return {pass(false), pass(true)};
}

}  // namespace bench
#else
bench::RawAttention bench::plan_raw_attention(const RawAttentionProblem& /*problem*/) { return {}; }
#endif
