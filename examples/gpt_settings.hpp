// What train_gpt is asked to do, from its flags and from the checkpoint that it resumes.
#pragma once

#include <optional>

#include "gpt.hpp"

namespace example {

struct GptSettings {
  troupe::Options runtime;
  std::string text = "/usr/share/games/fortunes/cookie", tokens;
  std::string model = "tiny", weights;
  std::string save, resume;
  std::int64_t steps = 300, stop_after = 0, seed = 1;
  int stages = 1, tensor_workers = 1;
  /// 0 leaves it to the trainer.
  int micro_batches = 0;
  std::string schedule = "1f1b";
  bool shard_optimizer = false, shard_weights = false;
  /// Where these are 0, `fit_model` sets them.
  std::int64_t batch = 0, context = 0;
  GptShape shape{};
  /// The highest, which is reached after the warm-up.
  double rate = 0;

  /// The exit status, if the program should end: after the help, or after a message.
  std::optional<int> parse(int argc, char** argv);
  /// Chooses the rest, for a corpus with these tokens.
  void fit_model(std::int64_t vocabulary, std::int64_t training_size);
  /// What `--resume` needs to know.
  troupe::Metadata metadata() const;
};

}  // namespace example
