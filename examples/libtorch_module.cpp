// libtorch computes the gradients of a module, with a replica for each worker, and troupe averages
// them. Nothing is copied between the two, and no thread waits for the GPU. The data is generated.
#include <cstdio>

#include <ATen/DLConvertor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <troupe/troupe.hpp>

namespace {

struct Copy {
  explicit Copy(const troupe::Worker& worker)
      : device(torch::kCUDA, static_cast<c10::DeviceIndex>(worker.gpu())),
        stream(c10::cuda::getCurrentCUDAStream(device.index())) {
    at::manual_seed(1);
    module = torch::nn::Sequential(torch::nn::Linear(16, 64), torch::nn::ReLU(),
                                   torch::nn::Linear(64, 4));
    module->to(device);
    optimizer = std::make_unique<torch::optim::SGD>(module->parameters(),
                                                    torch::optim::SGDOptions(0.1).momentum(0.9));

    // Every gradient is a view of one buffer, which troupe shares.
    std::int64_t count = 0;
    for (const torch::Tensor& parameter : module->parameters()) count += parameter.numel();
    flat = torch::zeros({count}, device);
    for (const torch::Tensor& parameter : module->parameters()) {
      count -= parameter.numel();
      parameter.mutable_grad() = flat.narrow(0, count, parameter.numel()).view_as(parameter);
    }
    gradients = troupe::from_dlpack(worker, at::toDLPack(flat), stream);
  }

  // A sample's class is the position of the greatest of its first values. Returns the accuracy.
  torch::Tensor backward() {
    const torch::Tensor x = torch::randn({256, 16}, device), labels = x.narrow(1, 0, 4).argmax(1);
    const torch::Tensor logits = module->forward(x);
    flat.zero_();
    torch::nn::functional::cross_entropy(logits, labels).backward();
    return logits.argmax(1).eq(labels).to(torch::kFloat).mean();
  }

  torch::Device device;
  cudaStream_t stream;
  torch::nn::Sequential module;
  std::unique_ptr<torch::optim::SGD> optimizer;
  torch::Tensor flat;
  troupe::Tensor gradients;
};

}  // namespace

int main() try {
  const troupe::Runtime runtime(
      {.workers = std::max(2, troupe::gpu_count()), .backend = troupe::Backend::cuda});
  std::vector<Copy> copies;
  troupe::Tensors gradients;
  for (const troupe::Worker& worker : runtime.workers())
    gradients.push_back(copies.emplace_back(worker).gradients);
  // From here on, each replica draws its own samples.
  for (const troupe::Worker& worker : runtime.workers()) {
    at::Generator generator = at::globalContext().defaultGenerator(copies[worker.index()].device);
    generator.set_current_seed(runtime.world().rank_of(worker));
  }

  torch::Tensor accuracy;
  for (int step = 0; step < 300; ++step) {
    for (Copy& copy : copies) {
      accuracy = copy.backward();
      troupe::reclaim(copy.gradients, copy.stream);  // troupe's work follows libtorch's,
    }
    runtime.world().all_reduce(gradients, troupe::ReduceOp::mean);
    for (Copy& copy : copies) {
      troupe::lend(copy.gradients, copy.stream);  // and libtorch's follows troupe's.
      copy.optimizer->step();
    }
  }

  // The other way round: libtorch reads a tensor of troupe's.
  const torch::Tensor doubled =
      at::fromDLPack(troupe::to_dlpack(gradients[0] * 2, copies[0].stream));
  if (!doubled.equal(copies[0].flat * 2))
    throw std::runtime_error("the two libraries see different values");
  if (!copies[0].module->parameters()[0].cpu().equal(copies.back().module->parameters()[0].cpu()))
    throw std::runtime_error("the replicas differ");
  std::printf("the replicas are identical\naccuracy on generated data %.4f\n",
              accuracy.item<float>());
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "libtorch_module: %s\n", error.what()));
  return 1;
}
