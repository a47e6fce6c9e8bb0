// Products and pinned transfers, beside calling cuBLASLt and CUDA directly. The two sides take
// turns, since a hot card slows its clock.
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

// Sizes are m, n and k. One of a few rows has its right side transposed, as in a layer.
void compare_product(const Worker& worker, const char* name, std::array<std::int64_t, 3> sizes,
                     DType type, cudaDataType_t cuda_type,
                     cublasComputeType_t compute = CUBLAS_COMPUTE_32F) {
  const auto [m, n, k] = sizes;
  const bool thin = m < n;
  const Tensor a = worker.random({m, k}, Normal{}, type);
  const Tensor stored = worker.random({n, k}, Normal{}, type);
  const Tensor b = thin ? transpose(stored) : stored;
  const Tensor c = worker.empty({m, n}, type);
  const std::size_t size = size_of(type);
  const std::array plain{bench::device_memory(m * k * size), bench::device_memory(n * k * size),
                         bench::device_memory(m * n * size)};
  exchange(a, plain[0].get(), true);
  exchange(stored, plain[1].get(), true);
  const bench::RawStream stream;
  const bench::RawProduct direct({.c = plain[2].get(),
                                  .a = plain[0].get(),
                                  .b = plain[1].get(),
                                  .m = m,
                                  .n = n,
                                  .k = k,
                                  .b_transposed = thin,
                                  .type = cuda_type,
                                  .compute = compute},
                                 /*tune=*/thin);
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
  compare_product(worker, "product bf16 8192", {8192, 8192, 8192}, DType::bf16, CUDA_R_16BF);
  compare_product(worker, "product f16 8192", {8192, 8192, 8192}, DType::f16, CUDA_R_16F);
  compare_product(worker, "product TF32 8192", {8192, 8192, 8192}, DType::f32, CUDA_R_32F,
                  CUBLAS_COMPUTE_32F_FAST_TF32);
  compare_product(worker, "product f32 4096", {4096, 4096, 4096}, DType::f32, CUDA_R_32F);
  compare_product(worker, "product f64 4096", {4096, 4096, 4096}, DType::f64, CUDA_R_64F,
                  CUBLAS_COMPUTE_64F);
  for (const std::int64_t m : {1, 16}) {
    for (const auto& [n, k] :
         {std::pair(512, 4096), {4096, 4096}, {4096, 14'336}, {32'000, 4096}, {65'536, 1024}}) {
      const std::string name =
          "thin product " + std::to_string(m) + "x" + std::to_string(n) + "x" + std::to_string(k);
      compare_product(worker, name.c_str(), {m, n, k}, DType::bf16, CUDA_R_16BF);
    }
  }
  compare_transfers(worker);
}

}  // namespace

int main() { return bench::run(measure); }
