// The recorded data-parallel step of `small`, beside a hand-written graph for each rank.
#include "between.hpp"
#include "replica_pass.hpp"
#include "train.hpp"

namespace bench {
namespace {

using namespace troupe;

constexpr int timed_steps = 32;

// Each GPU has a batch of its own. Its labels differ, so its gradients do.
std::vector<Network> make_shards(int count) {
  Network network = small_network();
  fill_in(network);
  std::vector<Network> shards;
  for (int i = 0; i < count; ++i) {
    shards.push_back(network);
    std::ranges::rotate(network.labels, network.labels.begin() + 1);
  }
  return shards;
}

DataParallel our_trainer(const Runtime& runtime, const Network& network) {
  const Worker first = runtime.worker(0);
  std::vector<Parameter> parameters;
  for (std::size_t i = 0; i < network.layers(); ++i) {
    const Shape shape{network.widths[i + 1], network.widths[i]};
    parameters.push_back({std::to_string(i) + ".weight", first.upload(network.weights[i], shape)});
    parameters.push_back({std::to_string(i) + ".bias", first.zeros({shape[0]})});
  }
  return {runtime.world(),
          parameters,
          replica_pass(network.layers(), Activation::relu),
          {.optimizer = Sgd{.momentum = momentum}}};
}

// One setting of the hand-written step, once it has moved the parameters as troupe's does.
Timed raw_steps(RawRanks& ranks, const std::vector<RawReplica>& replicas, const Values& wanted) {
  const auto average = [&](int rank) {
    check(ncclAllReduce(replicas[rank].velocity, replicas[rank].velocity, replicas[rank].count,
                        ncclFloat, ncclAvg, ranks.communicator(rank), ranks.stream(rank).get()));
  };
  // The kernels are loaded while no collective runs.
  ranks.seconds(1, [&](int rank) { replicas[rank].step(ranks.stream(rank), [] {}); });
  ranks.seconds(1, average);
  const RankGraphs graphs = ranks.capture(
      [&](int rank) { replicas[rank].step(ranks.stream(rank), [&] { average(rank); }); });

  ranks.threads.each([&](int rank) { replicas[rank].restart(); });
  const Values got =
      movement({[&](int steps) { ranks.seconds(steps, graphs); }, replicas[0].parameters});
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    // Both sides round to TF32, so this is twice what either may be off by.
    const double error = relative_error(got[i], {wanted[i].begin(), wanted[i].end()});
    require(error < 0.1, "the data-parallel steps differ by " + std::to_string(error));
  }
  require(replicas.back().parameters() == replicas[0].parameters(), "the raw replicas differ");
  return [&ranks, graphs] { return ranks.seconds(timed_steps, graphs); };
}

// `wanted` is how its steps have moved the parameters.
Timed our_steps(const Runtime& runtime, const std::vector<Network>& shards, Values& wanted) {
  Batch given;
  for (const Worker& worker : runtime.workers()) {
    const Network& own = shards[worker.index()];
    given.push_back(
        {worker.upload(own.inputs, {batch, own.widths[0]}), worker.upload(own.labels, {batch})});
  }
  const auto trainer = std::make_shared<DataParallel>(our_trainer(runtime, shards[0]));
  const auto train = [&runtime, trainer, given](int steps) {
    return seconds_on(runtime, [&] {
      for (int i = 0; i < steps; ++i) trainer->step(given, rate);
    });
  };
  const auto parameters_of = [&](std::size_t member) {
    runtime.synchronize();
    Values all;
    for (const Tensor& tensor : trainer->weights(member))
      all.push_back(tensor.download<float>().get());
    return all;
  };
  wanted = movement({train, [&] { return parameters_of(0); }});
  require(parameters_of(shards.size() - 1) == parameters_of(0), "troupe's replicas differ");
  return [train] { return train(timed_steps); };
}

}  // namespace

void measure_train(Gpus& gpus) {
  const std::vector<Network> shards = make_shards(gpus.count());
  Values wanted;
  std::vector<std::vector<RawReplica>> settings;
  const auto make_raw = [&] {
    // Branches need queues of their own too. The stand-in takes them out of troupe's graphs.
    settings = raw_replicas(shards, /*branches=*/!gpus.one_at_a_time());
    std::vector<Timed> raw;
    raw.reserve(settings.size());
    for (const auto& replicas : settings) raw.push_back(raw_steps(gpus.raw(), replicas, wanted));
    return fastest(raw);
  };
  gpus.compare_made(
      "data-parallel small", make_raw, [&] { return our_steps(gpus.runtime(), shards, wanted); },
      timed_steps, "us a step");
}

}  // namespace bench
