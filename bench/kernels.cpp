// The memory-bound kernels and a fused expression, beside a device copy.
// Bandwidth counts every input and output once.
#include <cmath>
#include <functional>
#include <numeric>

#include "measure.hpp"
#include "raw_cuda.hpp"

namespace {

using namespace troupe;
using Line = std::vector<double>;

constexpr int rounds = 7;
constexpr int calls = 10;

double total(const Line& x) { return std::accumulate(x.begin(), x.end(), 0.0); }

struct Kernel {
  const char* name;
  Tensor (*run)(const Tensor&, const Into&);
  /// The axis of the input, and of the output, that picks one line of each.
  int in_axis, out_axis;
  Line (*reference)(Line);
};

const std::array<Kernel, 6> kernels{{
    {"sigmoid", sigmoid, 0, 0,
     [](Line x) {
       for (double& value : x) value = 1 / (1 + std::exp(-value));
       return x;
     }},
    {"softmax", softmax, 0, 0,
     [](Line x) {
       for (double& value : x) value = std::exp(value);
       const double sum = total(x);
       for (double& value : x) value /= sum;
       return x;
     }},
    {"row_sum", [](const Tensor& x, const Into& out) { return sum(x, 1, out); }, 0, 0,
     [](Line x) { return x = {total(x)}; }},
    {"column_sum", [](const Tensor& x, const Into& out) { return sum(x, 0, out); }, 1, 0,
     [](Line x) { return x = {total(x)}; }},
    {"row_argmax", [](const Tensor& x, const Into& out) { return argmax(x, 1, out); }, 0, 0,
     [](Line x) { return x = {static_cast<double>(std::ranges::max_element(x) - x.begin())}; }},
    {"transpose",
     [](const Tensor& x, const Into& out) {
       return out.tensor().defined() ? copy_(out.tensor(), transpose(x)) : clone(transpose(x));
     },
     0, 1, [](Line x) { return x; }},
}};

struct Cell {
  const Kernel* kernel;
  DType type;
  Shape shape;

  std::string name() const {
    return "kernel " + std::string(kernel->name) + ' ' + std::string(to_string(type)) + ' ' +
           std::to_string(shape[0]) + 'x' + std::to_string(shape[1]);
  }
};

std::vector<Cell> all_cells() {
  std::vector<Cell> cells;
  for (const DType type : {DType::f32, DType::bf16}) {
    for (const Shape& shape :
         {Shape{65'536, 4096}, Shape{262'144, 1000}, Shape{16'777'216, 10}, Shape{64, 4'194'304}}) {
      for (const Kernel& kernel : kernels) cells.push_back({&kernel, type, shape});
    }
  }
  return cells;
}

void measure_copy() {
  constexpr std::size_t bytes = std::size_t{1} << 30;
  const bench::RawStream stream;
  const auto from = bench::device_memory(bytes);
  const auto to = bench::device_memory(bytes);
  bench::check(cudaMemsetAsync(from.get(), 0x5a, bytes, stream.get()));
  bench::Samples rates;
  for (int round = 0; round < rounds; ++round) {
    rates.add(2e-9 * bytes / stream.seconds(calls, [&] {
      bench::check(
          cudaMemcpyAsync(to.get(), from.get(), bytes, cudaMemcpyDeviceToDevice, stream.get()));
    }));
  }
  bench::report("device copy", "raw", "GB/s", rates);
}

void check_result(const Cell& cell, const Tensor& x, const Tensor& y) {
  const Kernel& kernel = *cell.kernel;
  const auto line = [](const Tensor& tensor, int axis, std::int64_t index) {
    return cast(select(tensor, axis, index), DType::f64).download<double>().get();
  };
  const double share = y.dtype() == DType::i64 ? 0 : y.dtype() == DType::bf16 ? 1e-2 : 1e-4;
  const std::int64_t last = x.size(kernel.in_axis) - 1;
  for (const std::int64_t index : {last / 3, last}) {
    const Line in = line(x, kernel.in_axis, index);
    const Line got = line(y, kernel.out_axis, index);
    const Line want = kernel.reference(in);
    // A sum may cancel, so its error goes by the size of its terms.
    const double floor = want.size() == 1 ? std::sqrt(in.size()) / 10 : 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      if (!(std::abs(got.at(i) - want[i]) <= share * (std::abs(want[i]) + floor)))
        bench::require(false, cell.name());
    }
  }
}

