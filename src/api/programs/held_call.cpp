// A program is kept under the digest of call 0 if that can vouch for it, and else under that of all
// its ops.
#include "api/programs/held_call.hpp"

#include "api/programs/held_ops.hpp"
#include "api/programs/recordings.hpp"

namespace troupe::detail {

struct HeldCall::State {
  using Entry = Recordings::State::Entry;
  /// The nodes from `first` on belong to `call`.
  struct Stretch {
    std::size_t first;
    std::optional<std::size_t> call;
  };

  Digest digest(const HeldOps& ops, bool is_whole) const {
    cache.latest_held_ops = recorder.recording.nodes.size();
    Words words = facts;
    words.add(is_whole);
    ops.describe(words);
    return words.digest();
  }

  /// Whether each call sent the same ops, whatever their sizes, to its own copies of the tensors.
  bool are_calls_alike() const {
    std::unordered_set<BufferId> given;
    for (const Tensor& argument : arguments) given.insert(Handles::of(argument).storage->spec.id);
    std::map<std::size_t, Words> calls = facts_of_calls;
    std::map<std::size_t, std::unordered_map<BufferId, std::size_t>> numbers;
    const std::vector<Node>& nodes = recorder.recording.nodes;
    for (std::size_t i = 0; i < stretches.size(); ++i) {
      const auto& [first, call] = stretches[i];
      if (!call) continue;
      Words& words = calls[*call];
      auto& seen = numbers[*call];
      const std::size_t end = i + 1 < stretches.size() ? stretches[i + 1].first : nodes.size();
      for (const Node& node : std::span(nodes).first(end).subspan(first)) {
        words.add_work_of(node);
        for (const NodeOperand& slot : node.operands) {
          const BufferId id = slot.buffer.id;
          const bool is_own = given.contains(id) || recorder.recording.made.contains(id);
          const bool is_shared = !is_own && !cache.replicated.contains(id);
          words.add_all(is_shared, is_shared ? id : seen.try_emplace(id, seen.size()).first->second,
                        is_own ? 0 : slot.layout.offset);
        }
      }
    }
    std::set<Digest> digests;
    for (const auto& [call, words] : calls) digests.insert(words.digest());
    return digests.size() <= 1;
  }

  std::unique_ptr<ProgramState> make_program(HeldOps& ops, std::vector<std::size_t>& parameters,
                                             bool compiled) {
    return std::make_unique<ProgramState>(recorder, ops.make_parameters(parameters), cache.options,
                                          compiled);
  }

  void run(const ProgramState& program, std::span<const std::size_t> parameters) const {
    std::vector<Value> values;
    values.reserve(parameters.size());
    const std::size_t first_number = arguments.size() - numbers.size();
    for (const std::size_t i : parameters)
      values.push_back(i < first_number ? Value(arguments[i])
                                        : Value(numbers[i - first_number].value));
    program.run(values, recorder.taken_counters);
  }

  void run(const Entry& entry, const Tensors& outliving) {
    has_run_program = true;
    run(*entry.program, entry.parameters);
    for (std::size_t i = 0; i < outliving.size(); ++i) {
      const Tensor& result = entry.results[i];
      Call("RecordedFunction", {&result}).copy(view_of(outliving[i], layout_of(result)), result);
    }
  }

