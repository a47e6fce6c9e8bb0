// Brings the operands of generation's ops into their forms, and sends them.
#include "api/ops/generation.hpp"

#include <cmath>

#include "api/send/call.hpp"

namespace troupe::detail {

Tensor store_tokens(const Tensor& cache, const Tensor& given, const Tensor& choices,
                    const Tensor& rows) {
  const Call call("attend", {&cache, &given, &choices});
  Tensor ids = call.make(given.shape(), DType::i32);
  call.run(op::StoreTokens{}, {ids, cache, given, choices, rows});
  return ids;
}

Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cache,
                       const PagedTokens& tokens, const AttendOptions& options) {
  const Call call("attend", {&q, &k, &v, &cache});
  const auto& [scale, window] = options;
  if (window.value_or(1) < 1) call.reject("the window is {}; use 1 or more", window.value_or(1));
  if (scale && !std::isfinite(static_cast<float>(*scale)))
    call.reject("the scale is {}; it must be finite", *scale);
  const auto heads = [&](const Tensor& x) {
    return call.input(x, x.shape(), Call::Form::adjacent_columns);
  };
  const op::PagedAttention attention{scale.value_or(1 / std::sqrt(static_cast<double>(q.size(-1)))),
                                     tokens.run_spans.defined(), tokens.split_runs,
                                     tokens.lone_tokens, static_cast<int>(window.value_or(0))};
  Tensor y = call.make(q.shape(), q.dtype());
  const Tensor queries = heads(q), keys = heads(k), values = heads(v);
  const std::array<OpTensor, 12> all{y,
                                     cache,
                                     tokens.arrivals,
                                     queries,
                                     keys,
                                     values,
                                     tokens.rows,
                                     tokens.positions,
                                     tokens.first_pages,
                                     tokens.pages,
                                     tokens.lone_spans,
                                     tokens.run_spans};
  call.run(attention, std::span(all).first(all.size() - (attention.has_runs ? 0 : 1)));
  return y;
}

void choose_tokens(const Tensor& choices, const Tensor& logits, const Tensor& settings,
                   const Tensor& ids, const Tensor& pages) {
  const Call call("sample", {&logits, &choices});
  call.run(op::ChooseTokens{},
           {choices, call.input(logits, call.rows_of(logits), Call::Form::adjacent_columns),
            settings, ids, pages});
}

}  // namespace troupe::detail
