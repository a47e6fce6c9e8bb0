// Takes the place of the inboxes while a thread records a program.
#pragma once

#include <memory_resource>
#include <unordered_map>

#include "actors/commands/launch.hpp"
#include "api/send/call.hpp"
#include "compiler/graph/node.hpp"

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

/// Until it stops, the calling thread's ops come here.
class Recorder {
 public:
  /// A recorder either *freezes* ops, for runs to come, or *holds* them back for this one call.
  /// Held ops mean what they would if they had been sent, and can still be sent one by one.
  enum class Purpose : std::uint8_t { freezes, holds };

  explicit Recorder(Purpose purpose) : purpose_(purpose) { thread_choices().recorder = this; }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() { stop(); }

  bool holds() const { return purpose_ == Purpose::holds; }
  bool is_active() const { return thread_choices().recorder == this; }
  void stop();
  /// Stops, and sends the held ops as they are.
  void release();
  /// Whether the ops have made this storage of theirs, and nothing else can reach it.
  bool is_temporary(BufferId id) const;

  /// Fills in what the call and the thread's choices say.
  void add(const Call& call, Node node, std::span<const Use> uses);
  void add_launch(const Call& call, UserWorkPtr work, bool capturable, std::span<const Use> uses);
  /// As `RuntimeState::take_counters`, for the frozen op that is added next.
  void add_draw(int worker, Generator* generator, std::uint64_t counters);
  /// For an op with a source of its own. If it is held, it has `taken` its counters.
  void add_draw(const DrawSource& source, const Generator& taken);

  /// What `add_draw` has left for the next op.
  struct Draw {
    int source = -1;
    std::uint64_t offset = 0;
  };
  Draw next_draw;

  /// Null until there is an op.
  RuntimePtr runtime;
  Recording recording;
  /// For the tables that last as long as it does.
  std::pmr::monotonic_buffer_resource memory;
  /// A handle to each storage that an op uses.
  std::pmr::unordered_map<BufferId, std::shared_ptr<const TensorState>> storages{&memory};
  std::vector<UserWorkPtr> functions;
  std::vector<DrawSource> draws;
  /// For held ops: the counters of each of those.
  std::vector<Generator> taken_counters;
  /// For held ops: what is to be called once they have been sent.
  std::vector<std::function<void()>> when_sent;
  /// If set, `release` calls it before it sends them.
  std::function<void()> before_release;
  /// While it is set, a call that cannot be recorded is this error, even if the ops are held.
  const char* refusal = nullptr;

 private:
  Purpose purpose_;
  int stream_ = thread_choices().stream;
};

/// For a call that cannot be recorded. If the thread holds ops back, this sends them, and the rest
/// of its function runs op by op. If it freezes them, this throws.
void leave_recording(const char* name);

/// Sends ops and collectives as commands of their own. It calls `after_last_use` for each storage.
void send_one_by_one(RuntimeState& runtime, std::span<const Node> nodes,
                     std::span<const Generator> counters,
                     const std::function<void(const BufferSpec&)>& after_last_use);

/// What all processes must have alike in this thread's collectives, beside the calls themselves.
std::string_view terms_of_thread();

}  // namespace troupe::detail
