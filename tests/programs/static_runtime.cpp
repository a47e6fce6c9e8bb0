// A runtime that is destroyed after main, with work in flight and handles that go later still.
#include <troupe/troupe.hpp>

namespace {

troupe::Tensor survivor;
const troupe::Runtime runtime({.workers = 2});

}  // namespace

int main() try {
  survivor = runtime.worker(0).full({1000}, 1);
  const float total = sum(survivor).item<float>().get();
  for (int i = 0; i < 100; ++i) survivor = (survivor + 1).to(runtime.worker(i % 2));
  return total == 1000 ? 0 : 1;
} catch (const std::exception&) {
  return 1;
}