  Recordings::State& cache;
  /// The numbers' tensors come last.
  Tensors arguments;
  std::vector<Number> numbers;
  Recorder recorder{Recorder::Purpose::holds};
  Words facts{};
  std::map<std::size_t, Words> facts_of_calls{};
  std::vector<Stretch> stretches{};
  /// Set if the ops up to the end of call 0 may vouch for the rest.
  std::optional<Digest> first_digest{};
  bool may_vouch = true, has_run_program = false;
};

HeldCall::HeldCall(Recordings& recordings, Tensors arguments, std::vector<Number> numbers) {
  const char* name = recordings.state_->options.name.c_str();
  refuse_on_worker(name);
  if (is_on_group(arguments)) arguments = parts_of(arguments);
  for (const Tensor& argument : arguments) refuse_if_held(name, argument);
  for (const Number& number : numbers) arguments.push_back(number.tensor);
  state_ = std::make_unique<State>(*recordings.state_, std::move(arguments), std::move(numbers));
  state_->recorder.recording.nodes.reserve(recordings.state_->latest_held_ops);
}

HeldCall::~HeldCall() {
  try {
    if (is_holding()) state_->recorder.release();
    for (const std::function<void()>& function : state_->recorder.when_sent) function();
    if (state_->has_run_program) return;
    const std::lock_guard lock(state_->cache.mutex);
    ++state_->cache.counts.op_by_op;
  } catch (...) {  // NOLINT(bugprone-empty-catch): a worker has gone, which later calls will say.
  }
}

bool HeldCall::is_holding() const { return state_->recorder.is_active(); }

void HeldCall::note(std::uint64_t fact) {
  state_->facts.add(fact);
  if (state_->stretches.empty()) return;
  if (const std::optional<std::size_t> call = state_->stretches.back().call)
    state_->facts_of_calls[*call].add(fact);
}

void HeldCall::attribute_to(std::optional<std::size_t> call) {
  if (is_holding()) state_->stretches.push_back({state_->recorder.recording.nodes.size(), call});
}

void HeldCall::forbid_vouching() { state_->may_vouch = false; }

bool HeldCall::replay_if_vouched(const std::function<bool(bool)>& all_can) {
  State& own = *state_;
  const bool may = is_holding() && own.may_vouch && own.cache.may_vouch;
  if (may) own.first_digest = own.digest(HeldOps(own.recorder, own.arguments), /*is_whole=*/false);
  const std::lock_guard lock(own.cache.mutex);
  const State::Entry* entry = may && own.first_digest ? own.cache.find(*own.first_digest) : nullptr;
  if (all_can && !all_can(entry != nullptr)) {
    // What has changed elsewhere may change this process's later ops.
    if (entry != nullptr) forbid_vouching();
    return false;
  }
  if (entry == nullptr) return false;
  own.recorder.stop();
  own.run(*entry, {});
  return true;
}

bool HeldCall::run_program() {
  State& own = *state_;
  Recorder& recorder = own.recorder;
  if (!recorder.runtime) {
    recorder.stop();
    return true;
  }
  HeldOps ops(recorder, own.arguments);
  if (own.first_digest && !own.are_calls_alike()) own.cache.may_vouch = false;
  std::optional<Digest> digest = own.first_digest;
  if (!own.may_vouch || !own.cache.may_vouch || ops.is_tied_to_arguments() ||
      !ops.outliving().empty())
    digest.reset();
  if (!digest) digest = own.digest(ops, /*is_whole=*/true);
  const Tensors outliving = ops.outliving();
  recorder.stop();

  const std::lock_guard lock(own.cache.mutex);
  const State::Entry* entry = own.cache.find(*digest);
  if (entry == nullptr) {
    if (!own.cache.should_compile(*digest)) return false;
    State::Entry made{.program = nullptr, .parameters = {}, .results = ops.make_results(outliving)};
    const std::unordered_set<BufferId> own_storages = recorder.recording.made;
    std::unique_ptr<ProgramState> program =
        own.make_program(ops, made.parameters, /*compiled=*/true);
    program->let_go_of_others(own_storages);
    made.program = std::move(program);
    entry = &own.cache.insert(*digest, std::move(made));
  }
  own.run(*entry, outliving);
  return true;
}

void HeldCall::send_op_by_op() {
  State& own = *state_;
  own.recorder.stop();
  HeldOps ops(own.recorder, own.arguments);
  std::vector<std::size_t> parameters;
  const std::unique_ptr<ProgramState> program =
      own.make_program(ops, parameters, /*compiled=*/false);
  own.run(*program, parameters);
}

}  // namespace troupe::detail
