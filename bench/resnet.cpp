// Trains and serves torchvision's ResNet-50, in bf16. torch_resnet.py does the same from what this
// prints. With --small it takes small images, in f32 on the host, to check the two against each
// other.
#include <fmt/ranges.h>

#include "op_inputs.hpp"

namespace {

using namespace troupe;

constexpr std::int64_t classes = 1000;
constexpr double rate = 1e-3;

struct Unit {
  std::string name;
  std::int64_t inputs, outputs, kernel, stride = 1;
};
/// A convolution with its batch norm.
using Apply = std::function<Tensor(const Unit&, const Tensor&)>;

Tensor features(const Tensor& images, const Apply& apply) {
  Tensor x = max_pool2d(relu(apply({"stem", 3, 64, 7, 2}, images)), 3, 2, 1);
  std::int64_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      const std::string at = fmt::format("{}.{}.", width, block);
      const std::int64_t stride = block == 0 && width > 64 ? 2 : 1, inputs = x.size(1);
      Tensor y = relu(apply({at + "in", inputs, width, 1}, x));
      y = relu(apply({at + "middle", width, width, 3, stride}, y));
      y = apply({at + "out", width, 4 * width, 1}, y);
      x = relu(y + (block == 0 ? apply({at + "skip", inputs, 4 * width, 1, stride}, x) : x));
    }
    width *= 2;
  }
  return reshape(adaptive_avg_pool2d(x, 1), {x.size(0), x.size(1)});
}

Tensor convolved(const Unit& unit, const Tensor& x, const Tensor& filter, const Tensor& bias = {}) {
  return conv2d(x, filter, bias, unit.stride, unit.kernel / 2);
}

class ResNet {
 public:
  ResNet(const Worker& worker, std::int64_t side, DType type)
      : worker_(worker), maker_(worker, 1 << 25), side_(side), type_(type) {
    const auto add = [&](const std::string& name, const Shape& shape) {
      // The values are even over (-2, 2).
      const double scale =
          std::sqrt(0.75 * static_cast<double>(shape[0]) / static_cast<double>(shape.count()));
      parameters_.push_back({name, maker_.make({{shape}}, DType::f32)[0] * scale});
    };
    features(worker.empty({0, 3, side, side}), [&](const Unit& unit, const Tensor& x) {
      add(unit.name, {unit.outputs, unit.inputs, unit.kernel, unit.kernel});
      Tensor y = convolved(unit, x, parameters_.back().initial);
      const auto vector = [&](double value) { return worker.full({unit.outputs}, value); };
      // A small last gain keeps the deep sum steady, as it is after training.
      parameters_.push_back({unit.name + ".gain", vector(unit.name.ends_with("out") ? 0.25 : 1)});
      parameters_.push_back({unit.name + ".bias", vector(0)});
      buffers_.push_back({unit.name + ".mean", vector(0)});
      buffers_.push_back({unit.name + ".variance", vector(1)});
      return y;
    });
    add("head", {classes, 2048});
    parameters_.push_back({"head.bias", worker.zeros({classes})});
  }

  /// Returns the losses of the first steps.
  std::vector<double> train(std::int64_t batch, bool is_timed) const {
    const Tensors data{images(batch), remainder(worker_.arange(0, batch) * 7, classes)};
    const bench::Clock::time_point start = bench::Clock::now();
    worker_.reset_peak_memory();
    const std::size_t earlier_bytes = worker_.memory().peak;
    DataParallel trainer(worker_, parameters_, losses, {.compute = type_, .buffers = buffers_});
    std::vector<double> first;
    while (first.size() < 3) {
      trainer.step({data}, rate);
      first.push_back(trainer.take_loss().get());
      const std::chrono::duration<double> taken = bench::Clock::now() - start;
      if (is_timed && first.size() == 1)
        bench::report_one("resnet50 first step", "troupe recorded", "s", taken.count());
    }
    if (!is_timed) return first;
    const auto steps = [&] {
      for (int step = 0; step < 10; ++step) trainer.step({data}, rate);
      trainer.take_loss().get();
    };
    bench::warm_up(steps);
    bench::compare("resnet50", {{"troupe recorded", steps}}, /*rounds=*/5, 10, "us a step");
    const MemoryInfo memory = worker_.memory();
    bench::report_one(
        "resnet50 memory", "troupe recorded", "GiB",
        static_cast<double>(memory.peak + memory.peak_scratch - earlier_bytes) / (1 << 30));
    return first;
  }

