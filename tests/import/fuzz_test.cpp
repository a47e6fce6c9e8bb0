// Whatever an archive holds, importing and running it gives a result or an `Error`.
#include <fstream>
#include <random>

#include "import/made_archive.hpp"
#include "import/op_table.hpp"

namespace troupe::test {
namespace {

class ArchiveFuzz : public testing::Test {
 protected:
  template <class List>
  auto pick(const List& list) {
    return list[random_() % std::size(list)];
  }

  std::int64_t odd_integer() {
    constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
    return random_() % 8 != 0
               ? pick(std::array{0, 1, 1, 2, 2, 3, -1, -2})
               : pick(std::array<std::int64_t, 5>{9, -9, std::int64_t{1} << 40, most, -most - 1});
  }

  void try_file() {
    try {
      const ImportedModel model = import_model(path_);
      const Worker worker = runtime_.worker(0);
      Tensors inputs;
      for (const ImportedModel::Input& input : model.inputs())
        inputs.push_back(worker.full(input.shape, 1, input.dtype));
      model.layers({"*"}, [](const Tensors& outputs, const Tensors&) { return outputs[0]; });
      when_ready(model(model.weights(worker), inputs)).get();
      ++runs_;
    } catch (const Error&) {
      ++errors_;
    }
  }

  const Scratch folder_;
  const std::string path_ = folder_ / "net.pt2";
  const Runtime runtime_{{.workers = 1,
                          .backend = Backend::host,
                          .limits = {.memory_bytes = 1 << 24},
                          .on_unobserved_error = [](const Error&) {}}};
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  int runs_ = 0, errors_ = 0;
};

TEST_F(ArchiveFuzz, ChangedBytes) {
  write_zip(path_, MadeArchive().entries());
  const std::string whole = read_file(path_);
  for (int round = 0; round < setting("TROUPE_TEST_SEEDS", 500); ++round) {
    std::string bytes = whole;
    // The list of entries is at the end.
    bytes[bytes.size() - 1 - (random_() % (round % 2 == 0 ? 400 : bytes.size()))] =
        static_cast<char>(random_());
    std::ofstream(path_) << bytes;
    try_file();
  }
  EXPECT_GT(runs_, 0);
  EXPECT_GT(errors_, 0);
}

TEST_F(ArchiveFuzz, ChangedJson) {
  for (int round = 0; round < setting("TROUPE_TEST_SEEDS", 500); ++round) {
    MadeArchive archive;
    json* place = round % 4 == 0 ? &archive.weight : &archive.model;
    while (place->is_structured() && !place->empty() && random_() % 12 != 0)
      place = &*std::next(place->begin(), static_cast<std::ptrdiff_t>(random_() % place->size()));
    *place = place->is_number()
                 ? json(odd_integer())
                 : pick(std::array<json, 8>{json(), "x", "z", 1e300, true, json::array(),
                                            json::object(), tensor_named("y")});
    write_zip(path_, archive.entries());
    try_file();
  }
  EXPECT_GT(runs_, 0);
  EXPECT_GT(errors_, 0);
}

TEST_F(ArchiveFuzz, EveryOpWithAnyArguments) {
  const std::array<json, 5> tensors{tensor_named("x"), tensor_named("z"), tensor_named("images"),
                                    tensor_named("ids"), tensor_named("one")};
  const auto any_argument = [&](const std::string& name) -> json {
    const bool is_tensor =
        name == "self" || name == "input" || name == "other" || name == "weight" || name == "index";
    const std::uint64_t kind = is_tensor && random_() % 8 != 0 ? 0 : random_() % 7;
    if (kind == 0) return pick(tensors);
    if (kind == 1)
      return {{"as_optional_tensors",
               {pick(tensors), random_() % 2 == 0 ? pick(tensors) : json{{"as_none", true}}}}};
    if (kind == 2) return {{"as_float", pick(std::array<json, 3>{0.5, 1e300, "NaN"})}};
    if (kind > 4) return {{"as_int", odd_integer()}};
    std::vector<std::int64_t> list(random_() % 5);
    for (std::int64_t& each : list) each = odd_integer();
    return {{"as_ints", list}};
  };
  MadeArchive start;
  start.add("ones.default", {{"size", {{"as_ints", {2, 4, 2, 2}}}}}, "images",
            tensor_description({2, 4, 2, 2}));
  start.add("arange.default", {{"end", {{"as_int", 2}}}}, "ids", tensor_description({2}, 5));
  start.add("ones.default", {}, "one", tensor_description({}));
  using namespace detail;
  std::vector<AtenOp> all;
  for (const auto part : {size_ops, elementwise_ops, making_ops, view_ops, indexing_ops,
                          reducing_ops, layer_ops, image_ops, recurrent_ops})
    std::ranges::copy(part(), std::back_inserter(all));
  for (int round = 0; round < 2 * setting("TROUPE_TEST_SEEDS", 500); ++round) {
    const AtenOp& op = all[round % all.size()];
    std::string name = pick(split_text(op.names, ' '));
    if (name.find('.') == std::string::npos) name += random_() % 8 == 0 ? "_.default" : ".default";
    std::vector<std::pair<std::string, json>> arguments;
    for (const std::string& each : split_text(op.arguments, ' ')) {
      if (random_() % 4 != 0) arguments.emplace_back(each, any_argument(each));
    }
    MadeArchive archive = start;
    archive.add(name, arguments, "result",
                tensor_description(std::vector<std::int64_t>(random_() % 5, -1),
                                   pick(std::array{7, 7, 5, 12})));
    SCOPED_TRACE(archive.graph()["nodes"].back().dump());
    write_zip(path_, archive.entries());
    try_file();
  }
  EXPECT_GT(runs_, errors_ / 50);
}

}  // namespace
}  // namespace troupe::test
