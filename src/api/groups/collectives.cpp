// Checks a collective's tensors, brings them into the form that it needs, and sends it.
#include <algorithm>

#include <troupe/stream.hpp>

#include "actors/collectives/collective.hpp"
#include "actors/commands/tasks.hpp"
#include "api/groups/group.hpp"
#include "api/send/recorder.hpp"
#include "core/streams.hpp"

namespace troupe::detail {

namespace {

using CollectiveKind = Collective::Kind;

constexpr std::array reduce_op_names{"sum", "mean", "min", "max", "product"};

// Returns each tensor's rank.
std::vector<int> check_members(const Call& call, const GroupState& group, const Tensors& tensors) {
  if (tensors.size() != group.workers.size()) {
    call.reject("the group has {} members in this process, but {} tensors were given",
                group.workers.size(), tensors.size());
  }
  std::vector<int> ranks;
  for (const Tensor& tensor : tensors) {
    Handles::of(tensor, call.name());
    const int rank = group.rank_of(call, tensor.worker());
    if (std::ranges::count(ranks, rank) != 0)
      call.reject("two tensors are on worker {}", tensor.worker().index());
    ranks.push_back(rank);
    if (tensor.shape() != tensors[0].shape() || tensor.dtype() != tensors[0].dtype()) {
      call.reject("all tensors must have one shape and type, but rank {} has {} and rank {} has {}",
                  ranks[0], describe(tensors[0]), rank, describe(tensor));
    }
  }
  return ranks;
}

void check_op(const Call& call, ReduceOp op, const Tensor& sample) {
  if (op > ReduceOp::product) call.reject("{} is not a ReduceOp", static_cast<int>(op));
  call.require_arithmetic(sample);
  if (op == ReduceOp::mean) call.require_floating(sample);
  if (sample.dtype() == DType::boolean && op == ReduceOp::sum)
    call.reject("bool cannot be summed; use max, or convert with cast");
}

Shape result_shape(const Call& call, CollectiveKind kind, Shape shape, Index size) {
  if (kind == CollectiveKind::all_gather) {
    if (shape.rank() == 0) return {size};
    if (__builtin_mul_overflow(shape[0], size, &shape[0]))
      call.reject("the result's size overflows");
  } else if (kind == CollectiveKind::reduce_scatter || kind == CollectiveKind::all_to_all) {
    if (shape.rank() == 0 || shape[0] % size != 0)
      call.reject("the first axis of {} must be a multiple of the group's size, {}",
                  to_string(shape), size);
    if (kind == CollectiveKind::reduce_scatter) shape[0] /= size;
  }
  return shape;
}

std::string signature_of(const CollectiveCall& how, const Collective& plan, const Tensor& sample) {
  const std::string_view name = how.name;
  // Its backward collective would otherwise pair with some later call of another process.
  const bool has_backward = thread_choices().trace != 0 && is_floating(sample.dtype()) &&
                            (how.op == ReduceOp::sum || how.op == ReduceOp::mean);
  const std::string data =
      fmt::format("{}{}{}", to_string(sample.dtype()), to_string(sample.shape()),
                  has_backward ? " inside value_and_grad" : "");
  if (name == "send" || name == "receive") return "send or receive of " + data;

  return fmt::format(
      "{} of {}{}{}", name, data,
      plan.reduces() ? fmt::format(" with {}", reduce_op_names.at(static_cast<int>(how.op))) : "",
      how.is_rooted() ? fmt::format(", root {}", how.root) : "");
}

DType carried_type(const Collective& plan, DType type) {
  // NCCL would add up in f16, where the sum can overflow although the mean does not.
  if (plan.reduces() && plan.op == ReduceOp::mean && type == DType::f16 && plan.leaders.size() > 1)
    return DType::f32;
  // NCCL has neither i16 nor bool. Results in i32 wrap to the same values.
  return plan.reduces() && (type == DType::i16 || type == DType::boolean) ? DType::i32 : type;
}

bool needs_spare(const Collective& plan, int rank) {
  return plan.reduces() && plan.kind != CollectiveKind::all_reduce &&
         plan.members[rank].leader == rank && plan.leaders.size() > 1 && !plan.is_direct();
}

/// Collects a collective's operands. Those that it cannot take as they are pass through temporary
/// copies.
class CollectiveOperands {
 public:
  CollectiveOperands(const char* name, DType type) : name_(name), type_(type) {}

