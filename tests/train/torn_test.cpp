// A fault at each device call of a step on a grid: it changes nothing, or the trainer says so.
#include <atomic>

#include "support/layouts.hpp"

namespace troupe::test {
namespace {

enum class Outcome : std::uint8_t { no_such_call, unchanged, counted, torn, worker_lost };

// It meets one fault after another, so it must also recover from each.
class FaultyGrid {
 public:
  explicit FaultyGrid(const DataParallelOptions& layout)
      : trainer_(layered_trainer(runtime_.world(), layout)) {
    for (NamedArrays* state : {&before_, &after_}) {
      trainer_.step(batch_, 0.02);
      *state = trainer_.state();
    }
  }

  Outcome step_with_fault_at(int call) {
    trainer_.restore(before_);
    settle();
    calls_ = 0;
    at_ = call;
    try {
      trainer_.step(batch_, 0.02);
      EXPECT_TRUE(trainer_.stats().wait_for(patience));
      settle();
    } catch (const Error& error) {
      EXPECT_TRUE(has_lost_a_worker()) << error.what();
    }
    at_ = -1;
    if (calls_ <= call) return Outcome::no_such_call;
    if (!has_lost_a_worker()) return recover();
    EXPECT_FAILS(device, trainer_.state(), "injected");
    return Outcome::worker_lost;
  }

 private:
  void settle() const {
    for (const Worker& worker : runtime_.workers())
      EXPECT_TRUE(worker.when_done().wait_for(patience));
  }
  bool has_lost_a_worker() const {
    return std::ranges::any_of(runtime_.workers(),
                               [](const Worker& worker) { return worker.failure().has_value(); });
  }

  Outcome recover() {
    if (!trainer_.clear_error().intact) {
      EXPECT_REJECTED(trainer_.step(batch_, 0.02), "changed in part");
      EXPECT_REJECTED(trainer_.state(), "changed in part");
      EXPECT_FALSE(trainer_.clear_error().intact);
      return Outcome::torn;
    }
    const bool is_unchanged = same_state(trainer_.state(), before_, 0);
    if (is_unchanged) trainer_.step(batch_, 0.02);
    EXPECT_TRUE(same_state(trainer_.state(), after_, 0));
    EXPECT_EQ(floats(trainer_.named_weights(1)["b.weight"]),
              after_.at("weights.b.weight").to_vector<float>());
    return is_unchanged ? Outcome::unchanged : Outcome::counted;
  }

  std::atomic<int> calls_ = 0, at_ = -1;
  Runtime runtime_{{.workers = 4,
                    .backend = Backend::host,
                    .simulated_gpus = 4,
                    .inject_fault =
                        [this](int /*worker*/, DeviceCall /*call*/) {
                          return calls_++ == at_ ? Fault::fail : Fault::none;
                        },
                    .on_unobserved_error = [](const Error& /*error*/) {}}};
  DataParallel trainer_;
  Batch batch_ = layered_batch(trainer_, 0, 6);
  NamedArrays before_, after_;
};

void fail_each_call(const DataParallelOptions& layout, std::map<Outcome, int>& outcomes) {
  std::optional<FaultyGrid> grid;
  for (int call = 0; !testing::Test::HasFailure(); call += setting("TROUPE_TEST_STALL_STEP", 5)) {
    SCOPED_TRACE(testing::Message() << "fault at call " << call);
    if (!grid) grid.emplace(layout);
    const Outcome outcome = grid->step_with_fault_at(call);
    if (outcome == Outcome::no_such_call) return;
    ++outcomes[outcome];
    if (outcome == Outcome::worker_lost) grid.reset();
  }
}

TEST(Faults, AtEveryCallOfAStepOnAGrid) {
  std::map<Outcome, int> outcomes;
  for (const bool recorded : {false, true}) {
    for (const bool sharded : {false, true}) {
      SCOPED_TRACE(testing::Message() << "recorded " << recorded << ", sharded " << sharded);
      fail_each_call(
          {.record = recorded, .stages = 2, .micro_batches = 2, .shard_optimizer = sharded},
          outcomes);
    }
  }
  EXPECT_GT(outcomes[Outcome::torn], 0);
  EXPECT_GT(outcomes[Outcome::unchanged], outcomes[Outcome::torn]);
}

}  // namespace
}  // namespace troupe::test
