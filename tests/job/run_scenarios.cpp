// Recorded programs across processes, and failures that only a device finds.
#include <random>
#include <thread>

#include "job/scenarios.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

using testing::Each;

// One worker of each process. Its collectives go into graphs on any layout.
Group firsts(const Runtime& runtime) {
  std::vector<int> ranks(runtime.process_count());
  const int each = runtime.world().size() / runtime.process_count();
  for (int process = 0; process < std::ssize(ranks); ++process) ranks[process] = process * each;
  return runtime.world().subgroup(ranks);
}

// From (1, 1) on each of n members, this makes (n, n).
void three_collectives(const Group& group, const Tensors& x) {
  group.all_reduce(x, ReduceOp::max);
  const Tensors wide = group.reduce_scatter(group.all_gather(x));
  for (std::size_t i = 0; i < x.size(); ++i) copy_(x[i], wide[i]);
}

// It keeps a program's collectives between graphs.
void cut_graph(const Tensor& tensor) {
  tensor.worker().launch({.reads = {tensor}}, [](LaunchContext& /*context*/) {});
}

void runs_that_one_process_does_otherwise(Runtime& runtime) {
  const bool odd = runtime.process() == 1;
  for (const Group& group : {firsts(runtime), runtime.world()}) {
    const std::array buffers{filled(group, 0), filled(group, 0), filled(group, 0)};
    const auto make = [&](bool cut) {
      return record(buffers[0], [&] {
        if (cut) cut_graph(buffers[0][0]);
        three_collectives(group, buffers[0]);
      });
    };
    Program program = make(false);
    for (int run = 0; run < 16; ++run) {
      const Tensors& x = buffers.at(odd && run >= 8 ? run % 3 : 0);
      for (const Tensor& own : x) fill_(own, run);
      if (odd && (run == 2 || run == 6 || run == 7)) program = make(run == 6);
      odd&& run == 4 ? three_collectives(group, x) : program.run({x.begin(), x.end()});
      for (const Tensor& own : x) EXPECT_THAT(floats(own), Each(run * group.size())) << run;
    }
  }
}

// Where a process has several workers, the groups' launches must still come in one order.
void a_run_with_several_groups(Runtime& runtime) {
  const int each = runtime.world().size() / runtime.process_count();
  std::vector<Group> groups;
  std::vector<Tensors> x;
  for (int worker = 0; worker < each; ++worker) {
    std::vector<int> ranks;
    for (int rank = worker; rank < runtime.world().size(); rank += each) ranks.push_back(rank);
    x.push_back(filled(groups.emplace_back(runtime.world().subgroup(ranks)), 1));
  }
  const Program program = record([&] {
    for (int worker = 0; worker < each; ++worker) groups[worker].all_reduce(x[worker]);
  });
  for (int run = 0; run < 2; ++run) {
    runtime.worker((runtime.process() + run) % each).launch({}, [](LaunchContext& /*context*/) {
      std::this_thread::sleep_for(5ms);
    });
    program.run();
  }
  for (const Tensors& own : x)
    EXPECT_THAT(floats(own[0]), Each(runtime.process_count() * runtime.process_count()));
}

void runs_that_do_not_match(Runtime& runtime) {
  const Group group = firsts(runtime);
  const Tensors x = filled(group, 1), y = filled(group, 1);
  const Program program = record([&] {
    group.all_reduce(x);
    group.all_reduce(y, runtime.process() == 1 ? ReduceOp::max : ReduceOp::sum);
  });
  program.run();
  EXPECT_THAT(floats(x[0]), Each(group.size()));
  EXPECT_FAILS(invalid_argument, floats(y[0]), "with sum", "with max");
  EXPECT_TRUE(y[0].clear_error().get().intact);
  EXPECT_THAT(floats(y[0]), Each(1));
}

// Its last index is out of range in process 1, if `bad`. The device takes a while to find out.
Tensor slow_indices(const Runtime& runtime, bool bad) {
  const Worker first = runtime.worker(0);
  const Tensor indices = vector_on<int>(first, {0, bad && runtime.process() == 1 ? 9 : 1});
  delay(first, {.writes = {indices}}, 5ms);
  return copy_(indices, clone(indices));
}

