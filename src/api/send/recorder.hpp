// Takes the place of the inboxes while a thread records a program.
#pragma once

#include <unordered_map>

#include "actors/commands/launch.hpp"
#include "api/send/call.hpp"
#include "schedule/program.hpp"

namespace troupe::detail {

/// Where a program's random numbers come from.
struct DrawSource {
  /// The counters of one run.
  Generator take(RuntimeState& runtime, std::uint64_t earlier_runs) const;

  /// Whose default generator gives each run its counters. If -1, the runs follow on from `start`.
  int worker = -1;
  /// Set for a generator of the user's: its state at the first draw.
  std::optional<Generator> start{};
  /// The counters that one run takes, from where it starts.
  Index first = 0;
  Index end = 0;
};

/// While it lives, the calling thread's ops come here.
class Recorder {
 public:
  Recorder() { thread_choices().recorder = this; }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { thread_choices().recorder = nullptr; }

  /// Fills in what the call and the thread's choices say.
  void add(const Call& call, Node node, std::span<const Use> uses);
  void add_launch(const Call& call, UserWorkPtr work, bool capturable, std::span<const Use> uses);
  /// As `RuntimeState::take_counters`, for the op that is added next.
  void add_draw(int worker, Generator* generator, std::uint64_t counters);

  /// What `add_draw` has left for the next op.
  struct Draw {
    int source = -1;
    std::uint64_t offset = 0;
  };
  Draw next_draw;

  /// Null until there is an op.
  RuntimePtr runtime;
  Recording recording;
  /// A handle to each storage that an op uses.
  std::unordered_map<BufferId, std::shared_ptr<const TensorState>> storages;
  std::vector<UserWorkPtr> functions;
  std::vector<DrawSource> draws;
  /// See `draw_in_step_with_workers`.
  bool draws_follow_workers = false;

 private:
  int stream_ = thread_choices().stream;
};

/// Throws if the calling thread is recording.
void refuse_in_recording(const char* name);

}  // namespace troupe::detail
