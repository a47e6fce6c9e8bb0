// A fault at each device call in turn: every future ends, no result is wrong, and nothing leaks.
#include <cstdlib>

#include "support/fixture.hpp"
#include "support/hold.hpp"
#include "support/internals.hpp"

namespace troupe::test {
namespace {

using Results = std::vector<std::optional<std::vector<float>>>;

// Empty where it has failed.
template <class Get>
void take_result(Results& results, const Get& get) {
  try {
    results.emplace_back(get());
  } catch (const Error&) {
    results.emplace_back();
  }
}

template <class T>
T in_time(const Future<T>& future) {
  if (!future.wait_for(patience / 6)) throw std::logic_error("a future has not ended");
  return future.get();
}

void small_training(const Runtime& runtime, Results& results) {
  const auto model = [](const Replica& replica, const Tensors& shard) {
    const auto [losses, error] =
        cross_entropy(linear(shard[0], replica.weight(0), replica.weight(1)), shard[1]);
    sum(error, 0, into(replica.gradient(1)));
    replica.ready(1);
    matmul(transpose(error), shard[0], into(replica.gradient(0)));
    return losses;
  };
  const Worker first = runtime.worker(0);
  DataParallel trainer(runtime.world(),
                       {{"w", first.random({2, 3}, Normal{})}, {"b", first.zeros({2})}}, model,
                       {.bucket_bytes = 1});
  Loader loader(runtime.world(),
                {HostArray(std::vector<float>(18, 0.5), {6, 3}),
                 HostArray(std::array{0, 1, 1, 1, 0, 1}, {6})},
                {.batch = 3, .prefetch = 1});
  for (int step = 0; step < 2; ++step) trainer.step(loader.next(), 0.1);
  for (int member = 0; member < 3; ++member)
    take_result(results, [&] { return in_time(trainer.weights(member)[0].download<float>()); });
}

void small_stages(const Runtime& runtime, Results& results) {
  const auto layer = [](const Weights& w, const Tensors& in) { return Tensors{in[0] * w["w"]}; };
  const Worker first = runtime.worker(0);
  DataParallel trainer(runtime.world().subgroup({0, 1}), {{"w", first.full({}, 2)}},
                       std::vector<DataParallel::Layer>(2, {{"w"}, layer}), {.stages = 2});
  trainer.step({{first.full({2}, 1)}}, 0.1);
  take_result(results,
              [&] { return std::vector{static_cast<float>(in_time(trainer.take_loss()))}; });
  take_result(results, [&] { return in_time(trainer.weights()[0].download<float>()); });
}

// Workers 0 and 1 have a GPU each, so the collectives go into their graphs.
void recorded_collectives(const Runtime& runtime, Results& results) {
  const Group pair = runtime.world().subgroup({0, 1});
  const Tensors x{runtime.worker(0).full({2}, 1), runtime.worker(1).full({2}, 2)};
  const Tensor row = runtime.worker(1).arange(1, -1, -1);
  const Program program = record([&] {
    pair.all_reduce({add_(x[0], 1), copy_(x[1], gather_rows(x[1], row))});
    pair.all_gather(pair.reduce_scatter(x), x);
  });
  for (int run = 0; run < 2; ++run) {
    program.run();
    pair.all_reduce(x, ReduceOp::mean);
    for (const Tensor& own : x)
      take_result(results, [&] { return in_time(own.download<float>()); });
  }
}

void small_serving(const Runtime& runtime, Results& results) {
  const Server server(
      {runtime.worker(0)}, {{}}, {runtime.worker(1).full({}, 3)},
      [](const Tensors& weights, const Tensors& inputs) { return Tensors{inputs[0] * weights[0]}; },
      {.max_batch = 2});
  std::vector<Future<HostArrays>> answers(5);
  for (int i = 0; i < 5; ++i)
    answers[i] = server.submit({HostArray(std::array{static_cast<float>(i)}, {1})});
  for (const auto& answer : answers)
    take_result(results, [&] { return in_time(answer)[0].to_vector<float>(); });
}

void small_pipeline(const Runtime& runtime, Results& results) {
  const auto twice = [](MicroBatch& batch) { return Tensors{(batch.inputs[0] * 2) + 1}; };
  Pipeline pipeline({{runtime.worker(0), twice}, {runtime.worker(1), twice}},
                    {.queue_capacity = 1});
  std::vector<Future<Tensors>> answers(3);
  for (int i = 0; i < 3; ++i) answers[i] = pipeline.submit({runtime.worker(0).full({2}, i)});
  for (const auto& answer : answers)
    take_result(results, [&] { return in_time(in_time(answer)[0].download<float>()); });
}

class CountedAllocator final : public Allocator {
 public:
  explicit CountedAllocator(std::atomic<int>& live) : live_(live) {}
  void* allocate(std::size_t bytes, void* /*stream*/) override {
    ++live_;
    return std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  }
  void deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) noexcept override {
    --live_;
    std::free(data);
  }

