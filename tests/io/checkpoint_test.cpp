// A run that is saved and resumed is the run that was never broken.
#include <cmath>

#include "support/array.hpp"
#include "train/checkpoints/checksums.hpp"

namespace troupe::test {
namespace {

// The fixture of version 1 was written by this after five steps, with no dropout. Do not change its
// arithmetic.
struct TinyRun {
  TinyRun(const Group& group, double dropped, std::uint64_t seed, bool shuffle = true)
      : trainer(group, {{"w", group.workers()[0].full({1}, seed)}},
                [dropped](const Replica& replica, const Tensors& shard) {
                  const Tensor x = dropout(shard[0], dropped).y;
                  const Tensor miss = (x * replica.weight(0)) - 1;
                  sum(miss * x, keep(0), into(replica.gradient(0)));
                  return miss * miss;
                },
                {.optimizer = AdamW{}}),
        loader(group, {HostArray(std::array<float, 7>{1, 2, 3, 4, 5, 6, 7}, {7})},
               {.batch = 4, .shuffle = shuffle, .seed = seed}) {}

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
  NamedArrays good = SafetensorsFile(path).read_all();
  good.erase("checksums");
  const float weight = run.steps(1);
  const auto load_with = [&](const std::string& name, const HostArray& array, const char* version) {
    NamedArrays changed = good;
    changed[name] = array;
    save_safetensors(path, changed, {{"troupe.checkpoint", version}});
    load_checkpoint(path, run.trainer, &run.loader);
  };
  EXPECT_FAILS(file, load_with("extra", {}, "4"), path, "version 4");
  EXPECT_FAILS(file, load_with("second_moment.w", {}, "1"), path, "second_moment.w is f32[0]");
  EXPECT_FAILS(file, load_with("weights.v", {}, "1"), "2 parameters");
  EXPECT_FAILS(file, load_with("loader", {std::array<std::int64_t, 3>{0, 0, 8}, {3}}, "1"),
               "8 samples");
  EXPECT_FAILS(file, save_checkpoint(folder / "no/such", run.trainer), "no/such");
  EXPECT_EQ(run.steps(0), weight);
  EXPECT_EQ(run.loader.position(), 4);
}

TEST_P(Checkpoints, OneThatIsOverwrittenWhileItLoadsIsNoticed) {
  const Scratch folder;
  TinyRun run(runtime().world(), 0, 1);
  save_checkpoint(folder / "old", run.trainer);
  run.steps(1);
  save_checkpoint(folder / "new", run.trainer);
  detail::CheckedFile file(folder / "old", SafetensorsFile(folder / "old"),
                           /*needs_checksums=*/true);
  file.check_all();
  write_file(folder / "old", read_file(folder / "new"));
  EXPECT_FAILS(file, file.read("weights.w"), "weights.w has changed while it was being loaded");
}

TEST_P(Checkpoints, OneOfAnotherOrderLoadsWithAWarning) {
  const Scratch folder;
  const TinyRun shuffled(runtime().world(), 0, 1);
  TinyRun in_order(runtime().world(), 0, 2, /*shuffle=*/false);
  save_checkpoint(folder / "run", shuffled.trainer, &shuffled.loader);
  EXPECT_THAT(
      stderr_of([&] { load_checkpoint(folder / "run", in_order.trainer, &in_order.loader); }),
      HasSubstr("shuffle was true and is false"));
  EXPECT_EQ(in_order.steps(0), 1);
}

// The fixtures of versions 2 and 3 were written by this after four steps, of which the third is
// skipped.
struct GroupedRun {
  GroupedRun(const Worker& worker, double start)
      : optimizer({{"w", worker.full({2}, start)},
                   {"gain", worker.full({1}, start)},
                   {"table", worker.full({1}, start)}},
                  {.optimizer = Sgd{.weight_decay = 0.1},
                   .clip_norm = 2,
                   .groups = {{.names = {"gain"}, .weight_decay = 0, .rate_factor = 2},
                              {.names = {"table"}, .frozen = true}},
                   .buffers = {{"seen", worker.zeros({}, DType::i64)}}}),
        loader(worker, {HostArray(std::array<float, 5>{1, 2, NAN, 4, 5}, {5})},
               {.batch = 1, .shuffle = false}) {}

  void steps(int count) {
    for (; count > 0; --count) {
      const Tensor x = loader.next()[0][0];
      for (const char* name : {"w", "gain"})
        mul(x * optimizer.weight("table"), optimizer.weight(name), into(optimizer.gradient(name)));
      add_(optimizer.buffer("seen"), 1);
      optimizer.step(0.1);
    }
  }

  Optimizer optimizer;
  Loader loader;
};

void resume_grouped_run(const std::string& fixture) {
  const Runtime runtime({.backend = Backend::host});
  GroupedRun resumed(runtime.worker(0), 9), fresh(runtime.worker(0), 1);
  EXPECT_EQ(stderr_of([&] {
              load_checkpoint(TROUPE_TESTS_FOLDER "/io/" + fixture, resumed.optimizer,
                              &resumed.loader);
            }),
            "");
  resumed.steps(3);
  fresh.steps(7);
  for (const char* name : {"w", "gain", "table"})
    EXPECT_NEAR(floats(resumed.optimizer.weight(name))[0], floats(fresh.optimizer.weight(name))[0],
                1e-6);
  EXPECT_EQ(resumed.optimizer.buffer("seen").item<std::int64_t>().get(), 6);
  EXPECT_EQ(resumed.optimizer.stats().get().skipped_steps, 1);
}

TEST(CheckpointFormats, VersionTwoStillOpensAndGoesOnAsItWould) {
  resume_grouped_run("checkpoint-v2.safetensors");
}

TEST(CheckpointFormats, VersionThreeStillOpensAndGoesOnAsItWould) {
  resume_grouped_run("checkpoint-v3.safetensors");
}

TEST(CheckpointFormats, NoByteOfVersionThreeCanChangeUnnoticed) {
  const Runtime runtime({.backend = Backend::host});
  const Scratch folder;
  const std::string whole = read_file(TROUPE_TESTS_FOLDER "/io/checkpoint-v3.safetensors");
  GroupedRun run(runtime.worker(0), 9);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] = static_cast<char>(damaged[at] ^ 1);
    write_file(folder / "run", damaged);
    ASSERT_TRUE(fails_with(ErrorCode::file, {folder / "run"}, [&] {
      load_checkpoint(folder / "run", run.optimizer, &run.loader);
    })) << at;
  }
  EXPECT_THAT(floats(run.optimizer.weight("w")), testing::Each(9));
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
