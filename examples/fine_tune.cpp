// Fine-tunes a classifier that torch.export has saved, on every GPU. Under mpirun, the same program
// trains across processes and machines.
#include <cstdio>

#include <fmt/core.h>

#include "flags.hpp"
#include "progress.hpp"
#include "rows.hpp"

using namespace troupe;

int main(int argc, char** argv) try {
  Options options;
  std::string path, inputs, labels, save;
  int epochs = 3, batch = 64;
  double rate = 5e-5;
  bool in_bf16 = false;
  example::Flags flags("Fine-tunes a .pt2 file, whose first output is logits of [batch, classes].");
  flags.add_runtime(options);
  flags.add("--model", path, "The .pt2 file, exported in training mode with a dynamic first axis");
  flags.add("--inputs", inputs, "An .npy file for each of its inputs, with commas");
  flags.add("--labels", labels, "An .npy file with each sample's class");
  flags.add("--save", save, "A safetensors file to write, for load_state_dict");
  flags.add("--epochs", epochs, 1, 1 << 20, "Passes over the data");
  flags.add("--batch", batch, 1, 1 << 30, "Samples per step, over all workers");
  flags.add("--rate", rate, "AdamW's, at the start. It falls to 0");
  flags.add("--bf16", in_bf16, "Compute the products in bf16");
  if (const auto status = flags.parse(argc, argv)) return *status;
  if (path.empty() || inputs.empty() || labels.empty() || save.empty())
    throw std::runtime_error("give --model, --inputs, --labels and --save");

  const ImportedModel model = import_model(path);
  const HostArrays data = example::map_rows(inputs + "," + labels);
  const Runtime runtime(options);
  const bool speaks = runtime.process() == 0;
  if (speaks) example::require_writable(save);
  if (speaks) fmt::print("{}\n", runtime.describe());

  const auto losses = [&](const Weights& weights, const Tensors& shard) {
    return cross_entropy(model(weights, {shard.begin(), shard.end() - 1})[0], shard.back()).loss;
  };
  DataParallel trainer(runtime.world(), model.parameters(), losses,
                       {.optimizer = AdamW{},
                        .compute = in_bf16 ? DType::bf16 : DType::f32,
                        .clip_norm = 1,
                        .buffers = model.buffers()});
  Loader loader(runtime.world(), data, {.batch = batch});
  const auto done = [&] {
    return static_cast<double>(loader.position()) / static_cast<double>(loader.size());
  };
  example::Progress progress("samples", 0, epochs * loader.size());
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    while (done() < epoch) {
      const double own_rate = rate * (1 - (done() / epochs));
      trainer.step(loader.next(), own_rate);
    }
    const double loss = trainer.take_loss().get();
    if (speaks)
      progress.print(fmt::format("epoch {}/{}  loss {:.4f}", epoch, epochs, loss),
                     loader.position());
  }
  const NamedArrays tuned = model.state_dict(trainer);
  if (speaks) save_safetensors(save, tuned, {{"format", "pt"}});
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "fine_tune: %s\n", error.what()));
  return 1;
}
