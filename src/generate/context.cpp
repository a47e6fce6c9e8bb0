// The contexts of whole sequences, of a loader's packed rows, and of a server's packed tokens.
#include "generate/context.hpp"

#include <set>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "core/scope_exit.hpp"

namespace troupe {
namespace detail {
namespace {

[[noreturn]] void refuse_context_use(const std::string& why) {
  throw Error(ErrorCode::invalid_argument, "TokenContext: " + why);
}

class WholeSequences final : public ContextState {
 public:
  explicit WholeSequences(const Tensor& x) : group_(x.group()), length_(x.size(1)) {}

  Tensor positions() const override { return group_.arange(length_); }
  Tensor attend(std::int64_t /*layer*/, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttendOptions& options) override {
    return attention(q, k, v, {.causal = true, .scale = options.scale, .window = options.window});
  }
  Tensor needed(const Tensor& x) override { return x; }

 private:
  Group group_;
  std::int64_t length_;
};

class PackedRows final : public ContextState {
 public:
  PackedRows(const Tensor& lengths, std::int64_t length) : length_(length) {
    const Tensor wide = cast(lengths, DType::i64),
                 is_wrong = logical_or(any(wide < 0), any(sum(wide, 1) != length));
    lengths_ = cast(wide + zero_unless(is_wrong,
                                       "TokenContext: the lengths of a row's samples and of its "
                                       "padding add up to the row's, and none is "
                                       "negative. In a batch, they come last. The check for that"),
                    DType::i32);
  }

  Tensor positions() const override {
    const Tensor places = lengths_.group().arange(0, length_, 1, DType::i32),
                 begins = unsqueeze(begins_in_rows(), 1);
    return places - max(where(begins <= unsqueeze(places, 1), begins, 0), 2);
  }
  Tensor attend(std::int64_t /*layer*/, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttendOptions& options) override {
    const Group group = lengths_.group();
    const std::int64_t tokens = lengths_.size(0) * length_;
    const Tensor starts = concatenate(
        {reshape(begins_in_rows() + unsqueeze(group.arange(0, tokens, length_, DType::i32), 1),
                 {-1}),
         group.full({1}, tokens, DType::i32)});
    const auto end_to_end = [&](const Tensor& x) {
      if (x.rank() != 4 || x.size(0) != lengths_.size(0) || x.size(1) != length_)
        refuse_context_use(fmt::format("`attend` is given {}, but needs [{}, {}, heads, size]",
                                       to_string(x.shape()), lengths_.size(0), length_));
      return reshape_or_copy(x, {tokens, x.size(2), x.size(3)});
    };
    return reshape(
        attention(
            end_to_end(q), end_to_end(k), end_to_end(v),
            {.causal = true, .scale = options.scale, .starts = starts, .window = options.window}),
        q.shape());
  }
  Tensor needed(const Tensor& x) override { return x; }

 private:
  Tensor begins_in_rows() const { return cast(cumsum(lengths_, 1), DType::i32) - lengths_; }

  Tensor lengths_;
  std::int64_t length_;
};

class PackedSequences final : public ContextState {
 public:
  explicit PackedSequences(PackedCall call) : call_(std::move(call)) {}

  Tensor positions() const override { return call().positions; }

  Tensor attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttendOptions& options) override {
    for (const Tensor* each : {&q, &k, &v}) require_packed(*each, "attend");
    if (has_picked_) refuse_context_use("`attend` needs all tokens, so call `needed` after it");
    if (!layers_.insert(layer).second)
      refuse_context_use(fmt::format(
          "`attend` is called twice for layer {}; give each call its own number", layer));
    return attend_by_shares(q, k, v, [&](std::size_t member, const auto&... own) {
      return call().attend(layer, member, own..., options);
    });
  }

  Tensor needed(const Tensor& x) override {
    require_packed(x, "needed");
    has_picked_ = true;
    if (!call().needed.defined()) return x;
    return unsqueeze(gather_rows(select(x, 0, 0), call().needed), 0);
  }

  Tensor needed_logits(const Tensor& logits) {
    const Tensor& rows = has_picked_ && call().needed.defined() ? call().needed : call().tokens;
    if (!logits.defined() || logits.rank() != 3 || logits.size(0) != 1 ||
        logits.size(1) != rows.count() || logits.size(2) == 0 || !is_floating(logits.dtype())) {
      refuse_context_use(fmt::format(
          "the model returns {}, but must return floating logits of [1, {}, vocabulary]",
          logits.defined() ? to_string(logits.shape()) : "nothing", rows.count()));
    }
    const Tensor own = has_picked_ ? logits : needed(logits);
    return select(own.split_axis() ? replicate(own, own.group()) : own, 0, 0);
  }

  void close() { call_.reset(); }

 private:
  const PackedCall& call() const {
    if (!call_) refuse_context_use("it is used after the model has returned; use the argument");
    return *call_;
  }
  void require_packed(const Tensor& x, const char* method) const {
    const std::int64_t length = call().tokens.count();
    if (x.rank() >= 2 && x.size(0) == 1 && x.size(1) == length) return;
    refuse_context_use(
        fmt::format("`{}` is given {}, but the first two axes must be the tokens', [1, {}]", method,
                    to_string(x.shape()), length));
  }

  std::optional<PackedCall> call_;
  std::set<std::int64_t> layers_;
  bool has_picked_ = false;
};

}  // namespace

Tensor call_packed(const GenerationServer::Model& model, const Weights& weights, PackedCall call) {
  const Tensor tokens = unsqueeze(call.tokens, 0);
  const auto state = std::make_shared<PackedSequences>(std::move(call));
  const ScopeExit afterwards([&] { state->close(); });
  return state->needed_logits(model(weights, tokens, TokenContext(state)));
}

}  // namespace detail

TokenContext::TokenContext(const Tensor& x) {
  if (x.rank() < 2)
    detail::refuse_context_use(
        fmt::format("the tokens are {}, but must be [batch, length]", to_string(x.shape())));
  state_ = std::make_shared<detail::WholeSequences>(x);
}

TokenContext::TokenContext(const Tensor& x, const Tensor& lengths) : TokenContext(x) {
  if (lengths.rank() != 2 || lengths.size(0) != x.size(0) || !is_integer(lengths.dtype()))
    detail::refuse_context_use(
        fmt::format("the lengths are {}{}, but must be integers of [{}, samples]",
                    to_string(lengths.dtype()), to_string(lengths.shape()), x.size(0)));
  state_ = std::make_shared<detail::PackedRows>(lengths, x.size(1));
}

detail::ContextState& TokenContext::state() const {
  if (!state_) detail::refuse_context_use("this handle has been moved from");
  return *state_;
}

Tensor TokenContext::positions() const { return state().positions(); }
Tensor TokenContext::attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                            std::optional<double> scale, std::optional<std::int64_t> window) const {
  return state().attend(layer, q, k, v, {scale, window});
}
Tensor TokenContext::needed(const Tensor& x) const { return state().needed(x); }

}  // namespace troupe