 private:
  std::atomic<int>& live_;
};

using Workload = void (*)(const Runtime&, Results&);

// False if the run had no such call.
bool run_with_fault(Workload workload, Fault fault, int at, Results& results) {
  std::atomic<int> calls = 0, live = 0;
  std::vector<Worker> workers;
  const auto inject = [&](int /*worker*/, DeviceCall) {
    if (calls++ != at) return Fault::none;
    if (fault == Fault::stall) std::ranges::for_each(workers, time_out_streams);
    return fault;
  };
  try {
    const Runtime runtime(
        {.workers = 3,
         .simulated_gpus = 2,
         .watchdog = fault == Fault::stall ? lenient_watchdog : patience,
         .check = Checking{.seed = static_cast<unsigned>(at)},
         .inject_fault = inject,
         .make_allocator = [&](int /*worker*/) { return std::make_unique<CountedAllocator>(live); },
         .on_unobserved_error =
             [](const Error& error) {
               EXPECT_THAT(error.what(), testing::Not(HasSubstr("check failed")));
             }});
    workers = runtime.workers();
    try {
      workload(runtime, results);
    } catch (const std::logic_error& hang) {
      ADD_FAILURE() << hang.what() << '\n' << runtime.status();
    }
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::AnyOf(HasSubstr("injected"), HasSubstr("no progress"),
                                             HasSubstr("out of")));
  }
  EXPECT_EQ(live, 0);
  return calls > at;
}

void try_every_call(Workload workload) {
  Results wanted;
  run_with_fault(workload, Fault::none, 0, wanted);
  for (const Fault fault : {Fault::fail, Fault::sticky, Fault::stall}) {
    int failures = 0;
    // A stall takes a while to notice.
    const int step = fault == Fault::stall ? setting("TROUPE_TEST_STALL_STEP", 7) : 1;
    for (int at = 0;; at += step) {
      SCOPED_TRACE(testing::Message() << "fault " << static_cast<int>(fault) << " at call " << at);
      Results results;
      if (!run_with_fault(workload, fault, at, results)) break;
      for (std::size_t i = 0; i < results.size(); ++i)
        ASSERT_TRUE(!results[i] || results[i] == wanted[i]);
      if (results != wanted) ++failures;
    }
    EXPECT_GT(failures, 3);
  }
}

TEST(Faults, AtEveryCallOfTraining) { try_every_call(small_training); }
TEST(Faults, AtEveryCallOfTrainingInStages) { try_every_call(small_stages); }
TEST(Faults, AtEveryCallOfRecordedCollectives) { try_every_call(recorded_collectives); }
TEST(Faults, AtEveryCallOfServing) { try_every_call(small_serving); }
TEST(Faults, AtEveryCallOfAPipeline) { try_every_call(small_pipeline); }

// The run's first kernels are still waiting when it fails, and one of them will find a bad index.
TEST(Faults, WhatAFailedRunHasLaunchedDoesNotFailALaterOp) {
  for (const bool with_collective : {false, true}) {
    for (int at = 0;; ++at) {
      SCOPED_TRACE(testing::Message() << "collective " << with_collective << ", launch " << at);
      std::atomic<int> launches_left = -1;
      const auto inject = [&](int worker, DeviceCall call) {
        return worker == 0 && call == DeviceCall::launch && launches_left-- == 0 ? Fault::fail
                                                                                 : Fault::none;
      };
      const Runtime runtime({.workers = 2,
                             .backend = Backend::host,
                             .simulated_gpus = 2,
                             .graphs = false,
                             .inject_fault = inject,
                             .on_unobserved_error = [](const Error& /*error*/) {}});
      const Worker worker = runtime.worker(0);
      const Tensor table = worker.full({2}, 7), good = worker.arange(0, 2), bad = good + 5;
      const Tensors sums = filled(runtime.world(), 1);
      const Tensor picked = worker.zeros({2}), total = worker.zeros({});
      const Program program = record([&] {
        if (with_collective) runtime.world().all_reduce(sums);
        sum(gather_rows(table, bad, into(picked)), into(total));
      });
      const Hold hold(worker);
      hold.block(worker);
      worker.memory();
      launches_left = at;
      program.run();
      worker.memory();
      if (launches_left.exchange(-1) >= 0) {
        EXPECT_GE(at, 2);
        break;
      }
      const auto later = gather_rows(table, good).download<float>();
      worker.memory();
      hold.release();
      EXPECT_THAT(later.get(), ElementsAre(7, 7));
    }
  }
}

}  // namespace
}  // namespace troupe::test
