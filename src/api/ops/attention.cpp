// Checks and sends an attention and its gradient.
#include <cmath>

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"

namespace troupe {

using detail::Call;
using detail::if_defined;
using detail::Index;
using detail::Output;

namespace {

// Kernels count tokens in an int.
constexpr Index most_tokens = Index{1} << 29;

/// An attention's arguments, checked, and in the form that kernels take.
class AttentionCall {
 public:
  AttentionCall(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttentionOptions& options)
      : call_(call), q_(q), k_(k), v_(v), options_(options) {
    check_tensors();
    check_lengths();
    check_changes();
    if (!std::isfinite(static_cast<float>(scale())))
      call.reject("the scale is {}; it must be finite", scale());
  }

  double scale() const {
    return options_.scale.value_or(1 / std::sqrt(static_cast<double>(q_.size(-1))));
  }
  detail::op::AttentionMask mask() const {
    return {
        options_.causal,
        key_lengths().defined(),
        query_lengths().defined(),
        is_packed(),
        {options_.soft_cap.value_or(0), options_.dropout,
         options_.window < k_.size(-3) ? static_cast<std::int32_t>(options_.window.value_or(0)) : 0,
         options_.bias.defined(), options_.mask.defined()}};
  }
  Index index_limit() const {
    return is_packed() || options_.key_lengths.defined() || options_.query_lengths.defined()
               ? q_.size(-3) + 1
               : -1;
  }
  bool is_empty() const { return q_.count() == 0 || k_.count() == 0; }

  Shape log_sums_shape() const {
    return is_packed() ? Shape{q_.size(1), q_.size(0)} : batched_log_sums();
  }
  Shape batched_log_sums() const {
    return {is_packed() ? 1 : q_.size(0), q_.size(-2), q_.size(-3)};
  }

  Shape scores_shape() const {
    return {is_packed() ? 1 : q_.size(0), q_.size(-2), q_.size(-3), k_.size(-3)};
  }

  /// One for each head of each of the batch, placed as the heads of `like` are. They are ordinary
  /// draws, so they are recorded, recomputed and spread over a group as any others are.
  Tensor draw_seeds(const Tensor& like) const {
    if (options_.dropout == 0 || is_empty()) return {};
    const Tensor heads = select(select(like, -1, 0), -2, 0);
    const auto room = [](const Tensor& part) {
      return part.worker().empty(part.shape(), DType::f64);
    };
    return random_(detail::map_parts(heads, room), Uniform{1, 2}, options_.generator);
  }

  Tensor input(const Tensor& heads) const {
    return call_.input(heads, batched(heads), Call::Form::adjacent_columns);
  }
  Output output(const Into& out, const Tensor& like) const {
    return call_.output(call_.result(out, like.shape(), like.dtype()), batched(like),
                        Call::Form::adjacent_columns);
  }

  /// Sends the op with these tensors, then q, k, v and the mask's.
  void run(const detail::Op& op, Tensors tensors, const Tensor& seeds) const {
    for (const Tensor* heads : {&q_, &k_, &v_}) tensors.push_back(input(*heads));
    for (const Tensor* vector : {&key_lengths(), &query_lengths(), &options_.starts}) {
      if (vector->defined()) tensors.push_back(*vector);
    }
    if (const Tensor& bias = options_.bias; bias.defined()) {
      const DType type = bias.dtype() == q_.dtype() ? q_.dtype() : detail::wide_type(q_);
      tensors.push_back(broadcast_to(detail::as_type(bias, type), scores_shape()));
    }
    if (options_.mask.defined()) tensors.push_back(broadcast_to(options_.mask, scores_shape()));
    if (seeds.defined()) tensors.push_back(is_packed() ? unsqueeze(seeds, 0) : seeds);
    call_.run(op, std::vector<detail::OpTensor>(tensors.begin(), tensors.end()), index_limit());
  }

