// Trains the network of train_mlp for one epoch, with the hand-written backward pass of mlp.cpp.
#include <cstdio>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "dataset.hpp"
#include "flags.hpp"
#include "mlp.hpp"

using namespace troupe;

int main(int argc, char** argv) try {
  Options options;
  std::string data = "/usr/share/datasets/fashion-mnist";
  example::Flags flags("Trains a small network with a backward pass that is written by hand.");
  flags.add_runtime(options);
  flags.add("--data", data, "A folder with four IDX files, gzipped or not");
  if (const auto status = flags.parse(argc, argv)) return *status;

  const example::Dataset set = example::load_dataset(data);
  const Runtime runtime(options);
  DataParallel trainer(
      runtime.world(),
      example::mlp_parameters(runtime.worker(0), {set.pixels, 512, 512, set.classes}, /*seed=*/1),
      [&](const Replica& replica, const Tensors& shard) {
        const Tensor x = cast(shard[0], DType::f32) * set.scale;
        return example::mlp_backward(replica, /*layers=*/3, x, shard[1]);
      });
  Loader loader(runtime.world(), {set.train.images, set.train.labels});
  while (loader.position() < loader.size()) trainer.step(loader.next(), /*rate=*/0.05);

  const double loss = trainer.take_loss().get();
  if (runtime.process() == 0) fmt::print("mean loss {:.4f}\n", loss);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "train_by_hand: %s\n", error.what()));
  return 1;
}