void a_late_failure_changes_no_output(Runtime& runtime) {
  const Group world = runtime.world();
  const Tensors x = filled(world, 1), out = filled(world, 5);
  Tensors wide, strided;
  for (const Worker& worker : world.workers()) {
    wide.push_back(worker.full({2 * world.size()}, 5));
    strided.push_back(slice(worker.full({4 * world.size()}, 5), 0, 0, 4 * world.size(), 2));
  }
  const auto inputs = [&](bool bad) {
    Tensors all = x;
    all[0] = gather_rows(x[0], slow_indices(runtime, bad));
    return all;
  };
  const auto expect_kept = [](const Tensors& outputs) {
    for (const Tensor& own : outputs) {
      EXPECT_FAILS(bad_index, floats(own), "gather_rows on worker 0: index 9");
      EXPECT_TRUE(own.clear_error().get().intact);
      EXPECT_THAT(floats(own), Each(5));
    }
  };
  for (const Tensors& outputs : {wide, strided}) {
    expect_kept(world.all_gather(inputs(true), outputs));
    for (const Tensor& own : world.all_gather(inputs(false), outputs))
      EXPECT_THAT(floats(own), Each(1));
  }
  // The first rank of process 1 sends.
  Tensors ends = out;
  if (runtime.process() == 1) ends[0] = inputs(true)[0];
  world.broadcast(ends, world.size() / runtime.process_count());
  expect_kept({ends.begin() + (runtime.process() == 1 ? 1 : 0), ends.end()});
  if (runtime.process() == 1) {
    EXPECT_FAILS(bad_index, floats(ends[0]), "index 9");
  }
}

void a_bad_index_in_a_run(Runtime& runtime) {
  for (const bool cut : {false, true}) {
    const Group group = firsts(runtime);
    const Tensors x = filled(group, 0), y = filled(group, 0), source = filled(group, 1);
    const Tensor indices = slow_indices(runtime, false);
    const Program program = record({indices}, [&] {
      group.all_reduce({fill_(x[0], 1)});
      if (cut) cut_graph(x[0]);
      group.all_reduce({gather_rows(source[0], indices, into(y[0]))});
    });
    for (const bool bad : {true, false, false, true, false}) {
      program.run({slow_indices(runtime, bad)});
      if (bad) {
        EXPECT_FAILS(bad_index, floats(y[0]), "gather_rows on worker 0: index 9");
        y[0].clear_error().get();
        x[0].clear_error().get();
      }
      EXPECT_THAT(floats(x[0]), Each(group.size()));
      EXPECT_EQ(floats(y[0])[0], bad ? 1 : group.size());
    }
  }
}

void a_known_failure_in_a_run(Runtime& runtime) {
  const Group world = runtime.world();
  const Tensors x = filled(world, 1), y = filled(world, 1);
  std::atomic<bool> throws = false;
  const Program program = record([&] {
    world.all_reduce(x, ReduceOp::max);
    y[0].worker().launch({.reads = {x[0]}, .writes = {y[0]}}, [&](LaunchContext& /*context*/) {
      if (throws) throw std::runtime_error("bang");
    });
    world.all_reduce(y);
  });
  const auto expect_kept = [&](const char* word) {
    for (const Tensor& own : y) {
      EXPECT_FAILS(user_function, floats(own), word);
      own.clear_error().get();
      EXPECT_THAT(floats(own), Each(1));
    }
    for (const Tensor& own : x) own.clear_error().get();
  };
  // Before the run, and then in the middle of it.
  if (runtime.process() == 1) spoil(x[0]);
  program.run();
  expect_kept("boom");
  throws = runtime.process() == 1;
  program.run();
  expect_kept("bang");
  throws = false;
  program.run();
  for (const Tensor& own : y) EXPECT_THAT(floats(own), Each(world.size()));
}

