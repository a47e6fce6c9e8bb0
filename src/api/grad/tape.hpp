// What a traced call has done, as steps that the backward pass goes through in reverse.
//
// A gradient is laid out as its tensor's storage is. So a view's gradient is the same view of that,
// and views need no rules.
#pragma once

#include <functional>
#include <map>

#include "api/grad/pullback.hpp"
#include "api/grad/recomputation.hpp"
#include "api/send/observer.hpp"

namespace troupe::detail {

class Backward;
using Rule = std::function<void(Backward&)>;

/// Throws `ErrorCode::invalid_argument`, for the call of this name.
[[noreturn]] void refuse_on_tape(const char* name, const std::string& why);

/// A stretch of a storage, under one alias, that depends on the inputs.
struct Variable {
  Worker worker;
  DType type;
  /// In the storage's elements.
  Index offset, count;
  /// The first step that reads or writes it.
  std::optional<std::size_t> first_step{};
  /// By all steps together.
  Index elements_read = 0;
  bool is_input = false;
  bool is_written = false;
  /// It stands in for an input that is not contiguous, which a write would not reach.
  bool is_copy = false;
};

/// A tensor, as a view of a variable.
struct VariableView {
  /// -1 for a constant.
  int variable = -1;
  /// Its offset counts from the variable's.
  Layout layout{};
};

struct TapeStep {
  const char* name;
  std::vector<VariableView> inputs{}, outputs{};
  std::vector<SavedTensors::Ticket> saved{};
  Rule rule{};
  /// Other ranks wait for its rule, so that runs even if no gradient reaches it.
  bool is_joint = false;
  /// If it reduces its input's first axis: that axis's size.
  Index reduced_rows = 0;
};

class Tape final : public Observer {
 public:
  /// While it lives, this is the calling thread's tape.
  class Scope {
   public:
    Scope(Tape& tape, bool traces);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Observer* outer_;
    bool outer_traces_;
  };

  /// The thread must have one.
  static Tape& current() { return dynamic_cast<Tape&>(*thread_choices().observer); }

  std::uint64_t mark() const { return mark_; }
  /// A contiguous view of `tensor`, or a copy, that is a new variable.
  Tensor add_alias(const Tensor& tensor, bool is_input);
  /// A view of `tensor` that is a constant.
  Tensor add_constant(const Tensor& tensor) const;
  /// Undefined, empty and integer tensors are constants.
  VariableView place_of(const Tensor& tensor, const char* name) const;
  /// Throws if an op's input is a trained weight, or an earlier stage's tensor, that has not come
  /// through the call's argument.
  void check_read(const Tensor& input, const char* name) const;
  /// Before an op writes `target`. It throws if the tape cannot follow that.
  void check_write(const Tensor& target, bool is_traced, const char* name) const;
  /// The results become variables, unless the step has no rule.
  void add_step(TapeStep step, const Tensors& results);

  /// False if one is open already.
  bool begin_recomputation();
  void end_recomputation();
  /// As in `SavedTensors`, but these know of those that are to be recomputed.
  Tensor take_saved(SavedTensors::Ticket ticket, const char* name);
  void release_saved(SavedTensors::Ticket ticket);

  void note_made(const Tensor& tensor) override;
  void note_op(const Call& call, const Op& op, std::span<const Use> uses,
               Index index_limit) override;
  void note_task(const char* name, std::span<const Use> uses) override;
  void note_version(const Storage& storage) override { saved.note_version(storage); }

  std::vector<Variable> variables;
  std::vector<TapeStep> steps;
  SavedTensors saved;
  /// Tensors that no command may write, each with what the message should call it.
  std::vector<std::pair<Tensor, const char*>> read_only;
  /// May be null.
  const TrainedTensors* trained = nullptr;
  /// The marks of their forward passes on the same micro-batch, rising.
  std::vector<std::uint64_t> earlier_stages;
  /// The steps at which each recomputed part begins and ends.
  std::vector<std::size_t> recomputed;
  /// Some step has a rule of the user's.
  bool has_users_rule = false;

 private:
  using Key = std::tuple<const RuntimeState*, BufferId, std::uint64_t>;

  bool is_own_alias(const TensorState& state) const;
  /// The aliases of other tapes count as none, which is 0.
  Key key_of(const Tensor& tensor) const;
  /// Whether a write to it would change a variable. With `but_its_own`, one of another alias.
  bool reaches_variable(const Tensor& tensor, bool but_its_own) const;
  /// Refuses a command that would lose a gradient, or write what is read-only.
  void check_command(const char* name, std::span<const Use> uses) const;
  void copy_what_is_overwritten(std::span<const Use> uses);
  Recomputation* recomputation_of(SavedTensors::Ticket ticket);

  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::map<Key, int> numbers_{&memory_};
  /// Its forward pass's `TraceMark`.
  const std::uint64_t mark_ = thread_choices().trace;
  /// By their first ticket.
  std::map<SavedTensors::Ticket, Recomputation> recomputations_;
  std::optional<Recomputation> open_;
  /// The copies that keep saved tensors from a write are not recomputed.
  bool is_copying_ = false;
};

}  // namespace troupe::detail
