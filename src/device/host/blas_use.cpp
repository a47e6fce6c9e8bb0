// A library's destructor runs after the program's own, and before those of the libraries that it
// uses.
#include "device/host/blas_use.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include <unistd.h>

namespace troupe::detail {
namespace {

std::atomic<int> blas_calls{0};
std::atomic<bool> blas_is_ending{false};
std::atomic<int> exit_status{0};

[[gnu::destructor]] void end_blas_calls() {
  blas_is_ending = true;
  if (blas_calls == 0) return;
  static_cast<void>(std::fflush(nullptr));
  std::_Exit(exit_status);
}

}  // namespace

void BlasUse::watch_exit() {
  [[maybe_unused]] static const int once =
      on_exit([](int status, void* /*nothing*/) { exit_status = status; }, nullptr);
}

BlasUse::BlasUse() {
  ++blas_calls;
  if (!blas_is_ending) return;
  --blas_calls;
  while (true) pause();
}

BlasUse::~BlasUse() { --blas_calls; }

}  // namespace troupe::detail
