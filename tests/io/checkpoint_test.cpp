// A run that is saved and resumed is the run that was never broken.
#include "support/array.hpp"

namespace troupe::test {
namespace {

// The fixture was written by this after five steps, with no dropout. Do not change its arithmetic.
struct TinyRun {
  TinyRun(const Group& group, double dropped, std::uint64_t seed)
      : trainer(group, {{"w", group.workers()[0].full({1}, seed)}},
                [dropped](const Replica& replica, const Tensors& shard) {
                  const Tensor x = dropout(shard[0], dropped).y;
                  const Tensor miss = (x * replica.weight(0)) - 1;
                  sum(miss * x, keep(0), into(replica.gradient(0)));
                  return miss * miss;
                },
                {.optimizer = AdamW{}}),
        loader(group, {HostArray(std::array<float, 7>{1, 2, 3, 4, 5, 6, 7}, {7})},
               {.batch = 4, .seed = seed}) {}

  float steps(int count) {
    for (; count > 0; --count) trainer.step(loader.next(), 0.1);
    return floats(trainer.weights()[0])[0];
  }

  DataParallel trainer;
  Loader loader;
};

TROUPE_BACKEND_SUITE(Checkpoints);

TEST_P(Checkpoints, ResumeExactlyAndAlsoWithOtherWorkers) {
  const Scratch folder;
  for (const double dropped : {0.3, 0.0}) {
    TinyRun first(start({.workers = 2}).world(), dropped, 1);
    first.steps(5);
    save_checkpoint(folder / "run", first.trainer, &first.loader, {{"note", "five"}});
    const float unbroken = first.steps(6);

    TinyRun again(start({.workers = 2}).world(), dropped, 9);
    EXPECT_EQ(load_checkpoint(folder / "run", again.trainer, &again.loader),
              (Metadata{{"note", "five"}}));
    EXPECT_EQ(again.steps(6), unbroken);

    TinyRun wider(start({.workers = 3}).world(), dropped, 9);
    load_checkpoint(folder / "run", wider.trainer, &wider.loader);
    EXPECT_NE(worker(2).generator().subsequence, worker(0).generator().subsequence);
    if (dropped == 0) {
      EXPECT_NEAR(wider.steps(6), unbroken, 1e-5);
    }
  }
}

TEST_P(Checkpoints, OneThatDoesNotFitChangesNothing) {
  const Scratch folder;
  const std::string path = folder / "run";
  TinyRun run(runtime().world(), 0, 1);
  save_checkpoint(path, run.trainer, &run.loader);
  const NamedArrays good = SafetensorsFile(path).read_all();
  const float weight = run.steps(1);
  const auto load_with = [&](const std::string& name, const HostArray& array, const char* version) {
    NamedArrays changed = good;
    changed[name] = array;
    save_safetensors(path, changed, {{"troupe.checkpoint", version}});
    load_checkpoint(path, run.trainer, &run.loader);
  };
  EXPECT_FAILS(file, load_with("extra", {}, "2"), path, "version 2");
  EXPECT_FAILS(file, load_with("second_moment.w", {}, "1"), path, "second_moment.w is f32[0]");
  EXPECT_FAILS(file, load_with("weights.v", {}, "1"), "2 parameters");
  EXPECT_FAILS(file, load_with("loader", {std::array<std::int64_t, 3>{0, 0, 8}, {3}}, "1"),
               "8 samples");
  EXPECT_FAILS(file, save_checkpoint(folder / "no/such", run.trainer), "no/such");
  EXPECT_EQ(run.steps(0), weight);
  EXPECT_EQ(run.loader.position(), 4);
}

TEST(CheckpointFormats, VersionOneStillOpensAndGoesOnAsItWould) {
  const Runtime runtime({.backend = Backend::host});
  TinyRun resumed(runtime.world(), 0, 9);
  TinyRun fresh(runtime.world(), 0, 1);
  load_checkpoint(TROUPE_TESTS_FOLDER "/io/checkpoint-v1.safetensors", resumed.trainer,
                  &resumed.loader);
  EXPECT_EQ(resumed.loader.position(), 18);
  EXPECT_NEAR(resumed.steps(6), fresh.steps(11), 1e-6);
}

}  // namespace
}  // namespace troupe::test
