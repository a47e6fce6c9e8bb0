// Jobs of several processes: as threads, as a child that dies, and under mpirun (see mpi.sh).
#include <barrier>
#include <latch>
#include <set>
#include <thread>

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "job/channels.hpp"
#include "job/scenarios.hpp"
#include "support/group_ops.hpp"
#include "support/hold.hpp"
#include "support/internals.hpp"
#include "support/layouts.hpp"

namespace troupe::test {
namespace {

// No `body` begins until every runtime has started, which can take longer than a short time-out.
void as_threads(int processes, const Options& options,
                const std::function<void(Runtime&, SocketBootstrap&)>& body) {
  std::latch started(processes);
  std::vector<std::jthread> threads;
  for (const auto& end : SocketBootstrap::mesh(processes)) {
    threads.emplace_back([&body, &started, own = options, end]() mutable {
      own.backend = Backend::host;
      own.bootstrap = end;
      own.on_unobserved_error = [](const Error& /*error*/) {};
      Runtime runtime(own);
      runtime.synchronize();
      started.arrive_and_wait();
      body(runtime, *end);
    });
  }
}

// Every process calls this. When all have finished their work, `lost` goes silent, unless it is -1.
void silence(int lost, const Runtime& runtime, SocketBootstrap& end, std::barrier<>& all) {
  runtime.synchronize();
  all.arrive_and_wait();
  end.silent = runtime.process() == lost;
  all.arrive_and_wait();
}

void play_scenarios(Runtime& runtime, std::string_view but = {}) {
  for (const auto& scenarios : {job_scenarios(), run_scenarios(), layout_scenarios()}) {
    for (const auto& [name, scenario] : scenarios) {
      SCOPED_TRACE(name);
      if (name != but) scenario(runtime);
    }
  }
}

void play_stage_scenarios(Runtime& runtime) {
  for (const auto& [name, scenario] : stage_scenarios()) {
    SCOPED_TRACE(name);
    scenario(runtime);
  }
}

TEST(Jobs, PassEveryScenarioThroughAUsersBootstrap) {
  const auto body = [](Runtime& runtime, SocketBootstrap& /*end*/) { play_scenarios(runtime); };
  as_threads(3, {.workers = 1, .peer_timeout = patience, .check = Checking{}}, body);
  as_threads(2, {.workers = 3, .simulated_gpus = 2, .peer_timeout = patience}, body);
  // A host that may not run ahead passes all but those that ask it to.
  as_threads(2,
             {.workers = 3,
              .simulated_gpus = 2,
              .limits = {.inbox_commands = 2, .flight_commands = 3},
              .peer_timeout = patience},
             [](Runtime& runtime, SocketBootstrap& /*end*/) {
               play_scenarios(runtime, "training runs ahead");
             });
}

TEST(Jobs, AReplicasStagesMayBeInSeveralProcesses) {
  for (const int workers : {1, 3}) {
    as_threads(2, {.workers = workers, .peer_timeout = patience},
               [](Runtime& runtime, SocketBootstrap& /*end*/) { play_stage_scenarios(runtime); });
  }
}

TEST(Jobs, AStageWhoseProcessIsLostIsAnErrorInTheOthers) {
  std::barrier all(2);
  as_threads(2, {.workers = 1, .peer_timeout = 2s}, [&](Runtime& runtime, SocketBootstrap& end) {
    DataParallel trainer = layered_trainer(runtime.world(), {.stages = 2});
    trainer.step(layered_batch(trainer, 0, 8), 0.01);
    EXPECT_GT(trainer.take_loss().get(), 0);
    silence(1, runtime, end, all);
    for (int round = 0; round < 2 && !end.silent; ++round)
      EXPECT_FAILS(peer, trainer.step(layered_batch(trainer, 0, 8), 0.01), "process 1");
    all.arrive_and_wait();
  });
}

TEST(Jobs, TensorsOnAGroupOfSeveralProcessesGiveOneWorkersResults) {
  for (const bool recorded : {false, true}) {
    as_threads(2, {.workers = recorded ? 1 : 2, .peer_timeout = patience},
               [&](Runtime& runtime, SocketBootstrap& /*end*/) {
                 check_ops_on(runtime.world(), {.recorded = recorded, .in_sections = !recorded});
               });
  }
}

// With a fault at one of process 1's device calls. False if there was no such call.
bool run_with_fault(Fault fault, int at, int& failures) {
  std::atomic<int> calls = 0;
  std::mutex mutex;
  std::set<std::thread::id> faulty_threads;
  const auto inject = [&](int /*worker*/, DeviceCall /*call*/) {
    const std::lock_guard lock(mutex);
    return faulty_threads.contains(std::this_thread::get_id()) && calls++ == at ? fault
                                                                                : Fault::none;
  };
  std::atomic<bool> failed = false;
  as_threads(
      2, {.workers = 1, .peer_timeout = patience, .check = Checking{}, .inject_fault = inject},
      [&](Runtime& runtime, SocketBootstrap& /*end*/) {
        const Group world = runtime.world();
        const Worker own = runtime.worker(0);
        const Tensors x = filled(world, 0), ones = filled(world, 1);
        const Tensor rows = own.arange(1, -1, -1);
        const auto send = [&](bool broadcasts) {
          world.all_reduce({gather_rows(ones[0], rows, into(x[0]))});
          broadcasts ? world.broadcast({add_(x[0], 1)}, 1)
                     : world.all_reduce({add_(x[0], 1)}, ReduceOp::max);
        };
        const Program in_graphs = record([&] { send(false); }),
                      between_graphs = record([&] { send(true); });
        if (runtime.process() == 1) {
          own.launch({}, [&](LaunchContext& /*context*/) {
            const std::lock_guard lock(mutex);
            faulty_threads.insert(std::this_thread::get_id());
          });
        }
        for (int step = 0; step < 4; ++step) {
          step == 3 ? send(false) : step == 2 ? between_graphs.run() : in_graphs.run();
          try {
            EXPECT_THAT(floats(x[0]), testing::Each(3));
          } catch (const Error& error) {
            EXPECT_THAT(error.what(), testing::AnyOf(HasSubstr("injected"), HasSubstr("out of")));
            failed = true;
          }
        }
      });
  failures += failed ? 1 : 0;
  return calls > at;
}

TEST(Jobs, GiveTheRightResultOrTheCauseWithAFaultAtAnyCall) {
  for (const Fault fault : {Fault::fail, Fault::sticky}) {
    int failures = 0;
    const int step = setting("TROUPE_TEST_STALL_STEP", 3);
    for (int at = fault == Fault::fail ? 0 : 1;; at += step) {
      SCOPED_TRACE(testing::Message() << "fault " << static_cast<int>(fault) << " at call " << at);
      if (!run_with_fault(fault, at, failures)) break;
    }
    EXPECT_GT(failures, 3);
  }
}

TEST(Jobs, AProcessThatGoesSilentFailsTheOthersWithinTheTimeOut) {
  for (const int lost : {0, 2}) {
    std::barrier all(3);
    as_threads(
        3, {.workers = 1, .peer_timeout = 500ms}, [&](Runtime& runtime, SocketBootstrap& end) {
          const Group world = runtime.world();
          world.barrier().get();
          silence(lost, runtime, end, all);
          for (int round = 0; round < 20 && !end.silent; ++round) {
            const Tensors x = filled(world, 1);
            world.all_reduce(x);
            EXPECT_FAILS(peer, floats(x[0]), "process " + std::to_string(lost), "within 0.5 s");
            EXPECT_TRUE(x[0].clear_error().get().intact);
          }
          all.arrive_and_wait();
        });
  }
}

TEST(Jobs, AStuckWorkerFailsTheOtherProcessesCollectives) {
  std::latch over(2);
  as_threads(2, {.workers = 1, .peer_timeout = 1h, .watchdog = lenient_watchdog},
             [&](Runtime& runtime, SocketBootstrap& /*end*/) {
               const Tensors x = filled(runtime.world(), 1);
               std::optional<Stall> stall;
               if (runtime.process() == 1) stall.emplace(runtime.worker(0));
               runtime.world().all_reduce(x);
               if (stall) {
                 stall->time_out();
               } else {
                 EXPECT_FAILS(peer, floats(x[0]), "process 1", "inside the function launch");
               }
               over.arrive_and_wait();
             });
}

TEST(Jobs, AProcessThatHasShutDownIsNotWaitedFor) {
  as_threads(2, {.workers = 1, .peer_timeout = 1h}, [](Runtime& runtime, SocketBootstrap& /*end*/) {
    if (runtime.process() == 0) return runtime.world().send(runtime.worker(0).full({1}, 7), 1);
    EXPECT_THAT(floats(runtime.world().receive(runtime.worker(0).empty({1}), 0)), ElementsAre(7));
    EXPECT_FAILS(peer, runtime.world().barrier().get(), "process 0 (rank 0) has shut down");
  });
}

TEST(Jobs, AtTheEndAProcessIsWaitedForAsLongAsItAnswers) {
  for (const bool answers : {true, false}) {
    std::atomic<bool> has_saved = false;
    const auto ends = SocketBootstrap::mesh(2);
    const auto options = [&](int process) {
      return Options{.backend = Backend::host, .bootstrap = ends[process], .peer_timeout = 500ms};
    };
    std::barrier both(2);
    std::latch gone(1);
    const std::string said = stderr_of([&] {
      const std::jthread slow([&] {
        const Runtime runtime(options(0));
        silence(answers ? -1 : 0, runtime, *ends[0], both);
        answers ? std::this_thread::sleep_for(1200ms) : gone.wait();
        has_saved = true;
      });
      silence(-1, Runtime(options(1)), *ends[1], both);
      EXPECT_EQ(has_saved, answers);
      gone.count_down();
    });
    EXPECT_EQ(said.find("process 0 (rank 0) did not answer") == std::string::npos, answers) << said;
  }
}

TEST(Jobs, DoNotStartUnlessEveryProcessDoes) {
  const auto ends = SocketBootstrap::mesh(2);
  const std::jthread other(
      [&] { EXPECT_REJECTED(Runtime({.workers = -1, .bootstrap = ends[1]}), "workers is -1"); });
  EXPECT_REJECTED(Runtime({.backend = Backend::host, .bootstrap = ends[0]}), "workers is -1",
                  "process 1");
  EXPECT_FAILS(peer, Runtime({.bootstrap = SocketBootstrap::mesh(2)[0], .peer_timeout = 20ms}),
               "process 1 did not come");
}

TROUPE_BACKEND_SUITE(Processes);

TEST_P(Processes, OneThatDiesInACollectiveFailsItAndLetsTheOtherShutDown) {
  std::array<int, 2> pair{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
  std::array<std::string, 4> words{"troupe_tests", std::string(dying_flag),
                                   std::string(to_string(GetParam().backend)),
                                   std::to_string(pair[1])};
  std::array<char*, 5> arguments{words[0].data(), words[1].data(), words[2].data(), words[3].data(),
                                 nullptr};
  pid_t child = -1;
  ASSERT_EQ(posix_spawn(&child, "/proc/self/exe", nullptr, nullptr, arguments.data(), environ), 0);
  close(pair[1]);
  // On a busy machine, starting CUDA could take it longer than the time-out.
  char has_started = 0;
  ASSERT_EQ(read(pair[0], &has_started, 1), 1);

  const Group world =
      start({.workers = 1,
             .bootstrap = std::make_shared<SocketBootstrap>(std::vector{-1, pair[0]}),
             .peer_timeout = on_cuda() ? 8s : 2s})
          .world();
  const Tensors x = filled(world, 1);
  world.all_reduce(x);
  EXPECT_THAT(floats(x[0]), testing::Each(2));
  world.all_reduce(x);
  EXPECT_FAILS(peer, floats(x[0]), "did not finish");
  EXPECT_THAT(floats(worker().full({1}, 3)), ElementsAre(3));
  stop();
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status));
}

// It skips the test unless mpi.sh has started this process.
void under_mpirun(Backend backend, const std::function<void(Runtime&)>& body) {
  const char* workers = std::getenv("TROUPE_TEST_JOB_WORKERS");  // NOLINT(concurrency-mt-unsafe)
  if (workers == nullptr) GTEST_SKIP() << "mpi.sh runs this";
  Runtime runtime({.workers = std::stoi(workers), .backend = backend, .peer_timeout = patience});
  body(runtime);
}

TEST_P(Processes, PassEveryScenarioUnderMpirun) {
  under_mpirun(GetParam().backend, [](Runtime& runtime) {
    ASSERT_GT(runtime.process_count(), 1);
    play_scenarios(runtime);
  });
}

TEST_P(Processes, EachHaveAStageOfOneReplica) {
  under_mpirun(GetParam().backend, [](Runtime& runtime) {
    ASSERT_EQ(runtime.process_count(), 2);
    play_stage_scenarios(runtime);
  });
}

}  // namespace