void a_function_that_throws_as_it_is_captured(Runtime& runtime) {
  const Group group = firsts(runtime);
  const Tensors x = filled(group, 0);
  std::atomic<bool> throws = runtime.process() == 1, throws_late = false;
  std::atomic<int> calls = 0;
  const Program program = record([&] {
    x[0].worker().launch({.writes = {fill_(x[0], 1)}, .capturable = true},
                         [&](LaunchContext& context) {
                           ++calls;
                           if (throws) throw std::runtime_error("boom");
                           context.enqueue([&] {
                             if (throws_late) throw std::runtime_error("bang");
                           });
                         });
    group.all_reduce(x);
  });
  program.run();
  EXPECT_FAILS(user_function, floats(x[0]), "boom");
  throws = false;
  calls = 0;
  for (const bool fails : {false, true, false}) {
    throws_late = fails && runtime.process() == 1;
    program.run();
    if (fails) {
      EXPECT_FAILS(user_function, floats(x[0]), "bang");
    } else {
      EXPECT_THAT(floats(x[0]), Each(group.size()));
    }
  }
  EXPECT_EQ(calls, 1);
}

DataParallel classifier(const Group& group, bool recorded) {
  const auto model = [](const Replica& replica, const Tensors& shard) {
    const auto [losses, error] =
        cross_entropy(linear(shard[0], replica.weight(0), replica.weight(1)), shard[1]);
    sum(error, 0, into(replica.gradient(1)));
    replica.ready(1);
    matmul(transpose(error), shard[0], into(replica.gradient(0)));
    return losses;
  };
  const Worker first = group.workers()[0];
  return {group,
          {{"w", first.zeros({2, 3})}, {"b", first.zeros({2})}},
          model,
          {.bucket_bytes = 1, .record = recorded}};
}

Batch labelled(const Group& group, int label) {
  Batch batch;
  for (const Worker& worker : group.workers())
    batch.push_back({worker.full({2, 3}, 1), worker.full({2}, label, DType::i32)});
  return batch;
}

void training_runs_ahead_of_the_device(Runtime& runtime) {
  for (const bool recorded : {false, true}) {
    for (const Group& group : {firsts(runtime), runtime.world()}) {
      DataParallel trainer = classifier(group, recorded);
      const Batch batch = labelled(group, 1);
      rehearsed(runtime.worker(0), [&](const Hold& hold) {
        hold.block(runtime.worker(0), {.writes = {batch[0][0]}});
        for (int step = 0; step < 3; ++step) trainer.step(batch, 0.1);
        // A worker answers this only when it has launched all that came before.
        for (const Worker& worker : group.workers()) worker.memory();
        EXPECT_TRUE(hold.released() || !when_ready(trainer.weights()).ready());
        hold.release();
        EXPECT_LT(trainer.take_loss().get(), std::log(2));
      });
    }
  }
}

void steps_that_do_not_count(Runtime& runtime) {
  for (const bool recorded : {false, true}) {
    for (const Group& group : {firsts(runtime), runtime.world()})
      check_steps_that_do_not_count(group, recorded);
  }
  forget_failures(runtime);
}

void a_model_that_throws(Runtime& runtime) {
  const Group world = runtime.world();
  const Worker first = runtime.worker(0);
  for (const bool recorded : {false, true}) {
    bool throws = false;
    const auto model = [&](const Replica& replica, const Tensors& shard) {
      fill_(replica.gradient(1), 1);
      replica.ready(1);
      if (throws && replica.worker() == world.workers().back()) throw std::runtime_error("boom");
      fill_(replica.gradient(0), 1);
      return shard[0];
    };
    DataParallel trainer(world, {{"a", first.zeros({1})}, {"b", first.zeros({1})}}, model,
                         {.optimizer = Sgd{.momentum = 0}, .bucket_bytes = 1, .record = recorded});
    // Each number of rows is recorded anew.
    const auto step = [&](int rows) {
      trainer.step(shard(world, {first.zeros({rows * world.size()})}), rows);
    };
    // If all throw, all simply go on.
    throws = true;
    EXPECT_THROW(step(1), std::runtime_error);
    throws = false;
    step(1);
    throw_in_one_process_and_recover(runtime, trainer, throws, step);
    step(4);
    for (const Tensor& weight : trainer.weights()) EXPECT_THAT(floats(weight), ElementsAre(-2));
  }
  forget_failures(runtime);
}