  int add(const Tensor& tensor, Access access, bool needs_temporary = false) {
    const Call call(name_, {&tensor});
    tensors_.push_back(tensor);
    if (needs_temporary || !tensor.is_contiguous() || tensor.is_pinned() ||
        tensor.dtype() != type_) {
      tensors_.back() = call.make(tensor.shape(), type_);
      if (access != Access::write) call.copy(tensors_.back(), tensor);
      if (access != Access::read) staged_.emplace_back(tensor, tensors_.back());
    }
    uses.push_back({&tensors_.back(), access});
    return static_cast<int>(uses.size()) - 1;
  }

  // On the collective's stream, so that the caller's is not held up.
  void copy_back(bool crosses_processes) const {
    struct OnCollectiveStream : Guard {
      OnCollectiveStream() : Guard(thread_choices().stream, collective_stream) {}
    };
    const OnCollectiveStream guard;
    for (const auto& [result, temporary] : staged_) {
      const Call call(name_, {&temporary});
      // Or a failure that another process finds late would change the result.
      if (crosses_processes && call.recorder() == nullptr)
        call.send(make_verdict_wait(), reading(temporary));
      Call(name_, {&result}).copy(result, temporary);
    }
  }

  const std::deque<Tensor>& tensors() const { return tensors_; }

  std::vector<Use> uses;

 private:
  const char* name_;
  DType type_;
  std::deque<Tensor> tensors_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

void dispatch(const Call& call, const CollectivePtr& plan, const CollectiveOperands& operands,
              bool wait) {
  if (call.recorder() != nullptr)
    return call.recorder()->add(call, {.kind = Node::Kind::collective, .collective = plan},
                                operands.uses);
  Command command = call.command(operands.uses);
  SharedState& shared = call.runtime().shared;
  if (!plan->crosses_processes()) {
    command.task = make_collective(plan);
    return shared.send_to_all(plan->workers, command);
  }
  // The tensors must not be dropped before the command is in the inboxes.
  send_when_agreed(shared, plan, terms_of_thread(), std::move(command),
                   wait ? nullptr : std::make_shared<std::deque<Tensor>>(operands.tensors()), wait);
}

}  // namespace

Tensors send_collective(const GroupState& group, const CollectiveCall& how, const Tensors& tensors,
                        const Tensors& out) {
  const Worker first = group.any_worker();
  const Call call(how.name, first);
  group.check_rank(call, how.root);
  const std::vector<int> ranks = check_members(call, group, tensors);
  if (!out.empty() && out.size() != tensors.size())
    call.reject("there are {} tensors, but {} outputs", tensors.size(), out.size());
  if (tensors.empty()) return {};

  Collective plan = group.outline;
  plan.kind = how.kind;
  plan.op = how.op;
  plan.root = how.root;
  plan.timing = how.timing;
  const Tensor& sample = tensors[0];
  if (plan.reduces()) check_op(call, how.op, sample);
  if (plan.crosses_processes()) plan.proposal.signature = signature_of(how, plan, sample);
  const Shape shape = result_shape(call, how.kind, sample.shape(), std::ssize(group.ranks));
  const bool in_place = how.is_in_place();
  plan.keeps_outputs = how.keeps_outputs && (in_place || !out.empty());

  Tensors results;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Into given = in_place ? into(tensors[i]) : out.empty() ? Into{} : into(out[i]);
    const Call own(how.name, {&tensors[i]}, {&given});
    if (given.tensor().defined() && given.tensor().worker() != tensors[i].worker())
      own.reject("each output must be on its input's worker");
    results.push_back(how.has_output(ranks[i]) ? own.result(given, shape, sample.dtype())
                                               : tensors[i]);
  }
  // Other processes must hear of an empty one too, since theirs may not be.
  if (!plan.crosses_processes() && (sample.count() == 0 || (in_place && group.ranks.size() == 1)))
    return results;

  const DType type = carried_type(plan, sample.dtype());
  CollectiveOperands operands(how.name, type);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Collective::Member& member = plan.members[ranks[i]];
    if (!how.has_output(ranks[i]) || !in_place) member.in = operands.add(tensors[i], Access::read);
    if (how.has_output(ranks[i])) {
      const bool updates = in_place && plan.reduces();
      member.out = operands.add(results[i], updates ? Access::update : Access::write,
                                !in_place && may_overlap(tensors[i], results[i]));
      if (updates) member.in = member.out;
    }
    if (needs_spare(plan, ranks[i]))
      member.spare =
          operands.add(Call(how.name, {&tensors[i]}).make(sample.shape(), type), Access::write);
  }
  dispatch(call, group.share(std::move(plan)), operands, how.wait);
  operands.copy_back(group.outline.crosses_processes());
  return results;
}

}  // namespace troupe::detail
