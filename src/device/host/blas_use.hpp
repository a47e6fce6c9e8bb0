// Keeps the end of the process apart from calls to BLAS.
#pragma once

namespace troupe::detail {

/// Put one around each call. OpenBLAS frees its memory as the process ends, and `exit` does not
/// stop a live runtime's threads. So if a call is still running then, the process ends before
/// OpenBLAS's turn. One that would start later never does.
class BlasUse {
 public:
  /// Call it before a runtime starts.
  static void watch_exit();
  BlasUse();
  BlasUse(const BlasUse&) = delete;
  BlasUse& operator=(const BlasUse&) = delete;
  ~BlasUse();
};

}  // namespace troupe::detail
