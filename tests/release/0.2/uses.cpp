// Training, serving and files. It writes its files into the current folder.
#include <array>
#include <fstream>

#include "../0.1/check.hpp"

namespace frozen {
namespace {

void a_plain_loop() {
  const Runtime runtime(two_quiet_workers());
  const Tensor start = floats_on(runtime.worker(0), {1, 2});
  const std::vector<Parameter> parameters{{"a.w", start}, {"a.bias", start}, {"fixed", start}};
  const OptimizerOptions options{
      .optimizer = Sgd{.momentum = 0, .weight_decay = 1},
      .compute = DType::f32,
      .clip_norm = 100,
      .groups = {{.names = {"*.bias"}, .weight_decay = 0, .rate_factor = 2},
                 {.names = {"fixed"}, .frozen = true}},
      .buffers = {{"seen", start}}};
  Optimizer optimizer(parameters, options);
  const auto model = [](const Weights& w) { return w.within("a.")["w"] * 3 + w["fixed"]; };
  CHECK_VALUES(optimizer.backward(model), {12});
  CHECK_VALUES(optimizer.gradient("a.w"), {3, 3});
  fill_(optimizer.gradient("a.bias"), 4);
  fill_(optimizer.buffer("seen"), 9);
  optimizer.step(0.5);
  CHECK_VALUES(optimizer.weight("a.w"), {-1, -0.5});
  CHECK_VALUES(optimizer.weights().at(1), {-3, -2});
  CHECK_VALUES(optimizer.named_weights().to(runtime.worker(1))["fixed"], {1, 2});
  CHECK(optimizer.named_weights().within("a.").all().contains("w"));
  const OptimizerStats stats = optimizer.stats().get();
  CHECK(stats.steps == 1 && stats.skipped_steps == 0);
  CHECK(about_equal(stats.gradient_norm, std::sqrt(50.0)));

  save_checkpoint("plain.checkpoint", optimizer, nullptr, {{"note", "kept"}});
  Optimizer other(parameters, options);
  CHECK(load_checkpoint("plain.checkpoint", other).at("note") == "kept");
  CHECK_VALUES(other.buffer("seen"), {9, 9});
  const NamedArrays state = optimizer.state();
  mark_as_failed(optimizer.gradient("a.w"));
  optimizer.step(1);
  CHECK_THROWS(user_function, "spoiled", optimizer.stats().get());
  static_cast<void>(optimizer.clear_error());
  optimizer.restore(state);
  CHECK_VALUES(optimizer.weight("a.w"), {-1, -0.5});
  CHECK_VALUES(Weights(NamedTensors{{"w", start}})["w"], {1, 2});
}

// A sample x has the loss x a b, and the samples are 1 to 4.
void trainers() {
  const Runtime runtime({.workers = 4});
  const Tensor two = floats_on(runtime.worker(0), {2}), three = floats_on(runtime.worker(0), {3});
  const std::vector<Parameter> parameters{{"a", two}, {"b", three}};
  const auto stepped = [&](DataParallel trainer) {
    const Loader::Source source = [](std::int64_t sample) {
      return std::vector{HostArray(std::array{static_cast<float>(sample + 1)}, {1})};
    };
    Loader loader(trainer.group(), 4, source, {.batch = 4});
    trainer.step(loader.next(), 1);
    CHECK(loader.shuffles() && trainer.stats().get().steps == 1);
    return trainer;
  };
  const auto losses = [](const Weights& w, const Tensors& shard) {
    return shard[0] * w["a"] * w["b"];
  };
  CHECK_VALUES(stepped({runtime.world(), parameters, losses}).named_weights()["a"], {-5.5});
  const auto counted = [&](const Weights& w, const Tensors& shard) {
    return Losses(losses(w, shard), 5 * shard[0].size(0));
  };
  CHECK_VALUES(stepped({runtime.world(), parameters, counted}).named_weights(1)["a"], {0.5});
  CHECK(Losses(two).values.count() == 1 && !Losses(two).count);

  const auto by_hand = [](const Replica& replica, const Tensors& shard) {
    fill_(replica.gradient(replica.find("a")), 1);
    fill_(replica.buffer("seen"), 7);
    replica.set_count(2);
    return shard[0];
  };
  const DataParallel manual =
      stepped({runtime.world(),
               parameters,
               by_hand,
               {.groups = {{.names = {"b"}, .frozen = true}}, .buffers = {{"seen", two}}}});
  CHECK_VALUES(manual.weights().at(0), {1.5});
  CHECK_VALUES(manual.buffer("seen"), {7});

  const auto times = [](const std::string& name) {
    return DataParallel::Layer{.weights = {name},
                               .forward = [=](const Weights& w, const Tensors& in) {
                                 const Tensor there = in[0].to(w[name].worker()) * w[name];
                                 return Tensors{there.to(in[0].worker())};
                               }};
  };
  for (const DataParallelOptions& layout : std::initializer_list<DataParallelOptions>{
           {.stages = 2, .stage_layers = {1, 1}, .shard_optimizer = true},
           {.stages = 2, .micro_batches = 2, .schedule = PipelineSchedule::gpipe},
           {.split = {{"b"}}}}) {
    const DataParallel trainer =
        stepped({runtime.world(), parameters, {times("a"), times("b")}, layout});
    CHECK(trainer.group().size() == 2);
    CHECK_VALUES(trainer.weights().at(0), {-5.5});
    CHECK_VALUES(trainer.weights().at(1), {-2});
  }
}

void serving_sequences() {
  const Runtime runtime({.workers = 1});
  const Server::SequenceModel model = [](const Tensors&, const Tensors& in,
                                         const Packing& packing) {
    const auto& [starts, positions] = packing;
    return Tensors{pool_sequences(in[0], starts), positions};
  };
  const Server server(runtime.workers(), {{}}, {}, model, {.max_length = 3, .max_tokens = 16});
  const HostArrays answer = server.submit({HostArray(std::array{1.F, 2.F, 6.F}, {3})}).get();
  CHECK(answer.at(0).to_vector<float>() == std::vector{3.F});
  CHECK(answer.at(1).to_vector<int>() == std::vector{0, 1, 2});
  CHECK_REFUSED(server.submit({HostArray({4}, DType::f32)}));
  CHECK(ServerOptions{}.max_length == 512 && ServerOptions{}.max_tokens == 8192);
}

void files() {
  const HostArray ids(std::array{5, 6, 7}, {3});
  save_npy("ids.npy", ids);
  CHECK(map_npy("ids.npy").to_vector<int>() == ids.to_vector<int>());
  CHECK(TokenFile("ids.npy").read(1, 2).to_vector<int>() == std::vector{6, 7});
  std::ofstream("ids.bin") << "\1\1\2\1";
  const TokenFile raw("ids.bin");
  CHECK(raw.size() == 2 && raw.read(0, 2).to_vector<int>() == std::vector{257, 258});

  save_safetensors("part.safetensors", NamedArrays{{"ids", ids}});
  std::ofstream("all.safetensors.index.json") << R"({"weight_map": {"ids": "part.safetensors"}})";
  CHECK(SafetensorsFile("all.safetensors.index.json").read("ids").shape() == Shape{3});
}

}  // namespace
}  // namespace frozen

int main() {
  using namespace frozen;
  return run_checks({a_plain_loop, trainers, serving_sequences, files});
}