// It reports that it is ready for the second collective, but its stream never gets there.
void die_in_a_collective(Backend backend, int socket) {
  alarm(120);
  setenv("NCCL_HOSTID", "the dying one", 1);  // NOLINT(concurrency-mt-unsafe)
  Runtime({.workers = 1, .backend = backend, .mpi = false}).synchronize();
  if (write(socket, ".", 1) != 1) std::abort();
  const Runtime runtime({.workers = 1,
                         .backend = backend,
                         .bootstrap = std::make_shared<SocketBootstrap>(std::vector{socket, -1})});
  const Tensors x = filled(runtime.world(), 1);
  runtime.world().all_reduce(x);
  runtime.synchronize();
  delay(runtime.worker(0), {}, patience);
  fill_(x[0], 1);
  runtime.world().all_reduce(x);
  runtime.worker(0).memory();
  static_cast<void>(raise(SIGKILL));
  std::abort();
}

// Process 0 has finished its part, and could abort it at any time. Process 1 finishes long after
// their agreement.
bool late_result_counts(bool can_ask) {
  std::atomic<bool> counts = false;
  std::latch first_is_done(1), over(2);
  as_threads(2, {.workers = 1, .peer_timeout = 2s}, [&](Runtime& runtime, SocketBootstrap& end) {
    runtime.world().all_reduce(filled(runtime.world(), 1));
    runtime.synchronize();
    const Hold hold(runtime.worker(0));
    const Tensors y = {runtime.worker(0).zeros({1})};
    if (runtime.process() == 1) hold.block(runtime.worker(0), {.writes = y});
    fill_(y[0], 1);
    runtime.world().broadcast(y, 0);
    if (runtime.process() == 0) {
      runtime.synchronize();
      std::this_thread::sleep_for(100ms);
      end.silent = !can_ask;
      first_is_done.count_down();
    } else {
      first_is_done.wait();
      std::this_thread::sleep_for(700ms);
      hold.release();
      try {
        counts = floats(y[0]) == std::vector{1.F};
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::peer);
      }
    }
    over.arrive_and_wait();
  });
  return counts;
}

