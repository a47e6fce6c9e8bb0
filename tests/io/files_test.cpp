// Round trips, damaged files, and saves that fail. interchange.py checks against the real packages.
#include <csignal>
#include <filesystem>

#include <sys/resource.h>

#include "io/made_by_hand.hpp"
#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Files);

TEST_P(Files, ViewsOfEveryTypeComeBackAsTheyWere) {
  const Scratch folder;
  Cases cases(worker(), 1);
  NamedTensors tensors;
  std::map<std::string, Array> wanted;
  for (int i = 0; i < 40; ++i) {
    const DType type = all_types[i % all_types.size()];
    const std::string name = "größe \"" + std::to_string(i);
    tensors[name] = cases.place(wanted[name] = cases.awkward_values(cases.sizes(0, 4), type), type);
    if (type == DType::bf16) continue;
    save_npy(folder / "x.npy", tensors[name]);
    EXPECT_TRUE(matches(load_npy(folder / "x.npy", worker(1)), wanted[name]));
  }
  save_safetensors(folder / "all", tensors, {{"作者", "a\nb"}});
  const SafetensorsFile file(folder / "all");
  EXPECT_EQ(file.metadata(), (Metadata{{"作者", "a\nb"}}));
  for (const auto& [name, array] : file.read_all()) {
    EXPECT_EQ(array.dtype(), tensors[name].dtype());
    EXPECT_TRUE(matches(worker().upload(array), wanted[name]));
    EXPECT_TRUE(matches(file.read(name, worker(1)), wanted[name]));
  }
  EXPECT_EQ(file.names().size(), 40);
}

TEST_P(Files, ABigTensorStreamsThroughLittleMemory) {
  const Scratch folder;
  start({.workers = 2, .limits = {.memory_bytes = 60 * mebibyte}});
  const Tensor x = transpose(reshape(worker().arange(0, 10 * mebibyte, 1, DType::i32), {-1, 2}));
  save_npy(folder / "big.npy", x);
  const Tensor back = load_npy(folder / "big.npy", worker(1));
  EXPECT_EQ(select(select(back, 0, 1), 0, (5 * mebibyte) - 2).item<int>().get(),
            (10 * mebibyte) - 3);
  EXPECT_EQ(sum(back).item<std::int64_t>().get(), 5 * mebibyte * ((10 * mebibyte) - 1));
  for (const Worker& each : runtime().workers()) EXPECT_LE(each.memory().pinned, 12 * mebibyte);
}

TEST(DamagedFiles, GetAnErrorThatNamesTheFileAndTheCause) {
  const Scratch folder;
  const std::string path = folder / "damaged";
  const auto entry = [](const std::string& type, const std::string& shape,
                        const std::string& offsets) {
    return R"({"x":{"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
           "}}";
  };
  EXPECT_FAILS(file, SafetensorsFile(path), path, "cannot open");
  EXPECT_FAILS(file, load_npy(folder / ""), "not a regular file");
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "it is empty"},
           {std::string(9, '\x7f'), "the limit is"},
           {safetensors_with("{}", 0).substr(0, 9), "cut off"},
           {safetensors_with("[1]", 0), "not a JSON object"},
           {safetensors_with(std::string(100'000, '['), 0), "nested more than 64 deep"},
           {safetensors_with(entry("F32", "[2]", "[0,8]"), 7), "cut off"},
           {safetensors_with(entry("F32", "[2]", "[0,8]"), 9), "too long"},
           {safetensors_with(entry("F32", "[2]", "[4,12]"), 12), "gap"},
           {safetensors_with(entry("F32", "[1000000000000]", "[0,8]"), 8), "does not match"},
           {safetensors_with(entry("F32", "[4294967296,4294967296]", "[0,0]"), 0),
            "does not match"},
           {safetensors_with(entry("F32", "[-2]", "[0,8]"), 8), "negative"},
           {safetensors_with(entry("F8_E8M0", "[4]", "[0,4]"), 4), "F8_E8M0"},
           {safetensors_with(R"({"__metadata__":{"a":1}})", 0), "map of strings"}}) {
    write_file(path, bytes);
    EXPECT_FAILS(file, SafetensorsFile(path).read_all(), path, cause);
  }
  const auto header = [](const std::string& type, const std::string& shape) {
    return "{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + "}";
  };
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"\x93NUM", "cut off"},
           {"PK\3\4....", "zip"},
           {"hello, world", "not an .npy"},
           {std::string("\x93NUMPY\2\0\xff\xff\xff\x7f", 12), "the limit is"},
           {npy_with(header("'<f4'", "(1000000000000,)"), 8), "cut off"},
           {npy_with(header("'<f4'", "(4294967296, 4294967296)"), 0), "too large"},
           {npy_with(header("'<c8'", "()"), 8), "<c8"},
           {npy_with(header("'|O'", "()"), 8), "|O"},
           {npy_with(header("[('a', '<f4')]", "()"), 4), "records"},
           {npy_with("{'shape': ()}", 4), "lacks"}}) {
    write_file(path, bytes);
    EXPECT_FAILS(file, load_npy(path), path, cause);
  }
  EXPECT_REJECTED(save_npy(path, HostArray({1}, DType::bf16)), "no bf16");
  EXPECT_REJECTED(save_safetensors(path, NamedArrays{{"\xff", {}}}), "UTF-8");
}