double gigabytes(const std::vector<Tensor>& tensors) {
  std::size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.count() * size_of(tensor.dtype());
  return static_cast<double>(bytes) / 1e9;
}

void report_rate(const std::string& name, const Worker& worker, double size,
                 const std::function<void()>& work) {
  bench::Samples rates;
  for (int round = 0; round < rounds; ++round)
    rates.add(size / bench::device_seconds(worker, calls, work));
  bench::report(name, "troupe", "GB/s", rates);
}

// Eight eager ops on tensors of 1 GiB. With one input, that stands for all three.
void measure_expression(const Worker& worker, DType type, int inputs) {
  const Shape shape{static_cast<std::int64_t>((1 << 30) / size_of(type))};
  std::vector<Tensor> tensors;
  tensors.reserve(inputs + 1);
  for (int i = 0; i < inputs; ++i) tensors.push_back(worker.random(shape, Normal{}, type));
  const Tensor a = tensors[0], b = tensors[1 % inputs], c = tensors[2 % inputs];
  const Tensor y = tensors.emplace_back(worker.full(shape, NAN, type));
  const auto work = [&] {
    add(sigmoid((a * b) + c) * (a - 0.5), abs(b) * 2, into(y));
    // Or the next call would join this one, and make it unnecessary.
    worker.stream().record();
  };

  // Meanwhile, its kernel is compiled, maybe after those of some shorter runs.
  for (const auto warm = bench::Clock::now() + std::chrono::seconds(3);
       bench::Clock::now() < warm;) {
    work();
    worker.synchronize();
  }
  fill_(y, NAN);
  worker.synchronize();
  work();
  const auto tail = [&](const Tensor& x) {
    return cast(slice(x, 0, shape[0] - 5000, shape[0]), DType::f64);
  };
  const Line as = tail(a).download<double>().get(), bs = tail(b).download<double>().get();
  Line wanted = tail(c).download<double>().get();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    wanted[i] =
        ((as[i] - 0.5) / (1 + std::exp(-(as[i] * bs[i]) - wanted[i]))) + (std::abs(bs[i]) * 2);
  }
  const std::string name =
      "expression " + std::string(to_string(type)) + ", " + std::to_string(inputs) + " in";
  const double error =
      bench::relative_error(cast(tail(y), DType::f32).download<float>().get(), wanted);
  bench::require(error < (type == DType::f32 ? 1e-6 : 1e-2), name);
  report_rate(name, worker, gigabytes(tensors), work);
}

void measure() {
  measure_copy();
  for (const DType type : {DType::f32, DType::bf16}) {
    const Runtime runtime({.workers = 1, .backend = Backend::cuda});
    for (const int inputs : {3, 1}) measure_expression(runtime.worker(0), type, inputs);
  }

  // Otherwise, repeats of one op into one tensor would be merged into the last.
  const Runtime runtime({.workers = 1, .backend = Backend::cuda, .fuse = false});
  const Worker worker = runtime.worker(0);
  for (const Cell& cell : all_cells()) {
    const Tensor x = worker.random(cell.shape, Normal{}, cell.type);
    const Tensor y = fill_(cell.kernel->run(x, {}), -1);
    cell.kernel->run(x, into(y));
    check_result(cell, x, y);
    report_rate(cell.name(), worker, gigabytes({x, y}), [&] { cell.kernel->run(x, into(y)); });
  }
}

}  // namespace

int main() { return bench::run(measure); }
