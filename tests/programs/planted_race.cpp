// A race between a caller and an actor's handler. ThreadSanitizer's suppressions must not hide it.
#include <thread>

#include <troupe/troupe.hpp>

int main() try {
  const troupe::Runtime runtime({.backend = troupe::Backend::host});
  int shared = 0;
  runtime.worker(0).launch({}, [&](troupe::LaunchContext& /*context*/) { shared = 1; });
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  shared = 2;
  runtime.synchronize();
  return shared;
} catch (const std::exception&) {
  return 1;
}