 private:
  // With as many queries as keys they are the same tokens, so one padding holds for both.
  const Tensor& query_lengths() const {
    const bool shares =
        options_.causal && !options_.query_lengths.defined() && q_.size(-3) == k_.size(-3);
    return shares ? options_.key_lengths : options_.query_lengths;
  }
  const Tensor& key_lengths() const {
    const bool shares =
        options_.causal && !options_.key_lengths.defined() && q_.size(-3) == k_.size(-3);
    return shares ? options_.query_lengths : options_.key_lengths;
  }
  bool is_packed() const { return options_.starts.defined(); }
  Shape batched(const Tensor& heads) const {
    return is_packed() ? Shape{1, heads.size(0), heads.size(1), heads.size(2)} : heads.shape();
  }

  void check_tensors() const {
    const int rank = is_packed() ? 3 : 4;
    if (q_.rank() != rank || k_.rank() != rank) {
      call_.reject("{}; use reshape", is_packed()
                                          ? "with starts, q, k and v must be [tokens, heads, size]"
                                          : "q, k and v must be [batch, tokens, heads, size]");
    }
    call_.require_floating(q_);
    call_.require_same_type(q_, k_);
    call_.require_same_type(q_, v_);
    call_.require_shape(v_, k_.shape(), "v, like k,");
    if (q_.size(0) != k_.size(0))
      call_.reject("q and k must have the same {}", is_packed() ? "tokens" : "batch");
    if (q_.size(-1) != k_.size(-1) || q_.size(-1) == 0)
      call_.reject("the heads of q and k must have one size, of 1 or more");
    if (k_.size(-2) == 0 || q_.size(-2) % k_.size(-2) != 0)
      call_.reject(
          "q has {} heads, which is no multiple of k's {}; the heads are the last axis but one",
          q_.size(-2), k_.size(-2));
    if (std::max(q_.size(-3), k_.size(-3)) > most_tokens)
      call_.reject("there may be at most {} tokens", most_tokens);
  }

  void check_lengths() const {
    for (const Tensor* lengths : {&options_.key_lengths, &options_.query_lengths}) {
      if (!lengths->defined()) continue;
      if (is_packed()) call_.reject("give either starts or lengths, not both");
      call_.require_indices(*lengths);
      call_.require_shape(*lengths, {q_.size(0)}, "the lengths");
    }
    if (!is_packed()) return;
    call_.require_indices(options_.starts);
    if (options_.starts.rank() != 1 || options_.starts.count() == 0)
      call_.reject("the starts must be a vector, with one more element than there are sequences");
  }

  void check_changes() const {
    if (options_.window.value_or(1) < 1)
      call_.reject("the window is {}; use 1 or more", options_.window.value_or(1));
    if (options_.window && !options_.causal)
      call_.reject("a window looks back, so it needs `causal`; for another, give a mask");
    if (const auto cap = static_cast<float>(options_.soft_cap.value_or(1));
        !std::isnormal(cap) || cap < 0)
      call_.reject("the soft cap is {}; use a finite number above 0", cap);
    if (std::isnan(options_.dropout) || options_.dropout < 0 || options_.dropout > 1)
      call_.reject("dropout is {}; use 0 to 1", options_.dropout);
    if (options_.bias.defined() && !is_floating(options_.bias.dtype()))
      call_.reject("the bias must have a floating type; to hide keys, give a bool mask");
    if (options_.mask.defined() && options_.mask.dtype() != DType::boolean)
      call_.reject(
          "the mask must be bool, and true where a query sees a key; what is added to "
          "the scores is the bias");
    for (const Tensor* each : {&options_.bias, &options_.mask}) {
      if (each->defined() &&
          detail::broadcast_shapes(each->shape(), scores_shape()) != scores_shape())
        call_.reject("the {} must broadcast to [batch, heads, queries, keys], which is {}",
                     each == &options_.bias ? "bias" : "mask", to_string(scores_shape()));
    }
  }

