// Reading archives, sound and not. tests/python/test_importing.py has those that PyTorch writes.
#include <fstream>

#include "import/arithmetic.hpp"
#include "import/made_archive.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Imports);

std::vector<float> result_for_ones(const ImportedModel& model, const Worker& worker,
                                   std::int64_t rows = 1) {
  return floats(model(model.weights(worker), {worker.full({rows, 3}, 1)})[0]);
}

TEST_P(Imports, AModelRunsAndTrainsFromHostMemoryWhetherOrNotItIsCompressed) {
  const Scratch folder;
  for (const bool compresses : {false, true}) {
    write_zip(folder / "net.pt2", MadeArchive().entries(), compresses);
    const ImportedModel model = import_model(folder / "net.pt2");
    EXPECT_THAT(result_for_ones(model, worker()), ElementsAre(6, 0));
    DataParallel trainer(
        runtime().world(), model.parameters(),
        [&](const Weights& w, const Tensors& shard) { return sum(model(w, shard)[0], 1); },
        {.buffers = model.buffers()});
    trainer.step(shard(trainer.group(), {worker().full({3, 3}, 1)}), 0.5);
    EXPECT_THAT(model.state_dict(trainer).at("layer.w").to_vector<float>(),
                ElementsAre(0.5, 1.5, 2.5, -4, 5, -6));
    EXPECT_REJECTED(Optimizer(model.parameters()), "layer.w is in host memory");
  }
}

TEST_P(Imports, AWeightIsReadByItsStridesAndOffset) {
  const Scratch folder;
  MadeArchive archive;
  archive.weight["tensor_meta"]["strides"] = {{{"as_int", 0}}, {{"as_int", 2}}};
  archive.weight["tensor_meta"]["storage_offset"]["as_int"] = 1;
  EXPECT_THAT(floats(archive.imported(folder / "net.pt2").weights(worker())["layer.w"]),
              ElementsAre(2, -4, -6, 2, -4, -6));
  archive.weight["tensor_meta"]["storage_offset"]["as_int"] = 2;
  EXPECT_FAILS(file, archive.imported(folder / "net.pt2"), "layer.w does not fit");
}

TEST_P(Imports, InputsThatBreakTheExportsAssumptionsAreNamed) {
  const Scratch folder;
  MadeArchive archive;
  const ImportedModel model = archive.imported(folder / "net.pt2");
  const Weights weights = model.weights(worker());
  EXPECT_REJECTED(model(weights, {}), "takes 1 inputs (x)");
  EXPECT_REJECTED(model(weights, {worker().zeros({2, 4})}), "axis 1 of x", "dynamic_shapes");
  EXPECT_REJECTED(model(weights, {worker().zeros({3})}), "2 axes");
  EXPECT_REJECTED(model(weights, {worker().zeros({2, 3}, DType::u8)}), "is u8, but was f32");
  EXPECT_REJECTED(result_for_ones(model, worker(), 10), "only up to 9");
  EXPECT_REJECTED(result_for_ones(model, worker(), 7), "% 7", "x is [7, 3]");
  EXPECT_REJECTED(
      model(NamedTensors{{"layer.w", worker().zeros({3, 3})}}, {worker().zeros({2, 3})}),
      "layer.w is f32[3, 3]");

  archive.model["guards_code"][0] = "__import__('os').system(L['x'].size()[0])";
  const ImportedModel doubtful = archive.imported(folder / "other.pt2");
  EXPECT_THAT(result_for_ones(doubtful, worker(), 2), ElementsAre(6, 0, 6, 0));
  EXPECT_REJECTED(result_for_ones(doubtful, worker(), 3), "cannot check");
}

TEST_P(Imports, AFileThatChangesAfterTheImportIsAnError) {
  const Scratch folder;
  const ImportedModel model = MadeArchive().imported(folder / "net.pt2");
  const std::string whole = read_file(folder / "net.pt2");
  std::ofstream(folder / "net.pt2") << std::string(whole.size(), 'x');
  EXPECT_FAILS(file, model.weights(worker()), "has changed since the import");
  std::ofstream(folder / "net.pt2") << "x";
  EXPECT_FAILS(file, model.parameters(), "cut off");
}

