// A trace is JSON with a track for each stream, true times, fused groups, regions and arrows.
#include <nlohmann/json.hpp>

#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Tracing);

TEST_P(Tracing, ShowsOpsRegionsAndWhatWaitedForWhat) {
  const Scratch folder;
  start({.workers = 2, .trace = folder / "trace.json"}).reserve_streams(1);
  const Tensor x = worker().random({3, 5}, Normal{});
  {
    const Region region(worker(), "a \"b\"\n\\ \xff");
    const Stall stall(worker());
    delay(worker(), {.name = "slow", .writes = {x}}, 30ms);
    add_(mul_(x, 2), 1);
    const StreamGuard guard(worker().stream(1));
    softmax(x);
  }
  runtime().synchronize();
  x.to(worker(1));
  stop();

  std::map<std::string, nlohmann::json> slices;
  std::vector<nlohmann::json> arrows;
  std::vector<std::string> tracks;
  for (const nlohmann::json& event : nlohmann::json::parse(read_file(folder / "trace.json"))) {
    if (event["ph"] == "X") slices[event["name"]] = event;
    if (event["ph"] == "s" || event["ph"] == "f") arrows.push_back(event);
    if (event["name"] == "thread_name") tracks.push_back(event["args"]["name"]);
  }
  EXPECT_THAT(tracks, testing::UnorderedElementsAre("stream 0", "stream 1", "regions on stream 0",
                                                    "stream 0"));
  EXPECT_EQ(slices.at("softmax")["args"]["operands"], "writes f32[3, 5], reads f32[3, 5]");
  EXPECT_GE(slices.at("slow")["dur"], 29'000);
  EXPECT_GE(slices.at("a \"b\"\n\\ \xef\xbf\xbd")["dur"], slices.at("slow")["dur"]);
  EXPECT_GE(slices.at("to")["ts"], slices.at("slow")["ts"].get<double>() + 29'000);

  const auto lies_in = [&](const nlohmann::json& end, const std::string& name) {
    const nlohmann::json& slice = slices.at(name);
    const double into = end["ts"].get<double>() - slice["ts"].get<double>();
    return end["pid"] == slice["pid"] && end["tid"] == slice["tid"] && into >= 0 &&
           into <= slice["dur"].get<double>();
  };
  for (const char* target : {"softmax", "to"}) {
    bool drawn = false;
    for (std::size_t i = 0; i + 1 < arrows.size(); i += 2)
      drawn = drawn || (lies_in(arrows[i], "fused: mul_, add_") && lies_in(arrows[i + 1], target));
    EXPECT_TRUE(drawn) << target;
  }
  EXPECT_FAILS(file, start({.trace = folder / "no/such"}), "no/such");
}

}  // namespace
}  // namespace troupe::test
