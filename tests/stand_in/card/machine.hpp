// The stand-in GPUs: how many there are, which is current, and which owns each handle.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "card/next.hpp"
#include "controls.hpp"

namespace troupe::stand_in {

inline constexpr int max_gpus = 64;

struct Settings {
  int gpus = 2;
  Peers peers = Peers::all;
  bool strict = true;
  /// Whether the graphs of two ranks keep their parallel branches.
  bool branches = false;
};
Settings settings_from_environment();

inline Settings& settings() {
  static Settings value = settings_from_environment();
  return value;
}
inline bool strict() { return settings().strict; }
inline bool exists(int gpu) { return gpu >= 0 && gpu < settings().gpus; }
/// Whether the hardware would let one of two different GPUs reach the other's memory.
bool linked(int a, int b);

inline thread_local int current_gpu = 0;
/// What `cudaGetLastError` reports before the real runtime's.
inline thread_local cudaError_t last_error = cudaSuccess;

/// Prints one line that says why `call` is refused, and counts it.
[[gnu::format(printf, 2, 3)]] void report(const char* call, const char* format, ...);
/// Fails a call as the runtime does.
inline cudaError_t fail(cudaError_t status) { return last_error = status; }
/// Reports it if there is no such GPU.
bool check_ordinal(const char* call, int gpu);

/// One object of this type. It is never destroyed, since static destructors call CUDA too.
template <class T>
T& lasting() {
  static T& object = *new T;
  return object;
}

/// What is known about the live handles of one kind. A handle is forgotten before it is destroyed,
/// since another thread may get the same value at once. No rule applies to an unknown handle.
template <class Handle, class Value = int>
class Registry {
 public:
  void add(const Handle& handle, const Value& value) {
    const std::lock_guard lock(mutex_);
    values_.insert_or_assign(handle, value);
  }
  /// Returns the value that the handle has afterwards.
  Value add_if_new(const Handle& handle, const Value& value) {
    const std::lock_guard lock(mutex_);
    return values_.try_emplace(handle, value).first->second;
  }
  template <class Change>
  void change(const Handle& handle, const Change& apply) {
    const std::lock_guard lock(mutex_);
    if (const auto found = values_.find(handle); found != values_.end()) apply(found->second);
  }
  void forget(const Handle& handle) {
    const std::lock_guard lock(mutex_);
    values_.erase(handle);
  }
  std::size_t size() {
    const std::lock_guard lock(mutex_);
    return values_.size();
  }
  std::optional<Value> find(const Handle& handle) {
    const std::lock_guard lock(mutex_);
    const auto found = values_.find(handle);
    return found != values_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Handle, Value> values_;
};

/// The GPU of each handle of this type.
template <class Handle>
Registry<Handle>& owners() {
  return lasting<Registry<Handle>>();
}

/// The default streams are not in the registry, and belong to the current GPU.
inline int gpu_of(cudaStream_t stream) {
  return owners<cudaStream_t>().find(stream).value_or(current_gpu);
}

/// Reports it if a kernel cannot be launched on `stream`, because another GPU is current.
bool check_launch_stream(const char* call, cudaStream_t stream);

}  // namespace troupe::stand_in