TEST(Archives, EachOtherKindOfFileGetsItsAdvice) {
  const Scratch folder;
  const auto imported = [&](const ZipEntries& entries, bool compresses = false) {
    write_zip(folder / "net.pt2", entries, compresses);
    return import_model(folder / "net.pt2");
  };
  EXPECT_FAILS(file, imported({{"data.pkl", "."}, {"constants.pkl", "."}}), "TorchScript",
               "torch.export");
  EXPECT_FAILS(file, imported({{"data.pkl", "."}}), "torch.save", "torch.export");
  EXPECT_FAILS(file, imported({{"models/model.json", "{}"}}), "2.9 or later");
  EXPECT_FAILS(file, imported({{"data/aotinductor/model/a.so", "."}}), "AOTInductor");
  EXPECT_FAILS(file, imported({{"zeros", std::string(1 << 22, 0)}}, true), "unpack to over");
  ZipEntries nested = MadeArchive().entries();
  nested["models/model.json"] = std::string(100'000, '[');
  EXPECT_FAILS(file, imported(nested), "nested");

  const auto changed = [&](const std::function<void(MadeArchive&)>& change) {
    MadeArchive archive;
    change(archive);
    return imported(archive.entries());
  };
  EXPECT_FAILS(file, changed([](auto& own) { own.model["schema_version"]["major"] = 9; }),
               "version 9", "upgrade troupe");
  EXPECT_FAILS(file, changed([](auto& own) { own.weight["use_pickle"] = true; }),
               "layer.w is pickled");
  EXPECT_FAILS(file, changed([](auto& own) { own.weight["path_name"] = "../../../etc/passwd"; }),
               "it lacks");
  EXPECT_FAILS(file, changed([](auto& own) { own.graph()["nodes"].erase(0); }), "damaged",
               "y is used before");
  const auto lacking = [](MadeArchive& own) {
    own.add("fft_fft.default", {{"self", tensor_named("z")}}, "a", tensor_description({-1, 2}, 10));
    own.add("relu.default", {{"self", tensor_named("z")}, {"out", tensor_named("y")}}, "b",
            tensor_description({-1, 2}));
  };
  EXPECT_FAILS(file, changed(lacking), "aten.fft_fft.default, in layer",
               "aten.relu.default with out, in layer", "complex");

  const std::string whole = read_file(folder / "net.pt2");
  std::ofstream(folder / "net.pt2") << whole.substr(0, whole.size() / 2);
  EXPECT_FAILS(file, import_model(folder / "net.pt2"), "cut off or damaged");
  std::ofstream(folder / "net.pt2") << "weights";
  EXPECT_FAILS(file, import_model(folder / "net.pt2"), "torch.export.save");
}

TEST(Archives, ExpressionsMeanWhatTheyDoInPython) {
  const auto value = [](std::string_view text) {
    return detail::evaluate(text, [](std::string_view name) { return name == "s1" ? 5 : 7; })
        .real();
  };
  EXPECT_EQ(value("1 + 2*3 - (-7) // 2"), 11);
  EXPECT_EQ(value("-7 % 3 + -2**2 + 2**3**2"), 510);
  EXPECT_EQ(value("math.trunc(0.5*float(L['a'][0].size()[1])) + max(0, 1, -4)"), 4);
  EXPECT_EQ(value("2 <= L['x'].size()[0] <= 6"), 0);
  EXPECT_EQ(value("not 1 == 2 and (0 or 3 > 2)"), 1);
  EXPECT_EQ(value("Add(Mul(Integer(2), Symbol('s1', positive=True)), Integer(-1))"), 9);
  for (const std::string& text : {std::string("1 // 0"), std::string("2**63"), std::string("1 +"),
                                  std::string("open(1)"), std::string(1000, '(')})
    EXPECT_THROW(value(text), Error) << text;
}

}  // namespace
}  // namespace troupe::test
