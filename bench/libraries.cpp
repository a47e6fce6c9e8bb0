// What troupe hands to CUDA's libraries, beside calling them directly: large products through
// cuBLASLt, and pinned transfers. The two sides take turns, since a hot card slows its clock.
#include <cstring>

#include "measure.hpp"
#include "raw_product.hpp"

namespace {

using namespace troupe;
using bench::check;
using bench::Samples;

constexpr int rounds = 15;

template <class Raw, class Ours>
void compare(const char* name, const Raw& raw, const Ours& ours) {
  Samples raw_seconds;
  Samples our_seconds;
  for (int round = 0; round < rounds; ++round) {
    if (round % 2 == 0) raw_seconds.add(raw());
    our_seconds.add(ours());
    if (round % 2 == 1) raw_seconds.add(raw());
  }
  bench::report(name, "raw", "us", raw_seconds, 1e6);
  bench::report(name, "troupe", "us", our_seconds, 1e6);
}

// A tensor's bytes, in plain device memory or back from there.
void exchange(const Tensor& tensor, void* plain, bool to_plain) {
  tensor.worker().launch({.writes = {tensor}}, [=](LaunchContext& context) {
    void* own = context.write<void>(tensor);
    check(cudaMemcpyAsync(to_plain ? plain : own, to_plain ? own : plain,
                          tensor.count() * size_of(tensor.dtype()), cudaMemcpyDefault,
                          static_cast<cudaStream_t>(context.native_stream())));
  });
  tensor.worker().synchronize();
}

void compare_product(const Worker& worker, const char* name, std::int64_t n, DType type,
                     cudaDataType_t cuda_type, cublasComputeType_t compute) {
  const Tensor a = worker.random({n, n}, Normal{}, type);
  const Tensor b = worker.random({n, n}, Normal{}, type);
  const Tensor c = empty_like(a);
  const std::size_t bytes = a.count() * size_of(type);
  const std::array plain{bench::device_memory(bytes), bench::device_memory(bytes),
                         bench::device_memory(bytes)};
  exchange(a, plain[0].get(), true);
  exchange(b, plain[1].get(), true);
  const bench::RawStream stream;
  const bench::RawProduct direct({.c = plain[2].get(),
                                  .a = plain[0].get(),
                                  .b = plain[1].get(),
                                  .m = n,
                                  .n = n,
                                  .k = n,
                                  .type = cuda_type,
                                  .compute = compute},
                                 /*tune=*/false);
  const auto raw = [&] { return stream.seconds(10, [&] { direct.run(stream.get()); }); };
  const MatmulOptions options{.tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32};
  const auto ours = [&] {
    return bench::device_seconds(worker, 10, [&] { matmul(a, b, options, into(c)); });
  };

  raw();
  ours();
  const Tensor theirs = empty_like(c);
  exchange(theirs, plain[2].get(), false);
  const Tensor error = norm(cast(c - theirs, DType::f64)) / norm(cast(c, DType::f64));
  bench::require(error.item<double>().get() < 1e-2, name);
  compare(name, raw, ours);
}

void compare_transfers(const Worker& worker) {
  constexpr std::int64_t bytes = 256 << 20;
  const Tensor pinned = fill_(worker.empty_pinned({bytes}, DType::u8), 3);
  const Tensor resident = copy_(worker.empty({bytes}, DType::u8), pinned);
  bench::require(copy_(pinned, resident + 1).host_data<std::uint8_t>().get().back() == 4,
                 "transfer");

  void* host = nullptr;
  check(cudaMallocHost(&host, bytes));
  const std::shared_ptr<void> owner(host, cudaFreeHost);
  std::memset(host, 3, bytes);
  const auto device = bench::device_memory(bytes);
  const bench::RawStream stream;
  for (const bool up : {true, false}) {
    const auto raw = [&] {
      check(cudaMemcpyAsync(up ? device.get() : host, up ? host : device.get(), bytes,
                            cudaMemcpyDefault, stream.get()));
    };
    const auto ours = [&] { copy_(up ? resident : pinned, up ? pinned : resident); };
    compare(
        up ? "transfer up" : "transfer down", [&] { return stream.seconds(3, raw); },
        [&] { return bench::device_seconds(worker, 3, ours); });
  }
}

void measure() {
  const Runtime runtime({.workers = 1, .backend = Backend::cuda});
  const Worker worker = runtime.worker(0);
  compare_product(worker, "product bf16 8192", 8192, DType::bf16, CUDA_R_16BF, CUBLAS_COMPUTE_32F);
  compare_product(worker, "product f16 8192", 8192, DType::f16, CUDA_R_16F, CUBLAS_COMPUTE_32F);
  compare_product(worker, "product TF32 8192", 8192, DType::f32, CUDA_R_32F,
                  CUBLAS_COMPUTE_32F_FAST_TF32);
  compare_product(worker, "product f32 4096", 4096, DType::f32, CUDA_R_32F, CUBLAS_COMPUTE_32F);
  compare_product(worker, "product f64 4096", 4096, DType::f64, CUDA_R_64F, CUBLAS_COMPUTE_64F);
  compare_transfers(worker);
}

}  // namespace

int main() { return bench::run(measure); }
