// Keeps the end of the process apart from calls to other libraries.
#pragma once

namespace troupe::detail {

/// Put one around each call to BLAS or a compiler. Such a library destroys its state as the process
/// ends, and `exit` does not stop a live runtime's threads. So `exit` first waits for the calls
/// that are running, and holds back new ones.
class LibraryCall {
 public:
  /// Call it from the thread that makes a runtime.
  static void watch_exit();
  /// For a static runtime, which finishes its work during `exit`.
  static void go_on_despite_exit();

  LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall();
};

}  // namespace troupe::detail