TEST(Jobs, CountALateResultOnlyIfTheOthersShowThatTheyHaveNotAborted) {
  EXPECT_TRUE(late_result_counts(/*can_ask=*/true));
  stderr_of([] { EXPECT_FALSE(late_result_counts(/*can_ask=*/false)); });
}

TEST(Jobs, RefuseACollectiveThatOnlyOneProcessDifferentiates) {
  as_threads(2, {.workers = 1, .peer_timeout = patience},
             [](Runtime& runtime, SocketBootstrap& /*end*/) {
               const Tensor x = runtime.worker(0).full({1}, 1);
               const auto summed = [&](const Tensors& in) {
                 const Tensor own = clone(in[0]);
                 runtime.world().all_reduce({own});
                 return own;
               };
               if (runtime.process() == 0) {
                 const auto [value, gradients] = value_and_grad(summed, {x});
                 EXPECT_REJECTED(floats(value), "inside value_and_grad");
                 gradients[0].clear_error().get();
               } else {
                 EXPECT_REJECTED(floats(summed({x})), "inside value_and_grad");
                 summed({x}).clear_error().get();
               }
             });
}

TEST(Jobs, RefuseTrainersAndLoadersThatDiffer) {
  as_threads(
      2, {.workers = 1, .peer_timeout = patience}, [](Runtime& runtime, SocketBootstrap& /*end*/) {
        const Group world = runtime.world();
        const Worker own = runtime.worker(0);
        const int process = runtime.process();
        std::vector<Parameter> parameters{{"gain", own.zeros({1})}, {"bias", own.zeros({1})}};
        const auto model = [](const Weights& w, const Tensors& in) {
          return (in[0] * w["gain"]) + w["bias"];
        };
        EXPECT_REJECTED(DataParallel(world, {parameters[process], parameters[1 - process]}, model),
                        "order");
        EXPECT_REJECTED(DataParallel(world, parameters, model, {.clip_norm = 1 + process}),
                        "options");
        const HostArray samples(std::array<float, 4>{1, 2, 3, 4}, {4});
        EXPECT_REJECTED(Loader(world, {samples}, {.seed = static_cast<std::uint64_t>(process)}),
                        "seed");
        EXPECT_REJECTED(
            Loader(world, {HostArray(std::vector<float>(4, static_cast<float>(process)), {4})}),
            "their data");
        for (const bool recorded : {false, true}) {
          DataParallel trainer(world, parameters, model, {.record = recorded});
          Loader loader(world, {samples});
          for (int step = 0; step < 3; ++step) trainer.step(loader.next(), 0);
          trainer.step(loader.next(), 0.5 + process);
          EXPECT_REJECTED(trainer.take_loss().get(), "rate 0.5", "rate 1.5");
          EXPECT_TRUE(trainer.clear_error().intact);
          EXPECT_THAT(floats(trainer.weights()[0]), ElementsAre(0));
        }
      });
}

}  // namespace troupe::test
