// An observer sees each op before it is sent, and a recorder can still take it back.
#include "api/programs/pure_call.hpp"

#include "api/send/observer.hpp"
#include "api/send/recorder.hpp"
#include "compiler/graph/op_words.hpp"
#include "core/scope_exit.hpp"
#include "schedule/fusion.hpp"

namespace troupe::detail {
namespace {

constexpr const char* cannot_wait =
    "an update rule cannot upload, or wait for a value; to choose by a tensor, such as its step, "
    "use `where`";

class PurityCheck final : public Observer {
 public:
  PurityCheck(const std::string& who, bool is_elementwise)
      : who_(who), is_elementwise_(is_elementwise) {}

  void note_made(const Tensor& tensor) override { made_.insert(id_of(tensor)); }
  void note_op(const Call& call, const Op& op, std::span<const Use> uses,
               Index /*index_limit*/) override {
    if (std::holds_alternative<op::Random>(op))
      refuse(call.name(), "draws random numbers, so the replicas would drift apart");
    check(call.name(), uses, Fusion::may_take(op));
  }
  void note_task(const char* name, std::span<const Use> uses) override {
    // An op's own command comes here too, with no tensors.
    check(name, uses, /*keeps_elements_apart=*/uses.empty());
  }
  void note_version(const Storage& /*storage*/) override {}

 private:
  static BufferId id_of(const Tensor& tensor) { return Handles::of(tensor).storage->spec.id; }

  [[noreturn]] void refuse(const char* name, const char* why) const {
    throw Error(ErrorCode::invalid_argument, fmt::format("{}: its {} {}", who_, name, why));
  }
  void check(const char* name, std::span<const Use> uses, bool keeps_elements_apart) const {
    if (is_elementwise_ && !keeps_elements_apart)
      refuse(name, "is not element-wise; without is_elementwise, it gets whole parameters");
    for (const Use& use : uses) {
      if (use.access != Access::read && !made_.contains(id_of(*use.tensor)))
        refuse(name, "writes a tensor that it has not made; declare that as state, and return it");
    }
  }

  const std::string& who_;
  bool is_elementwise_;
  std::unordered_set<BufferId> made_;
};

}  // namespace

void call_pure(const std::string& who, bool is_elementwise, const std::function<void()>& function) {
  PurityCheck check(who, is_elementwise);
  const TracingPause pause;
  Observer* outer = std::exchange(thread_choices().observer, &check);
  const ScopeExit afterwards([outer] { thread_choices().observer = outer; });
  function();
}

Digest rehearse(const std::function<void()>& function) {
  Recorder* outer = thread_choices().recorder;
  const ScopeExit afterwards([outer] { thread_choices().recorder = outer; });
  Recorder dropped(Recorder::Purpose::freezes);
  dropped.refusal = cannot_wait;
  function();
  Words words;
  for (const Node& node : dropped.recording.nodes) words.add_work_of(node);
  return words.digest();
}

void send_all_or_nothing(Recordings& recordings, const std::function<void()>& function) {
  std::optional<HeldCall> own;
  if (thread_choices().recorder == nullptr) own.emplace(recordings, Tensors());
  Recorder& recorder = *thread_choices().recorder;
  const std::size_t earlier = recorder.recording.nodes.size();
  try {
    recorder.refusal = cannot_wait;
    const ScopeExit afterwards([&] { recorder.refusal = nullptr; });
    function();
  } catch (...) {
    recorder.recording.nodes.resize(earlier);
    throw;
  }
  if (own && !own->run_program()) own->send_op_by_op();
}

}  // namespace troupe::detail
