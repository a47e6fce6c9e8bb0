// Failures that happen after the call has returned, and results that may yet turn out to have
// failed.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <troupe/core/error.hpp>

#include "core/view.hpp"

namespace troupe::detail {

/// One failure, shared by all the results that depend on it. If the last reference goes and nobody
/// has seen it, it goes to the sink.
class Failure {
 public:
  using Sink = std::function<void(const Error&)>;

  Failure(Error error, Sink sink) : error_(std::move(error)), sink_(std::move(sink)) {}
  Failure(const Failure&) = delete;
  Failure& operator=(const Failure&) = delete;
  ~Failure() { report(); }

  /// The error, for handing to the user.
  const Error& observe() {
    observed_ = true;
    return error_;
  }
  /// The error, without counting it as seen.
  const Error& peek() const { return error_; }
  /// Hands it to the sink now, unless it has been seen.
  void report() noexcept;
  bool observed() const { return observed_; }

 private:
  Error error_;
  Sink sink_;
  std::atomic<bool> observed_{false};
};

using FailurePtr = std::shared_ptr<Failure>;

class Verdict;
using VerdictPtr = std::shared_ptr<Verdict>;
/// The flag is not used for anything else while one of these lives.
using FlagRef = std::shared_ptr<Flag>;
using FlagRefs = std::vector<FlagRef>;

/// Whether a launched command's results are good. That stays open until the device has run it, if
/// it checks indices or depends on a command that does. Any thread may use a verdict.
class Verdict {
 public:
  /// Reads the command's own flag, and describes the failure if it is raised.
  using Check = std::function<FailurePtr()>;

  /// For a command that puts its outputs' data back if its inputs turn out to have failed.
  struct Undoing {
    /// That failure, and any other.
    VerdictPtr undone, other;
  };

  /// It stays open until `fail` is called, which also raises `flag`.
  Verdict() = default;
  explicit Verdict(FlagRef flag) : flags_{std::move(flag)} {}
  explicit Verdict(FailurePtr failure) : closed_(true), failure_(std::move(failure)) {}
  /// For `only_with`: the job of processes.
  static constexpr char job = 0;

  /// `flags` show the device what `check` will find.
  Verdict(std::vector<VerdictPtr> upstream, Check check, FlagRefs flags, const void* only_with)
      : only_with_(only_with),
        upstream_(std::move(upstream)),
        check_(std::move(check)),
        flags_(std::move(flags)) {}
  explicit Verdict(const Undoing& parts) : upstream_{parts.other, parts.undone}, parts_(parts) {}

  /// Both are null, unless it was made of them.
  const Undoing& parts() const { return parts_; }

  /// If it is set, the verdict can fail only because this has: a connection, or `job`.
  const void* only_with() const { return only_with_; }

  bool open() const { return !closed_.load(std::memory_order_acquire); }
  /// Null while open, and if the results are good.
  FailurePtr failure() const { return open() ? nullptr : failure_; }
  bool good() const { return !open() && !failure_; }

  /// Closes the verdict. The command, and so all that is upstream of it, must have finished.
  FailurePtr settle();
  /// Closes it as failed, unless it is closed already.
  void fail(FailurePtr failure);

  /// Its own flags.
  FlagRefs flags();
  /// For `op::LatchFailure` on the storage `latch`: adds the flags of this verdict and of those
  /// upstream, but for those that the latch has had. False if one of them has failed already.
  bool collect_flags(std::uint64_t latch, FlagRefs& flags);

 private:
  void close(FailurePtr failure);

  const void* const only_with_ = nullptr;
  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  FailurePtr failure_;
  std::vector<VerdictPtr> upstream_;
  Check check_;
  FlagRefs flags_;
  std::vector<std::uint64_t> latches_;
  const Undoing parts_{};
};

/// Whether the data that a command reads is good: a failure, or the verdicts that are still open.
struct Upstream {
  /// If set, the command is skipped.
  FailurePtr failure;
  std::vector<VerdictPtr> open;

  void add(const VerdictPtr& verdict);
  void add(const Upstream& other);
  /// Looks at the open verdicts again. True once it is known whether the data is good.
  bool resolve();
  /// See `Verdict::only_with`. It is about all of the open verdicts.
  bool can_fail_only_with(const void* cause) const;
  bool can_fail_only_with_job() const { return can_fail_only_with(&Verdict::job); }
  /// The verdict of a command that runs on this data. Null if its results are known to be good.
  VerdictPtr verdict(Verdict::Check check = {}, FlagRefs flags = {}) const;
};

}  // namespace troupe::detail
