// The checker finds what it should, with a device driven by hand, and tells users of their
// mistakes.
#include "device/platform.hpp"
#include "support/fixture.hpp"

namespace troupe::test {
namespace {

class CheckerByHand : public testing::Test {
 protected:
  CheckerByHand() {
    for (detail::Block& block : blocks) {
      block = device->allocate(64, detail::Memory::device, *first);
      device->note_host_touch("the test", {view(block), false, true});
    }
  }
  void TearDown() override {
    first->drain();
    second->drain();
    device->supervise(nullptr, nullptr);
    for (const detail::Block& block : blocks) device->free(block, *first);
  }

  static detail::View view(const detail::Block& block, int begin = 0, int end = 64) {
    return {block.data + begin, DType::u8, detail::Layout::row_major({end - begin}), block.owner};
  }
  void copy(const char* name, detail::DeviceStream& stream, const detail::View& to,
            const detail::View& from) const {
    device->set_label(name);
    device->run(stream, detail::op::Copy{}, std::array{to, from});
  }

  std::unique_ptr<detail::Device> device =
      detail::choose_platform({.workers = 1, .check = Checking{}}).open(0, {});
  std::unique_ptr<detail::DeviceStream> first = device->make_stream(),
                                        second = device->make_stream();
  std::unique_ptr<detail::DeviceEvent> event = device->make_event();
  std::array<detail::Block, 3> blocks;
};

TEST_F(CheckerByHand, ReportsEachKindOfRaceWithBothNamesEvenIfItIsWon) {
  const auto [a, b, c] = blocks;
  copy("early", *first, view(a), view(b));
  first->drain();
  EXPECT_FAILS(device, copy("late", *second, view(c), view(a)),
               "late on worker 0 reads what early on worker 0 writes");
  EXPECT_FAILS(device, copy("late", *second, view(b), view(c)),
               "writes what early on worker 0 reads");
  EXPECT_FAILS(device, copy("late", *second, view(a, 63), view(c, 63)),
               "writes what early on worker 0 writes");
  EXPECT_FAILS(device, device->free(b, *first), "freed while early");
  EXPECT_FAILS(device, device->wait(*second, *event), "not been recorded");
  copy("another reader", *second, view(c), view(b));
  device->record(*event, *first);
  device->wait(*second, *event);
  copy("ordered", *second, view(b), view(a));
}

TEST_F(CheckerByHand, AllowsDisjointPartsAndReportsMemoryThatIsNotThere) {
  const auto [a, b, c] = blocks;
  copy("left", *first, view(a, 0, 32), view(b, 0, 32));
  copy("right", *second, view(a, 32), view(b, 32));
  device->note_recycled(c);
  EXPECT_FAILS(device, copy("stale", *first, view(a, 0, 8), view(c, 0, 8)), "stale",
               "never been written");
  const detail::Block gone = device->allocate(64, detail::Memory::device, *first);
  device->free(gone, *first);
  EXPECT_FAILS(device, copy("dangling", *first, view(gone), view(b)), "dangling", "freed");
}

TEST_F(CheckerByHand, ReportsAGraphThatLacksAnEdge) {
  const auto node = [&](std::size_t number, detail::DeviceStream& stream) {
    copy(number == 0 ? "producer" : "consumer", stream, view(blocks[number + 1]),
         view(blocks[number]));
  };
  const auto graph =
      device->capture(*first, std::vector<detail::NodeOrder>{{}, {.track = 1}}, node);
  EXPECT_FAILS(device, device->launch(*graph, *first), "consumer", "producer", "no edge");
}

TEST(CheckingMode, FailsAnOpThatReadsWhatWasNeverWritten) {
  const Runtime runtime({.check = Checking{.seed = 3}});
  EXPECT_THAT(runtime.describe(), HasSubstr("checking, with seed 3"));
  const Tensor x = runtime.worker(0).empty({4});
  fill_(slice(x, 0, 0, 3), 1);
  EXPECT_FAILS(device, floats(sum(x)), "sum on worker 0 reads memory that has never been written");
  EXPECT_THAT(floats(sum(slice(x, 0, 0, 3))), ElementsAre(3));
}

TEST(CheckingMode, SimulatesOneWayAccess) {
  Runtime runtime({.simulated_gpus = 2, .check = Checking{.unreachable = {{1, 0}}}});
  const Worker a = runtime.worker(0), b = runtime.worker(1);
  EXPECT_TRUE(runtime.peer_access(a, b));
  EXPECT_FAILS(unavailable, runtime.set_peer_access(b, a, true), "cannot reach");
  EXPECT_THAT(floats((a.full({2}, 1).to(b) + 1).to(a)), ElementsAre(2, 2));
  EXPECT_REJECTED(Runtime({.check = Checking{.unreachable = {{0, 5}}}}), "GPUs 0 and 5");
  EXPECT_REJECTED(Runtime({.backend = Backend::cuda, .check = Checking{}}), "needs the host");
}

}  // namespace
}  // namespace troupe::test
