// Recording that cannot go stale: a function is called every time, and its ops are held back. If a
// program has been compiled from the same ops, that runs in their place.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <troupe/program.hpp>

namespace troupe::detail {

/// The programs of one function, by the digest of their ops. Any thread may use it. They share an
/// arena, and those that were used least recently go when there are too many.
class Recordings {
 public:
  explicit Recordings(RecordOptions options);
  Recordings(const Recordings&) = delete;
  Recordings& operator=(const Recordings&) = delete;
  ~Recordings();

  /// Each replica has such tensors of its own. Calls that differ only in whose they use are alike.
  void add_replicated(const Tensors& tensors);
  void forget_all();
  RecordingStats stats() const;
  /// Of the program that was used last.
  std::string dump() const;

  struct State;

 private:
  friend class HeldCall;
  std::unique_ptr<State> state_;
};

/// While it holds, the calling thread's ops wait here. A call that cannot be recorded, such as a
/// wait for a value, sends them and ends the holding. So does the destructor.
class HeldCall {
 public:
  /// An argument that the ops only read, and that is filled with a number as they start.
  struct Number {
    Tensor tensor;
    double value;
  };

  /// A program serves any `arguments` of the same form. All other tensors must be the very same.
  HeldCall(Recordings& recordings, Tensors arguments, std::vector<Number> numbers = {});
  HeldCall(const HeldCall&) = delete;
  HeldCall& operator=(const HeldCall&) = delete;
  ~HeldCall();

  bool is_holding() const;
  /// Something that decides what ops follow, and that those so far do not show.
  void note(std::uint64_t fact);

  /// A trainer calls its model for each replica and micro-batch. This says whose ops follow: those
  /// of the call with this number, or with none, the trainer's own.
  void attribute_to(std::optional<std::size_t> call);
  /// The ops that follow call 0 depend on the user's code again.
  void forbid_vouching();
  /// After call 0. If its ops are those of a program whose calls were all alike, it *vouches* for
  /// the rest: that program runs, the holding ends, and this returns true. If processes have
  /// to do so together, `all_can` learns whether this one could, and decides.
  bool replay_if_vouched(const std::function<bool(bool)>& all_can = {});

  /// After all ops. Runs their program, which it may compile first. False if they have to go op by
  /// op, since they are new and too many programs have been compiled in vain.
  bool run_program();
  /// With the bits that their program would give.
  void send_op_by_op();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe::detail