  const Call& call_;
  const Tensor &q_, &k_, &v_;
  const AttentionOptions& options_;
};

/// The tensors of a call, with null for those that it lacks.
std::array<const Tensor*, 11> attention_tensors(const Tensor& q, const Tensor& k, const Tensor& v,
                                                const AttentionOptions& options,
                                                std::array<const Tensor*, 3> more = {}) {
  return {&q,
          &k,
          &v,
          if_defined(options.key_lengths),
          if_defined(options.query_lengths),
          if_defined(options.starts),
          if_defined(options.bias),
          if_defined(options.mask),
          more[0],
          more[1],
          more[2]};
}

/// `of_bias` is undefined, or is new and has the bias's shape.
AttentionGrad send_attention_grad(const Tensor& output_gradient, const Tensor& q, const Tensor& k,
                                  const Tensor& v, const Attended& forward,
                                  const AttentionOptions& options, const Tensor& seeds,
                                  const std::array<Into, 3>& outs, const Tensor& of_bias) {
  const auto& [q_out, k_out, v_out] = outs;
  const auto tensors =
      attention_tensors(q, k, v, options, {&output_gradient, &forward.y, &forward.log_sums});
  const Call call("attention_grad", tensors, {&q_out, &k_out, &v_out});
  const AttentionCall attention(call, q, k, v, options);
  for (const Tensor* like_q : {&output_gradient, &forward.y}) {
    call.require_same_type(q, *like_q);
    call.require_shape(*like_q, q.shape(),
                       like_q == &output_gradient ? "the output gradient" : "y");
  }
  call.require_shape(forward.log_sums, attention.log_sums_shape(), "the log sums");
  if (forward.log_sums.dtype() != detail::wide_type(q))
    call.reject("the log sums must have type {}", to_string(detail::wide_type(q)));
  const Output of_q = attention.output(q_out, q), of_k = attention.output(k_out, k),
               of_v = attention.output(v_out, v);
  if (attention.is_empty()) {
    if (of_bias.defined()) detail::fill(call, of_bias, 0);
    return {detail::fill(call, of_q.result, 0), detail::fill(call, of_k.result, 0),
            detail::fill(call, of_v.result, 0)};
  }
  if (options.dropout != 0 && !seeds.defined())
    call.reject("it cannot repeat the draws of dropout; use value_and_grad");
  Tensors first{of_q.target, of_k.target, of_v.target};
  if (of_bias.defined()) first.push_back(of_bias);
  while (first.back().rank() < 4) first.back() = unsqueeze(first.back(), 0);
  first.insert(first.end(), {attention.input(output_gradient), attention.input(forward.y),
                             call.input(forward.log_sums, attention.batched_log_sums(),
                                        Call::Form::contiguous)});
  attention.run(
      detail::op::AttentionGrad{
          .scale = attention.scale(), .mask = attention.mask(), .of_bias = of_bias.defined()},
      std::move(first), seeds);
  return {call.finish(of_q), call.finish(of_k), call.finish(of_v)};
}

// `options` has only its numbers.
void attention_backward(detail::Backward& back, AttentionOptions options) {
  detail::refuse_second_derivative(back, 1, "the log sums of an attention");
  const Tensor q = back.nearby(0);
  std::size_t next = 3;
  for (Tensor* each : {&options.key_lengths, &options.query_lengths, &options.starts, &options.bias,
                       &options.mask})
    *each = back.nearby(next++);
  const Tensor of_bias =
      back.wants(3) ? back.output_gradient().worker().empty(back.shape(3), detail::wide_type(q))
                    : Tensor();
  send_attention_grad(back.output_gradient(), q, back.nearby(1), back.nearby(2),
                      {back.saved(9), back.nearby(10)}, options, back.nearby(8),
                      {back.into(0), back.into(1), back.into(2)}, of_bias);
  back.give(3, of_bias);
}

Attended attend_on_worker(const char* name, const Tensor& q, const Tensor& k, const Tensor& v,
                          const AttentionOptions& options, const Tensor& seeds, const Into& y_out,
                          const Into& log_sums_out) {
  if (detail::is_tracing()) {
    detail::TracedOp op(name, {q, k, v, options.bias}, {y_out.tensor(), log_sums_out.tensor()},
                        {q, k, v, options.key_lengths, options.query_lengths, options.starts,
                         options.bias, options.mask, seeds});
    Attended results = attend_on_worker(name, q, k, v, options, seeds, y_out, log_sums_out);
    const Tensors both{results.y, results.log_sums};
    const AttentionOptions numbers{.causal = options.causal,
                                   .scale = options.scale,
                                   .window = options.window,
                                   .soft_cap = options.soft_cap,
                                   .dropout = options.dropout};
    op.finish(both, both, [numbers](detail::Backward& back) { attention_backward(back, numbers); });
    return results;
  }
  const auto tensors = attention_tensors(q, k, v, options);
  const Call call(name, tensors, {&y_out, &log_sums_out});
  const AttentionCall attention(call, q, k, v, options);
  const Output y = attention.output(y_out, q);
  const Output log_sums =
      call.output(call.result(log_sums_out, attention.log_sums_shape(), detail::wide_type(q)),
                  attention.batched_log_sums(), Call::Form::contiguous);
  if (attention.is_empty())
    return {detail::fill(call, y.result, 0), detail::fill(call, log_sums.result, -INFINITY)};
  attention.run(detail::op::Attention{attention.scale(), attention.mask()},
                {y.target, log_sums.target}, seeds);
  return {call.finish(y), call.finish(log_sums)};
}

Attended attend(const char* name, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttentionOptions& options, const Into& y, const Into& log_sums) {
  if (options.dropout != 0 && is_evaluating()) {
    AttentionOptions without = options;
    without.dropout = 0;
    return attend(name, q, k, v, without, y, log_sums);
  }
  const auto tensors = attention_tensors(q, k, v, options, {if_defined(y), if_defined(log_sums)});
  const bool is_on_group =
      std::ranges::any_of(tensors, [](const Tensor* each) { return detail::is_on_group(each); });
  if (!is_on_group && options.dropout == 0)
    return attend_on_worker(name, q, k, v, options, {}, y, log_sums);
  const Call call(name, tensors, detail::or_on_group);
  const AttentionCall checked(call, q, k, v, options);
  const Tensor seeds = checked.draw_seeds(q);
  return is_on_group ? attention_on_group(call, q, k, v, options, seeds, y, log_sums,
                                          std::bind_front(attend_on_worker, name))
                     : attend_on_worker(name, q, k, v, options, seeds, y, log_sums);
}

}  // namespace

Tensor detail::attend_by_shares(const Tensor& q, const Tensor& k, const Tensor& v,
                                const AttendToShare& attend) {
  const Call call("attend", {&q, &k, &v}, or_on_group);
  const AttentionOptions options;
  if (AttentionCall(call, q, k, v, options).is_empty()) call.reject("q has no heads");
  return is_on_group(q) ? attend_on_group(call, q, k, v, attend) : attend(0, q, k, v);
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                 const Into& out) {
  return attend("attention", q, k, v, options, out, {}).y;
}

Attended attention_with_log_sums(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options, const Into& y,
                                 const Into& log_sums) {
  return attend("attention_with_log_sums", q, k, v, options, y, log_sums);
}

AttentionGrad attention_grad(const Tensor& output_gradient, const Tensor& q, const Tensor& k,
                             const Tensor& v, const Attended& forward,
                             const AttentionOptions& options, const Into& q_out, const Into& k_out,
                             const Into& v_out) {
  return send_attention_grad(output_gradient, q, k, v, forward, options, {}, {q_out, k_out, v_out},
                             {});
}

}  // namespace troupe
