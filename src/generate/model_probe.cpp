// Here `attend` keeps each token to itself. The model is then one of separate rows.
#include "generate/model_probe.hpp"

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "generate/context.hpp"

namespace troupe::detail {

Tensor logits_of_rows(const PlacedModel& model, const Tensor& tokens, const Tensor& positions,
                      ModelOutline& outline) {
  const auto attend = [&](std::int64_t layer, std::size_t member, const Tensor& q, const Tensor& k,
                          const Tensor& v, const AttendOptions& /*options*/) {
    outline.keys[{layer, member}] = {q.size(2), k.size(2), k.size(3), k.dtype()};
    return q + mean(k + v, keep(2));
  };
  return call_packed(
      model.forward, model.weights,
      {replicate(tokens, model.group), replicate(positions, model.group), {}, attend});
}

ModelOutline outline_of(const PlacedModel& model, std::int64_t max_length,
                        const std::string& name) {
  const PrivateFailures thrown_here;
  const Worker first = model.group.workers()[0];
  ModelOutline outline;
  const Tensor logits = logits_of_rows(model, first.zeros({1}, DType::i32),
                                       first.full({1}, max_length - 1, DType::i32), outline);
  outline.vocabulary = logits.size(1);
  try {
    when_ready(logits.parts()).get();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_index) throw;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: max_length is {}, but the model fails at the last position ({}); "
                            "lower it",
                            name, max_length, error.what()));
  }
  return outline;
}

void require_separate_tokens(const PlacedModel& model, const std::string& name) {
  ModelOutline outline;
  const auto of_rows = [&](const Tensors& /*weights*/, const Tensors& inputs) {
    return Tensors{logits_of_rows(model, inputs[0], inputs[1], outline)};
  };
  try {
    const Server checked({model.group}, {{.dtype = DType::i32}, {.dtype = DType::i32}}, {}, of_rows,
                         {.name = name, .max_batch = 4});
  } catch (const Error& error) {
    const std::string_view text = error.what();
    if (text.find("request depends on") == std::string_view::npos) throw;
    throw Error(error.code(),
                fmt::format("{}; mix tokens only through the context's `attend`, and take their "
                            "positions from it",
                            text.substr(0, text.rfind(';'))));
  }
}

}  // namespace troupe::detail
