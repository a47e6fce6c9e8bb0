// Comparing what the processes of a group must have alike. Each of them makes these calls.
#pragma once

#include <string>
#include <vector>

#include <troupe/collectives.hpp>

namespace troupe::detail {

inline bool crosses_processes(const Group& group) {
  return std::ssize(group.workers()) < group.size();
}

/// The largest that any process has at each position. It blocks.
std::vector<std::int64_t> largest_in(const char* who, const Group& group,
                                     const std::vector<std::int64_t>& numbers);

/// The same where they may have different numbers of numbers.
std::vector<std::int64_t> longest_in(const char* who, const Group& group,
                                     const std::vector<std::int64_t>& numbers);

struct Setting {
  /// For the message.
  const char* what;
  std::string value;
};
/// Throws in every process unless all have the same values. It blocks.
void require_agreement(const char* who, const Group& group, const std::vector<Setting>& settings);

class Recorder;

/// While it lives, this thread's collectives may float across processes. Every process sends the
/// same ones, but its other ops decide where they are best placed. So before any is sent, the
/// processes settle on an order that suits all. If one cannot hold its ops to the end, that is the
/// order of the calls. Otherwise a gather that none of them uses is left out.
class AgreedOrder {
 public:
  AgreedOrder(const char* who, Group group);
  AgreedOrder(const AgreedOrder&) = delete;
  AgreedOrder& operator=(const AgreedOrder&) = delete;
  ~AgreedOrder();

  /// After the last of the collectives. It blocks, and throws if only others have failed.
  void end(bool has_failed);

 private:
  struct Flags {
    std::int64_t failed_process;
    /// Some process has sent its ops before the end.
    bool is_early;
  };
  Flags agree(bool has_failed, bool is_early);

  const char* who_;
  Group group_;
  /// Null once the order is settled.
  Recorder* recorder_;
  std::size_t first_node_ = 0;
};

/// Keeps processes that have different ops in step. They meet at the same points, with the same
/// collectives before each. So if one has to send its held ops, all do, and if one throws, all do.
class Lockstep {
 public:
  Lockstep(const char* who, Group group) : who_(who), group_(std::move(group)) {}
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep() { end(); }

  /// As `largest_in`, but held ops stay so, and each process may give any number of numbers. It
  /// throws if another has failed.
  std::vector<std::int64_t> meet(const std::vector<std::int64_t>& numbers = {});
  /// In the place of the next meeting, for a process that has an exception of its own.
  void fail();
  /// After the last meeting.
  void end();

 private:
  std::vector<std::int64_t> exchange(bool has_failed, const std::vector<std::int64_t>& numbers);

  const char* who_;
  Group group_;
  bool is_over_ = false;
};

}  // namespace troupe::detail
