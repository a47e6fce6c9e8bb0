// The ownership checks of the device layer, which one card would otherwise hide.
#include <future>

#include "device/platform.hpp"
#include "support/fixture.hpp"

namespace troupe::test {
namespace {

using namespace detail;

TROUPE_BACKEND_SUITE(Ownership);

struct Side {
  Side(const Platform& platform, int worker)
      : device(platform.open(worker, {})),
        stream(device->make_stream()),
        event(device->make_event()),
        block(device->allocate(4, Memory::device, *stream)) {}
  Side(const Side&) = delete;
  Side& operator=(const Side&) = delete;
  ~Side() {
    stream->drain();
    device->free(block, *stream);
  }

  View view(bool lent = false) const {
    return {block.data, DType::f32, Layout::row_major({1}), block.owner, block.memory, lent};
  }

  std::unique_ptr<Device> device;
  std::unique_ptr<DeviceStream> stream;
  std::unique_ptr<DeviceEvent> event;
  Block block;
};

TEST_P(Ownership, AnotherWorkersResourcesAreRefused) {
  Options options = on_target({.workers = 2});
  if (on_cuda()) options.gpus.resize(1);
  const Platform platform = choose_platform(options);
  const Side a(platform, 0);
  const Side b(platform, 1);
  EXPECT_FAILS(device, a.device->record(*a.event, *b.stream), "stream is worker 1's");
  EXPECT_FAILS(device, a.device->record(*b.event, *a.stream), "event is worker 1's");
  EXPECT_FAILS(device, a.device->free(b.block, *a.stream), "buffer is worker 1's");
  EXPECT_FAILS(device, a.device->run(*a.stream, op::Copy{}, std::array{a.view(), b.view()}),
               "not lent");
  EXPECT_FAILS(device, a.device->wait(*a.stream, *b.event), "not been recorded");
  EXPECT_FAILS(device, std::async([&] { a.device->make_stream(); }).get(), "another thread");

  b.device->record(*b.event, *b.stream);
  a.device->wait(*a.stream, *b.event);
  EXPECT_NO_THROW(a.device->run(*a.stream, op::Copy{}, std::array{a.view(), b.view(true)}));
  a.stream->drain();
}

TEST(SimulatedGpus, ALoanIsRefusedWithoutPeerAccess) {
  const Platform platform =
      choose_platform({.backend = Backend::host, .simulated_gpus = 2, .peer_access = false});
  const Side a(platform, 0);
  const Side b(platform, 1);
  EXPECT_FAILS(device, a.device->run(*a.stream, op::Copy{}, std::array{a.view(), b.view(true)}),
               "GPU 0 has no access to GPU 1");
}

}  // namespace
}  // namespace troupe::test