TEST(DamagedFiles, NoMutationDoesWorseThanThat) {
  const Scratch folder;
  const std::string path = folder / "fuzzed";
  const HostArray sample(std::vector<std::int16_t>(6), {2, 3});
  save_safetensors(path, NamedArrays{{"a", sample}, {"b", {}}, {"c", sample}}, {{"k", "v"}});
  const std::array originals{
      read_file(path), npy_with("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }", 12)};
  const std::array<std::string, 14> tokens{"0",    "-1", "9223372036854775807",
                                           "1e9",  ",",  "1,1,1,1,1,1,1,",
                                           "[",    "(",  "'",
                                           "\"",   "{}", "null",
                                           "\xff", "8"};
  int loaded = 0;
  for (int seed = 0, seeds = setting("TROUPE_TEST_SEEDS", 5000); seed < seeds; ++seed) {
    std::minstd_rand random(seed + 1);
    std::string bytes = originals[seed % 2];
    for (auto changes = 1 + (random() % 3); changes > 0; --changes) {
      const std::size_t at = random() % bytes.size(), removed = random() % 3;
      bytes.replace(at, removed,
                    random() % 2 == 0 ? tokens[random() % tokens.size()]
                                      : std::string(1, static_cast<char>(random())));
    }
    // Mostly, the length is put right, so that the header is parsed.
    if (seed % 8 > 1)
      bytes[seed % 2 == 0 ? 0 : 8] += static_cast<char>(bytes.size() - originals[seed % 2].size());
    write_file(path, bytes);
    try {
      const HostArray array =
          seed % 2 == 0 ? SafetensorsFile(path).read_all()["a"] : load_npy(path);
      ASSERT_LE(array.bytes().size(), bytes.size()) << seed;
      ++loaded;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::file) << seed << ": " << error.what();
    }
  }
  EXPECT_GT(loaded, 0);
}

TEST(Saving, AFullDiskOrAKillLeavesThePreviousFileWhole) {
  const Scratch folder;
  const std::string path = folder / "model";
  save_safetensors(path, NamedArrays{{"x", HostArray(std::array{1}, {1})}});
  const std::string before = read_file(path);
  const NamedArrays large{{"x", HostArray(std::vector<int>(10'000), {10'000})}};

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{4096, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const testing::AssertionResult refused =
      fails_with(ErrorCode::file, {path, "cannot write"}, [&] { save_safetensors(path, large); });
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_TRUE(refused);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / ""), {}), 1);

  // A plain fork, so that the child has the same folder. Passing the limit kills it in mid-write.
  GTEST_FLAG_SET(death_test_style, "fast");
  const auto die_while_saving = [&] {
    static_cast<void>(
        std::signal(SIGXFSZ, [](int /*signal*/) { static_cast<void>(raise(SIGKILL)); }));
    setrlimit(RLIMIT_FSIZE, &small);
    save_safetensors(path, large);
  };
  EXPECT_EXIT(die_while_saving(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(read_file(path), before);
}

}  // namespace
}  // namespace troupe::test
