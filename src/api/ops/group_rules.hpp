// What each family of ops does with tensors on a group. api/distributed/ has the definitions.
//
// An op calls its rule before it traces. A rule sends public ops on the parts, so those go on the
// tape, and into recordings, as any others do. The op has checked the arguments' whole shapes.
#pragma once

#include <troupe/ops/attention.hpp>
#include <troupe/ops/matmul.hpp>
#include <troupe/ops/nn.hpp>
#include <troupe/ops/reduce.hpp>
#include <troupe/random.hpp>

#include "api/ops/generation.hpp"
#include "api/send/call.hpp"

namespace troupe::detail {

/// How an operand's axes line up with those of the result.
struct Lineup {
  /// The op needs all of such an axis on each worker.
  static constexpr int whole = -1;

  /// Axis i becomes axis i + shift. An operand that is null or undefined is left out.
  explicit Lineup(const Tensor* operand = nullptr, int shift = 0);
  Lineup(const Tensor& operand, int shift = 0) : Lineup(&operand, shift) {}
  Lineup(const Into& out) : Lineup(&out.tensor()) {}
  /// By NumPy's rule, against a result of this rank.
  static Lineup broadcast(const Tensor* operand, int rank);
  static Lineup all_whole(const Tensor& operand);

  /// A negative axis counts from the end.
  Lineup with(int axis, int becomes) const;
  Lineup needing(int axis) const { return with(axis, whole); }

  const Tensor* tensor;
  std::array<int, Shape::max_rank> axes{};
  /// An axis of size 1 stretches.
  bool broadcasts = false;
};

/// An op that each worker does alone, on its parts. The operands that are split must agree, and
/// decide how the result is. A replicated input is cut to match them.
class PartsCall {
 public:
  /// Gives one member's part of each operand, which must be the very object that was listed, or
  /// undefined.
  class Member {
   public:
    const Tensor& operator()(const Tensor& operand) const;
    Into operator()(const Into& out) const;

    const PartsCall& call;
    std::size_t number;
  };

  PartsCall(const char* name, std::initializer_list<Lineup> inputs,
            std::initializer_list<Lineup> outputs = {});
  /// The call has found all of the operands to be on one group.
  PartsCall(const Call& call, std::span<const Lineup> inputs,
            std::initializer_list<Lineup> outputs = {});
  PartsCall(const Call& call, std::initializer_list<Lineup> inputs,
            std::initializer_list<Lineup> outputs = {})
      : PartsCall(call, std::span(inputs), outputs) {}

  const GroupPlacement& placement() const { return placement_; }

  /// What `function(member)` gives for each.
  template <class Function>
  auto each(const Function& function) const {
    std::vector<decltype(function(std::declval<Member>()))> results;
    results.reserve(placement_.group.workers().size());
    try {
      while (results.size() < placement_.group.workers().size())
        results.push_back(function(Member{*this, results.size()}));
    } catch (const Error& error) {
      throw_in_context(error);
    }
    return results;
  }
  /// The same, put together. If `out` is given, the function has written its parts.
  template <class Function>
  Tensor run(const Into& out, const Function& function) const {
    Tensors parts = each(function);
    return out.tensor().defined() ? out.tensor() : assemble(placement_, std::move(parts));
  }
  /// One of several results. Undefined if its parts are.
  template <class Results>
  Tensor join(const std::vector<Results>& results, Tensor Results::* field) const {
    return join(results, field, placement_);
  }
  template <class Results>
  static Tensor join(const std::vector<Results>& results, Tensor Results::* field,
                     const GroupPlacement& placement) {
    Tensors parts;
    for (const Results& each : results) parts.push_back(each.*field);
    return parts[0].defined() ? assemble(placement, std::move(parts)) : Tensor();
  }

 private:
  void align_all(const Call& call, std::initializer_list<Lineup> outputs);
  /// Returns the parts of an input that has had to be cut.
  Tensors align(const Call& call, const Lineup& operand, bool is_output) const;
  [[noreturn]] void throw_in_context(const Error& error) const;

