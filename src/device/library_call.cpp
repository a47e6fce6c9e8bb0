// `exit` destroys the calling thread's objects, then static ones, the latest first, and then the
// libraries, each before those that it uses. There is a hook in each of the three stages.
#include "device/library_call.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <unistd.h>

#include "core/threads.hpp"

namespace troupe::detail {
namespace {

enum class ExitStage : std::uint8_t { none, holding_calls, letting_calls_go, libraries_end };

std::atomic<int> library_calls{0};
std::atomic<ExitStage> exit_stage{ExitStage::none};
std::atomic<int> exit_status{0};

template <class Done>
void wait_at_most(Clock::duration limit, const Done& done) {
  for (const Clock::time_point end = Clock::now() + limit; !done() && Clock::now() < end;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void hold_library_calls() {
  ExitStage before = ExitStage::none;
  if (exit_stage.compare_exchange_strong(before, ExitStage::holding_calls))
    wait_at_most(std::chrono::seconds(2), [] { return library_calls == 0; });
}

[[gnu::destructor]] void end_library_calls() {
  exit_stage = ExitStage::libraries_end;
  if (library_calls == 0) return;
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(exit_status);
}

struct MainThreadsEnd {
  ~MainThreadsEnd() { hold_library_calls(); }
};

}  // namespace

void LibraryCall::watch_exit() {
  // Only this comes before the static objects that a library makes at its first use.
  if (gettid() == getpid()) {
    thread_local const MainThreadsEnd end;
  }
  [[maybe_unused]] static const int once = on_exit(
      [](int status, void* /*nothing*/) {
        exit_status = status;
        hold_library_calls();
      },
      nullptr);
}

void LibraryCall::go_on_despite_exit() {
  ExitStage before = ExitStage::holding_calls;
  exit_stage.compare_exchange_strong(before, ExitStage::letting_calls_go);
}

LibraryCall::LibraryCall() {
  while (true) {
    ++library_calls;
    const ExitStage stage = exit_stage;
    if (stage == ExitStage::none || stage == ExitStage::letting_calls_go) return;
    --library_calls;
    // If the process outlasts this, a static object's destructor is waiting for the work.
    wait_at_most(std::chrono::seconds(3), [] { return exit_stage == ExitStage::letting_calls_go; });
    go_on_despite_exit();
  }
}

LibraryCall::~LibraryCall() { --library_calls; }

}  // namespace troupe::detail