/// A value on each rank, and the same in a serial model.
class RandomCollectives {
 public:
  explicit RandomCollectives(Group group) : group_(std::move(group)), model_(group_.size()) {
    for (const Worker& worker : group_.workers())
      x_.push_back(worker.full({2 * group_.size()}, group_.rank_of(worker), DType::i32));
    std::iota(model_.begin(), model_.end(), 0);
  }

  void send(const std::vector<int>& kinds, bool checks_indices) const {
    for (const int kind : kinds) {
      for (const Tensor& each : x_) add_(each, group_.rank_of(each.worker()));
      if (checks_indices) copy_(x_[0], gather_rows(x_[0], x_[0].worker().arange(0, x_[0].count())));
      if (kind == 0) group_.all_reduce(x_);
      if (kind == 1) group_.all_gather(group_.reduce_scatter(x_), x_);
      if (kind == 2) group_.all_reduce(x_, ReduceOp::max);
      if (kind == 3) group_.broadcast(x_, 1);
    }
  }
  void model(const std::vector<int>& kinds) {
    for (const int kind : kinds) {
      for (std::uint32_t rank = 0; rank < model_.size(); ++rank) model_[rank] += rank;
      const std::uint32_t most =
          std::ranges::max(model_, {}, [](auto value) { return static_cast<std::int32_t>(value); });
      const std::array results{std::reduce(model_.begin(), model_.end()), most, model_[1]};
      std::ranges::fill(model_, results.at(std::max(kind - 1, 0)));
    }
  }
  void fall_behind() const { delay(x_[0].worker(), {.writes = {x_[0]}}, 1ms); }
  void check() const {
    for (const Tensor& each : x_)
      EXPECT_THAT(each.download<std::int32_t>().get(), Each(static_cast<std::int32_t>(model_[0])));
  }

 private:
  Group group_;
  Tensors x_;
  std::vector<std::uint32_t> model_;
};

// All processes draw the same collectives. Each decides for itself which to record.
void random_programs(Runtime& runtime) {
  for (int seed = 0; seed < setting("TROUPE_TEST_JOB_SEEDS", 6); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 common(seed), own((1000 * seed) + runtime.process());
    const auto pick = [](std::mt19937& random, int count) {
      return static_cast<int>(random() % count);
    };
    RandomCollectives values(seed % 2 == 0 ? firsts(runtime) : runtime.world());
    for (int round = 0; round < 3; ++round) {
      const std::vector kinds{pick(common, 4), pick(common, 3), pick(common, 3)};
      const auto send = [&, checks = pick(own, 3) == 0] { values.send(kinds, checks); };
      Program program = record(send);
      for (int run = 0; run < 4; ++run) {
        if (pick(own, 12) == 0) program = record(send);
        if (pick(own, 6) == 0) values.fall_behind();
        pick(own, 12) == 0 ? send() : program.run();
        values.model(kinds);
      }
    }
    values.check();
  }
}

}  // namespace

std::vector<std::pair<const char*, Scenario>> run_scenarios() {
  return {{"runs that one process does otherwise", runs_that_one_process_does_otherwise},
          {"a run with several groups", a_run_with_several_groups},
          {"runs that do not match", runs_that_do_not_match},
          {"a late failure", a_late_failure_changes_no_output},
          {"a bad index in a run", a_bad_index_in_a_run},
          {"a known failure in a run", a_known_failure_in_a_run},
          {"a function that throws", a_function_that_throws_as_it_is_captured},
          {"training runs ahead", training_runs_ahead_of_the_device},
          {"steps that do not count", steps_that_do_not_count},
          {"a model that throws", a_model_that_throws},
          {"random programs", random_programs}};
}

}  // namespace troupe::test