  std::vector<Lineup> operands_;
  GroupPlacement placement_;
  /// By operand, as far as any has been cut. Empty for one whose own parts serve.
  std::vector<Tensors> cut_;
};

/// `function(x)`, or for a tensor on a group, its results on the parts, put together.
template <class Function>
Tensor on_parts(const Lineup& x, const char* name, const Function& function) {
  if (!is_on_group(*x.tensor)) return function(*x.tensor);
  return PartsCall(name, {x}).run({}, [&](const auto& part) { return function(part(*x.tensor)); });
}

/// Whether it is split along this axis, which may be negative.
bool is_split_along(const Tensor& x, int axis);
/// `x` itself if it has the type.
Tensor as_type(const Tensor& x, DType type);
/// Returns `result`, or if `out` is given, that with a copy of it.
Tensor deliver(const Call& call, const Tensor& result, const Into& out);
/// The same for an op with two results. It writes neither unless both outputs fit.
std::pair<Tensor, Tensor> deliver(const Call& call, const Tensor& first, const Into& first_out,
                                  const Tensor& second, const Into& second_out);

// Views. An `axis` is not negative.

Tensor slice_on_group(const Call& call, const Tensor& x, int axis, Index begin, Index end,
                      Index step);
Tensor select_on_group(const Call& call, const Tensor& x, int axis, Index index);
Tensor reshape_on_group(const Call& call, const Tensor& x, const Shape& shape);
Tensor permute_on_group(const Call& call, const Tensor& x, const std::vector<int>& axes);
Tensor broadcast_on_group(const Call& call, const Tensor& x, const Shape& shape);
Tensor unsqueeze_on_group(const Tensor& x, int axis);

// Moving values.

Tensor bring_to(const Tensor& x, const Worker& worker);
/// `x` as views of a few million elements each, with the position of the first element of each, in
/// row-major order. It must be contiguous.
std::vector<std::pair<Index, Tensor>> stretches_of(const Tensor& x);
Tensor concatenate_on_group(const Call& call, const Tensors& tensors, int axis, const Into& out);

// These may combine the workers' partial results.

Tensor matmul_on_group(const Call& call, const Tensor& a, const Tensor& b,
                       const MatmulOptions& options, DType type, const Into& out);
/// For any but `Activation::none`.
Tensor activate(const Tensor& x, Activation activation, const Into& out = {});
Tensor linear_on_group(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation, const Into& out);

/// Without its bias. Only the batch may be split, unless it `is_dense`, with one group of channels.
Tensor convolution_on_group(const Call& call, const Tensor& x, const Tensor& weight, bool is_dense,
                            bool is_transposed,
                            const std::function<Tensor(const Tensor&, const Tensor&)>& on_worker);

/// The reduction itself, for any tensor. Each result that is wanted has an `Into`.
using Reduce = std::function<Ranked(const Tensor& x, std::optional<Axis> axis, const Into* values,
                                    const Into* positions)>;
Ranked reduce_on_group(const Call& call, op::Reduction kind, const Reduce& reduce, const Tensor& x,
                       std::optional<Axis> axis, const Into* values, const Into* positions);
Ranked top_k_on_group(const Call& call, const Tensor& x, Index k, int axis, const Into& values,
                      const Into& positions);

/// These two serve where the last axis is split.
Tensor softmax_across(const Tensor& x, bool log);
Tensor norm_across(const Tensor& x, bool centres, const Tensor& gain, const Tensor& bias,
                   double epsilon);
CrossEntropy cross_entropy_on_group(const Call& call, const Tensor& logits, const Tensor& labels,
                                    const CrossEntropyOptions& options, const Into& loss,
                                    const Into& gradient);

Tensor gather_rows_on_group(const Call& call, const Tensor& table, const Tensor& indices,
                            const Into& out);
void scatter_rows_on_group(const Call& call, bool adds, const Tensor& table, const Tensor& indices,
                           const Tensor& rows);

Tensor attend_on_group(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttendToShare& attend);
/// `seeds` are those of dropout, as q without its tokens and its last axis, or undefined.
using AttendOnWorker =
    std::function<Attended(const Tensor& q, const Tensor& k, const Tensor& v,
                           const AttentionOptions&, const Tensor& seeds, const Into&, const Into&)>;
Attended attention_on_group(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                            const AttentionOptions& options, const Tensor& seeds, const Into& y,
                            const Into& log_sums, const AttendOnWorker& on_worker);

/// Overwrites `x`. `draw(to, first)` fills a plain vector with the whole tensor's values from
/// position `first` on.
void draw_on_group(const Tensor& x, const std::function<void(const Tensor&, Index)>& draw);

}  // namespace troupe::detail