  /// With each batch norm folded into its convolution. Returns the mean size of a logit.
  double infer(std::int64_t batch, bool is_timed) const {
    NamedTensors given, folded;
    for (const auto* list : {&parameters_, &buffers_}) {
      for (const auto& [name, values] : *list) given[name] = values;
    }
    for (const auto& [name, values] : parameters_) {
      if (name.starts_with("head")) folded[name] = cast(values, type_);
      if (values.rank() != 4) continue;
      const Tensor factor = given[name + ".gain"] * rsqrt(given[name + ".variance"] + 1e-5);
      folded[name] = channels_last(cast(values * reshape(factor, {-1, 1, 1, 1}), type_));
      folded[name + ".bias"] =
          cast(given[name + ".bias"] - (given[name + ".mean"] * factor), type_);
    }
    const Tensor input = images(batch);
    Tensor logits;
    const Program program = record([&] {
      const Tensor x = features(input, [&](const Unit& unit, const Tensor& in) {
        return convolved(unit, in, folded[unit.name], folded[unit.name + ".bias"]);
      });
      logits = linear(x, folded["head"], folded["head.bias"]);
    });
    program.run();
    if (is_timed) {
      bench::warm_up([&] {
        program.run();
        worker_.synchronize();
      });
      bench::report(fmt::format("resnet50 serving {}", batch), "troupe recorded", "us",
                    bench::device_samples(worker_, 7, 20, [&] { program.run(); }), 1e6);
    }
    return mean(abs(cast(logits, DType::f64))).item<double>().get();
  }

 private:
  static Tensor channels_last(const Tensor& x) {
    return permute(contiguous(permute(x, {0, 2, 3, 1})), {0, 3, 1, 2});
  }
  Tensor images(std::int64_t batch) const {
    return channels_last(maker_.make({{{batch, 3, side_, side_}}}, type_)[0]);
  }

  static Tensor losses(const Weights& weights, const Tensors& shard) {
    const Tensor x = features(shard[0], [&](const Unit& unit, const Tensor& in) {
      const Weights w = weights.within(unit.name);
      return batch_norm(convolved(unit, in, weights[unit.name]), w[".mean"], w[".variance"],
                        w[".gain"], w[".bias"], /*training=*/true);
    });
    return cross_entropy(linear(x, weights["head"], weights["head.bias"]), shard[1]).loss;
  }

  Worker worker_;
  bench::InputMaker maker_;
  std::int64_t side_;
  DType type_;
  std::vector<Parameter> parameters_, buffers_;
};

}  // namespace

int main(int argc, char** argv) {
  return bench::run([&] {
    // A cache that an earlier run has filled would shorten the first step.
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet
    setenv("TROUPE_CACHE", "", /*replace=*/1);
    const bool is_small = argc > 1 && std::string_view(argv[1]) == "--small";
    const Runtime runtime({.workers = 1, .backend = is_small ? Backend::host : Backend::cuda});
    const std::int64_t side = is_small ? 64 : 224, batch = is_small ? 4 : 128,
                       served = is_small ? 2 : 64;
    const ResNet model(runtime.worker(0), side, is_small ? DType::f32 : DType::bf16);
    const std::vector<double> losses = model.train(batch, !is_small);
    fmt::print(
        R"({{"case": "resnet50", "side": {}, "batch": {}, "losses": {}, "served": [[1, {}], [{}, {}]]}})"
        "\n",
        side, batch, losses, model.infer(1, !is_small), served, model.infer(served, !is_small));
  });
}
