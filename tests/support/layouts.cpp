// A small language model, and what it must give on every layout.
#include "support/layouts.hpp"

namespace troupe::test {
namespace {

constexpr std::int64_t layered_words = 11, layered_width = 24;

// The shard is tokens, labels, and a factor for each row's loss. A factor of 0 ignores the row.
std::vector<DataParallel::Layer> four_layers() {
  const auto middle = [](const std::string& name) {
    return DataParallel::Layer{{name + "*"}, [name](const Weights& w, const Tensors& in) {
                                 const Tensor y =
                                     linear(in[0], w[name + "weight"], w[name + "bias"]);
                                 return Tensors{in[0] + tanh(y), in[1], in[2]};
                               }};
  };
  return {{{"table", "fixed"},
           [](const Weights& w, const Tensors& in) {
             return Tensors{gather_rows(w["table"], in[0]) * w["fixed"], in[1], in[2]};
           }},
          middle("a."),
          middle("b."),
          {{"table"}, [](const Weights& w, const Tensors& in) {
             const Tensor losses = cross_entropy(linear(in[0], w["table"]), in[1]).loss;
             return Losses(cast(losses, DType::f32) * in[2], sum(in[2] != 0))
                 .with("label", in[1])
                 .with("counted loss", Metric(where(in[2] != 0, losses, 0), sum(in[2] != 0)));
           }}};
}

std::vector<double> numbers_in(const HostArray& array) {
  if (array.dtype() == DType::f64) return array.to_vector<double>();
  const auto widen = [](const auto& values) {
    return std::vector<double>(values.begin(), values.end());
  };
  if (array.dtype() == DType::u8) return widen(array.values<std::uint8_t>());
  if (array.dtype() == DType::bf16) {
    const auto values = array.values<BFloat16>();
    return widen(std::vector<float>(values.begin(), values.end()));
  }
  return array.dtype() == DType::i64 ? widen(array.values<std::int64_t>())
                                     : widen(array.values<float>());
}

}  // namespace

DataParallel layered_trainer(const Group& group, DataParallelOptions layout) {
  Generator generator{.seed = 3};
  const auto drawn = [&](const char* name, const Shape& shape) {
    return Parameter{name,
                     group.workers()[0].random(shape, Normal{0, 0.4}, DType::f32, &generator)};
  };
  // A large epsilon keeps rounding in the smallest gradients from being magnified.
  layout.optimizer = AdamW{.epsilon = 1e-3, .weight_decay = 0.1};
  layout.clip_norm = 0.5;
  layout.bucket_bytes = 1 << 10;
  layout.groups.insert(layout.groups.end(),
                       {{.names = {"fixed"}, .frozen = true},
                        {.names = {"*bias"}, .weight_decay = 0, .rate_factor = 2}});
  return {group,
          {drawn("b.weight", {layered_width, layered_width}), drawn("b.bias", {layered_width}),
           drawn("table", {layered_words, layered_width}), drawn("fixed", {layered_width}),
           drawn("a.weight", {layered_width, layered_width}), drawn("a.bias", {layered_width})},
          four_layers(),
          layout};
}

Batch layered_batch(const DataParallel& trainer, int step, int rows) {
  std::vector<int> tokens, labels;
  std::vector<float> factors;
  for (int row = 0; row < rows; ++row) {
    tokens.push_back((step + (3 * row)) % static_cast<int>(layered_words));
    labels.push_back((tokens.back() * tokens.back()) % static_cast<int>(layered_words));
    factors.push_back(row % 5 == 3 ? 0 : 1);
  }
  if (trainer.group().workers().empty()) return {};
  const Worker first = trainer.group().workers()[0];
  return shard(trainer.group(), {vector_on<int>(first, tokens), vector_on<int>(first, labels),
                                 vector_on(first, factors)});
}

void train_layered(DataParallel& trainer, int first, int end) {
  for (int step = first; step < end; ++step) {
    if (step == 3) trainer.accumulate(layered_batch(trainer, 9, 1));
    trainer.step(layered_batch(trainer, step, step == 1 ? 1 : 14), 0.02);
  }
}

void step_after_failure(DataParallel& trainer, const Batch& batch, double rate) {
  try {
    trainer.step(batch, rate);
  } catch (const Error& error) {
    EXPECT_THAT(error.code(), testing::AnyOf(ErrorCode::bad_index, ErrorCode::user_function))
        << error.what();
  }
}

testing::AssertionResult same_state(const NamedArrays& got, const NamedArrays& wanted,
                                    double tolerance) {
  if (got.size() != wanted.size())
    return testing::AssertionFailure() << got.size() << " arrays, not " << wanted.size();
  for (const auto& [name, array] : wanted) {
    if (name == "generators") continue;
    const Sizes sizes{array.shape().count()};
    const Array ours(sizes, numbers_in(got.at(name))), theirs(sizes, numbers_in(array));
    if (ours.values != theirs.values &&
        !(distance(ours, theirs) <= tolerance * distance(theirs, Array(sizes))))
      return testing::AssertionFailure() << name << " is off by " << distance(ours, theirs);
  }
  return testing::AssertionSuccess();
}

UpdateRule rule_of_whole_parameters() {
  const auto update = [](const UpdateInputs& in) {
    const Tensor squares = in.state[0] + mean(in.gradient * in.gradient, keep(-1));
    const Tensor direction = in.gradient / (sqrt(squares / in.step) + (0.1 * norm(in.weights)));
    return Updated{in.weights - (in.rate * direction), {squares}};
  };
  return {"RowScaled", {"squares"}, update};
}

void check_layout(const Group& group, const DataParallelOptions& layout,
                  const std::vector<AnySchedule>& schedules) {
  DataParallel alone = layered_trainer(
      group.workers()[0],
      {.record = false, .groups = layout.groups, .average_decay = layout.average_decay});
  const NamedArrays start = alone.state();
  train_layered(alone);
  const NamedArrays wanted = alone.state();
  EXPECT_FALSE(same_state(start, wanted, 0.01));
  const double loss = alone.take_loss().get(), norm = alone.stats().get().gradient_norm;
  EXPECT_GT(norm, 0.5) << "nothing is clipped";
  const MetricMeans metrics = alone.take_metrics().get(),
                    evaluated = alone.evaluate(layered_batch(alone, 7, 5)).get();
  EXPECT_NEAR(metrics.at("counted loss"), loss, 1e-5 * loss);
  const auto expect_means = [](const MetricMeans& got, const MetricMeans& means) {
    EXPECT_EQ(got.size(), means.size());
    for (const auto& [name, mean] : means) EXPECT_NEAR(got.at(name), mean, 1e-4 * mean) << name;
  };

  DataParallelOptions options = layout;
  for (std::size_t schedule = 0; schedule < schedules.size(); ++schedule) {
    for (const bool sharded : {false, true}) {
      if (sharded && layout.shard_weights) continue;
      SCOPED_TRACE(testing::Message()
                   << options.stages << " stages, schedule " << schedule << ", sharded " << sharded
                   << ", recorded " << options.record);
      options.schedule = schedules[schedule];
      options.shard_optimizer = sharded;
      DataParallel trainer = layered_trainer(group, options);
      train_layered(trainer);
      expect_means(trainer.evaluate(layered_batch(trainer, 7, 5)).get(), evaluated);
      EXPECT_TRUE(same_state(trainer.state(), wanted));
      EXPECT_NEAR(trainer.take_loss().get(), loss, 1e-4 * loss);
      expect_means(trainer.take_metrics().get(), metrics);
      EXPECT_NEAR(trainer.stats().get().gradient_norm, norm, 1e-4 * norm);
      const Tensors first = trainer.weights(),
                    last = trainer.weights(
                        std::max<std::size_t>(trainer.group().workers().size(), 1) - 1);
      for (std::size_t i = 0; i < first.size(); ++i) {
        EXPECT_TRUE(matches(first[i], download(alone.weights()[i]), {0, 1e-4}));
        EXPECT_EQ(floats(first[i]), floats(last[i]));
      }
      if (!layout.average_decay) continue;
      EXPECT_TRUE(matches(trainer.averaged_weights()["table"],
                          download(alone.averaged_weights()["table"]), {0, 1e-4}));
    }
  }
}

Schedule odd_schedule(int stages, int micro_batches) {
  std::vector<StagePass> passes;
  for (int i = micro_batches; i-- > 0;) passes.push_back({PassKind::forward, i});
  for (int i = micro_batches; i-- > 0;)
    passes.push_back({i % 2 == 0 ? PassKind::input_gradients : PassKind::backward, i});
  for (int i = 0; i < micro_batches; i += 2) passes.push_back({PassKind::weight_gradients, i});
  Schedule schedule(stages, passes);
  return schedule;
}

void check_bad_steps_on(const Group& group, const DataParallelOptions& layout) {
  DataParallel plain = layered_trainer(group, layout), troubled = layered_trainer(group, layout);
  const Group& heads = troubled.group();
  const bool has_last_replica =
      !heads.workers().empty() && heads.rank_of(heads.workers().back()) + 1 == heads.size();
  // The first stage finds a bad token, and the last one the others.
  for (int flaw = 0; flaw < 4; ++flaw) {
    for (DataParallel* each : {&plain, &troubled}) each->step(layered_batch(plain, flaw, 14), 0.02);
    const Batch batch = layered_batch(troubled, 0, 14);
    if (has_last_replica && flaw < 3)
      fill_(slice(batch.back()[flaw], 0, 0, 1), flaw < 2 ? 99 : INFINITY);
    if (has_last_replica && flaw == 3) spoil(batch.back()[1]);
    troubled.step(batch, 0.02);
    if (flaw == 2) continue;
    step_after_failure(troubled, layered_batch(troubled, 1, 14), 0.02);
    EXPECT_THROW(troubled.take_loss().get(), Error) << flaw;
    EXPECT_TRUE(troubled.clear_error().intact) << flaw;
  }
  for (DataParallel* each : {&plain, &troubled}) each->step(layered_batch(plain, 5, 14), 0.02);
  EXPECT_EQ(troubled.stats().get().skipped_steps, 1);
  NamedArrays got = troubled.state();
  const NamedArrays wanted = plain.state();
  got["skipped_steps"] = wanted.at("skipped_steps");
  EXPECT_TRUE(same_state(got, wanted, 0));
}

DataParallel deep_trainer(const Group& group, DataParallelOptions options,
                          const std::function<void(const Tensor&)>& halfway) {
  Generator generator{};
  std::vector<Parameter> parameters;
  parameters.reserve(deep_layers);
  for (int i = 0; i < deep_layers; ++i) {
    parameters.push_back(
        {std::to_string(i * 7 % deep_layers),
         group.random({deep_width, deep_width}, Normal{0, 0.05}, DType::f32, &generator, 0)});
  }
  const auto model = [halfway, type = options.compute](const Weights& w, const Tensors& in) {
    Tensor x = cast(in[0], type);
    for (int layer = 0; layer <= deep_layers; ++layer) {
      const auto block = [&] {
        return x + tanh(linear(x, w[std::to_string(layer % deep_layers)]));
      };
      x = layer % 2 == 0 ? block() : recompute(block);
      if (halfway && layer == deep_layers / 2) halfway(x);
    }
    return mean(x * x, 1);
  };
  options.bucket_bytes = 1;
  return {group, parameters, model, options};
}

void take_deep_steps(DataParallel& trainer, int count) {
  Generator generator{.seed = 1};
  const Tensor x =
      trainer.group().workers()[0].random({9, deep_width}, Normal{}, DType::f32, &generator);
  for (int step = 0; step < count; ++step) trainer.step(shard(trainer.group(), {x}), 1e-3);
}

void check_memory_with_sharded_weights(const Runtime& runtime, bool recorded) {
  // The weights, gradients and velocities of one replica.
  constexpr double whole = 3.0 * deep_layers * deep_width * deep_width * sizeof(float);
  const Group world = runtime.world();
  DataParallel trainer = deep_trainer(world, {.record = recorded, .shard_weights = true});
  runtime.synchronize();
  for (const Worker& each : world.workers()) each.reset_peak_memory();
  take_deep_steps(trainer, 3);
  runtime.synchronize();
  for (const Worker& each : world.workers())
    EXPECT_LT(each.memory().peak, ((1.0 / world.size()) + 0.2) * whole) << recorded;
  EXPECT_EQ(trainer.recording_stats().replayed, recorded ? 2 : 0);
}

}  // namespace troupe::test
