// Sharded weights that travel in 8 bits, beside plain replicas.
#include <sstream>

#include "support/layouts.hpp"

namespace troupe::test {
namespace {

std::vector<Parameter> matrices_of_each_use(const Worker& worker) {
  Generator generator{7};
  const auto drawn = [&](const Shape& shape, DType type = DType::f32) {
    return worker.random(shape, Normal{0, 0.2}, type, &generator);
  };
  std::vector<Parameter> all{{"tied", drawn({16, 32})},   {"up", drawn({48, 32})},
                             {"gain", drawn({48})},       {"turned", drawn({48, 32})},
                             {"halves", drawn({64, 32})}, {"frozen", drawn({32, 32}, DType::bf16)}};
  // Only the last shard has the value that decides the scale.
  fill_(select(select(all[1].initial, 0, 47), 0, 31), 3);
  return all;
}

// Those of the first worker.
int count_gathers(const DataParallel& trainer, const std::string& type) {
  const std::string text = trainer.dump();
  std::istringstream lines(text.substr(0, text.find("\nworker")));
  int count = 0;
  for (std::string line; std::getline(lines, line);)
    count +=
        testing::Value(line, testing::ContainsRegex("all_gather.* -> %[0-9]+ " + type)) ? 1 : 0;
  return count;
}

}  // namespace

void check_float8_gathers(const Group& group) {
  const Worker worker = group.workers()[0];
  bool reads_up = false, waits = false;
  const auto model = [&](const Weights& w, const Tensors& in) {
    const Tensor hidden = linear(gather_rows(w["tied"], in[0]), w["up"]) * w["gain"];
    Tensor x = matmul(hidden, w["turned"]);
    if (waits) stop_gradient(x).download().get();
    for (const Tensor& half : split(w["halves"], 2, 0)) x = x + linear(x, half);
    if (reads_up) x = x + select(w["up"], 0, 5);
    return cross_entropy(linear(linear(x, w["frozen"]), w["tied"]), in[0]).loss;
  };
  DataParallelOptions options{.compute = DType::bf16,
                              .groups = {{.names = {"frozen"}, .frozen = true}}};
  options.fp8 = true;
  options.fp8_least_size = 4;
  DataParallel plain(group, matrices_of_each_use(worker), model, options);
  options.shard_weights = true;
  DataParallel sharded(group, matrices_of_each_use(worker), model, options);
  const Batch batch = shard(group, {remainder(worker.arange(0, 5 * group.size()), 16)});
  const auto step = [&] {
    plain.restore(sharded.state());
    for (DataParallel* each : {&plain, &sharded}) each->step(batch, 0.5);
    EXPECT_TRUE(same_state(sharded.state(), plain.state(), 1e-5));
  };

  for (int i = 0; i < 3; ++i) step();
  // Both passes take four matrices in 8 bits. In bf16 they take the gain and the halves, and the
  // forward one takes the embedding.
  EXPECT_EQ(count_gathers(sharded, "e4m3"), 8) << sharded.dump();
  EXPECT_EQ(count_gathers(sharded, "bf16"), 5);

  const bool has_last_rank = group.rank_of(group.workers().back()) + 1 == group.size();
  reads_up = has_last_rank;
  step();
  EXPECT_EQ(count_gathers(sharded, "e4m3"), 8);
  EXPECT_EQ(count_gathers(sharded, "bf16"), 6);
  waits = has_last_rank;
  step();
  EXPECT_NEAR(sharded.evaluate(batch).get().at("loss"), plain.evaluate(batch).get().at("loss"),
              1e-2);
}

}  // namespace troupe::test
