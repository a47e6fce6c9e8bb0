// Every op, in f32 and bf16, on shapes of many kinds. torch_ops.py checks the results and times the
// same cases.
//
//   ops [TEXT]    the cases whose names hold TEXT
//   ops --list    the ops
//   ops --small   all cases, but small and on the host, to try them out
#include "op_cases.hpp"

namespace {

using namespace troupe;

double bytes_of(const Tensors& tensors) {
  double bytes = 0;
  for (const Tensor& tensor : tensors)
    bytes += static_cast<double>(tensor.count() * size_of(tensor.dtype()));
  return bytes;
}

bool is_made_of_others(const std::string& op) {
  return std::ranges::any_of(
      std::array{"sgd_", "sample", "mse_loss", "binary_cross", "var", "stddev", "logsumexp",
                 "batch_norm", "group_norm", "quantize"},
      [&](const char* name) { return op.starts_with(name); });
}

class OpBench {
 public:
  OpBench(bool is_small, bool fuses)
      : is_small_(is_small),
        runtime_({.workers = 1,
                  .backend = is_small ? Backend::host : Backend::cuda,
                  .fuse = fuses,
                  .compile = Compilation::at_once}),
        maker_(worker(), is_small ? 1 << 23 : 1 << 27) {}

  void measure_copy() {
    const Tensor from = worker().zeros({is_small_ ? 1 << 10 : 1 << 28}), to = empty_like(from);
    copy_seconds_ = time([&] { copy_(to, from); }).median() / bytes_of({from, to});
  }

  void measure(const std::string& name, const bench::OpCase& each, DType type) const {
    const Tensors inputs = maker_.make(each.inputs, type);
    Tensors results = each.run(inputs, each.n);
    bench::describe_case(name,
                         R"("op": ")" + each.op + R"(", "n": )" + std::to_string(each.n) + ", ",
                         type, each.inputs, results);
    // A gather reads only the rows that it writes, and those of a repeated index come from the
    // cache.
    const double bytes = bytes_of(results) + bytes_of(each.op == "gather_rows" ? results : inputs);
    bench::report(name, "troupe", "us", time([&] {
                    results = each.run(inputs, each.n);
                    // Or the next call would fuse with this one, or leave it out.
                    if (is_made_of_others(each.op))
                      worker().launch({.reads = results}, [](LaunchContext& /*context*/) {});
                  }),
                  1e6);
    if (each.streams) bench::report_one(name, "copy", "us", bytes * copy_seconds_ * 1e6);
  }

 private:
  Worker worker() const { return runtime_.worker(0); }
  bench::Samples time(const std::function<void()>& work) const {
    return bench::device_samples(worker(), is_small_ ? 1 : 3, is_small_ ? 1 : 4, work);
  }

  bool is_small_;
  Runtime runtime_;
  bench::InputMaker maker_;
  /// For each byte that is read or written.
  double copy_seconds_ = 0;
};

void measure(const std::string& argument) {
  const bool is_small = argument == "--small";
  const std::vector<bench::OpCase> cases = bench::op_cases(is_small ? 1024 : 1);
  if (argument == "--list") {
    for (const bench::OpCase& each : cases) std::puts(each.op.c_str());
    return;
  }
  // Ops that are made of others rely on fusion. The rest go without, or only the last of their
  // repeats would run.
  for (const bool fuses : {false, true}) {
    OpBench bench(is_small, fuses);
    bench.measure_copy();
    for (const bench::OpCase& each : cases) {
      if (fuses != is_made_of_others(each.op)) continue;
      for (const DType type : {DType::f32, DType::bf16}) {
        const bool is_logic = each.op.starts_with("logical_");
        const std::string name = "op " + each.op + ", " +
                                 (is_logic ? "" : std::string(to_string(type)) + ' ') + each.label;
        if ((is_small || name.find(argument) != std::string::npos) &&
            (!is_logic || type == DType::f32))
          bench.measure(name, each, type);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run([&] { measure(argc > 1 ? argv[1] : ""); });
}
