// From layer to layer go the activations, the labels, and for packed rows, the lengths.
#include "models/llama_layers.hpp"

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

TokenContext context_of(const Tensors& flowing) {
  return flowing.size() > 2 ? TokenContext(flowing[0], flowing[2]) : TokenContext(flowing[0]);
}

Tensor checked_labels(const Tensor& tokens, const Tensor& given) {
  if (is_floating(given.dtype())) refuse_for_model("the labels are floats, but must be integers");
  const Tensor labels = cast(given, DType::i64);
  const Tensor is_mask = logical_and(all(logical_or(labels == 0, labels == 1)),
                                     any(labels != cast(tokens, DType::i64)));
  return labels + zero_unless(is_mask,
                              "LanguageModel: the labels are all 0 or 1, as an attention mask is; "
                              "give a mask the type bool. The check for that");
}

Tensor without_padding(const Tensor& labels, const Tensor& mask) {
  const std::int64_t length = mask.size(1);
  const Tensor has_gap =
      any(logical_and(logical_not(slice(mask, 1, 0, length - 1)), slice(mask, 1, 1, length)));
  return where(mask, cast(labels, DType::i64), Llama::ignored_label) +
         zero_unless(has_gap,
                     "LanguageModel: the mask has padding before a token; put padding last, and to "
                     "leave a token out of the loss, "
                     "give it the label -100. The check for that");
}

// The tokens that predict one, the label after each, and any lengths.
Tensors inputs_and_labels(const Llama& model, const Tensors& shard) {
  const Tensor& tokens = shard[0];
  const auto mask = std::ranges::find(shard, DType::boolean, &Tensor::dtype);
  const auto others = mask == shard.end() ? mask : mask + 1;
  if (mask == shard.begin() || mask - shard.begin() > 2 || shard.end() - others > 1 ||
      tokens.rank() != 2 || tokens.size(1) < 2 ||
      std::any_of(shard.begin(), others,
                  [&](const Tensor& each) { return each.shape() != tokens.shape(); }))
    refuse_for_model(
        "a batch is tokens of [rows, 2 or more], perhaps labels of the same shape, and perhaps a "
        "Loader's boolean mask and lengths; it needs no attention mask if padding comes last, with "
        "labels of -100");
  Tensor labels = mask - shard.begin() == 2 ? checked_labels(tokens, shard[1]) : tokens;
  if (mask != shard.end()) labels = without_padding(labels, *mask);
  const std::int64_t length = tokens.size(1);
  Tensors flowing{slice(tokens, 1, 0, length - 1), slice(labels, 1, 1, length)};
  if (others != shard.end()) {
    // No token predicts the first of another sample, and so the last of a row predicts nothing.
    const Tensor is_first = TokenContext(tokens, *others).positions() == 0;
    flowing = {tokens, roll(where(is_first, Llama::ignored_label, labels), {-1}, {1}), *others};
  }
  require_tokens(model, flowing[0]);
  return flowing;
}

}  // namespace

void refuse_for_model(const std::string& why) {
  throw Error(ErrorCode::invalid_argument, "LanguageModel: " + why);
}

void require_tokens(const Llama& model, const Tensor& tokens) {
  if (tokens.rank() != 2 || is_floating(tokens.dtype()))
    refuse_for_model(fmt::format("the tokens are {}{}, but must be integers of [batch, length]",
                                 to_string(tokens.dtype()), to_string(tokens.shape())));
  if (tokens.size(1) > model.max_length)
    refuse_for_model(fmt::format("a sequence has {} tokens, but max_position_embeddings is {}",
                                 tokens.size(1), model.max_length));
}

std::vector<DataParallel::Layer> layers_of(const std::shared_ptr<const Llama>& model) {
  std::vector<DataParallel::Layer> all;
  all.push_back({{Llama::table}, [model](const Weights& w, const Tensors& shard) {
                   Tensors flowing = inputs_and_labels(*model, shard);
                   flowing[0] = model->embedded(model->as_trained(w), flowing[0]);
                   return flowing;
                 }});
  for (std::int64_t layer = 0; layer < model->layers; ++layer) {
    all.push_back({{Llama::block_name(layer) + "*"}, [=](const Weights& w, Tensors flowing) {
                     const TokenContext context = context_of(flowing);
                     flowing[0] =
                         model->block(model->as_trained(w), layer, flowing[0], context,
                                      context.positions(), model->frequencies(flowing[0].group()));
                     return flowing;
                   }});
  }
  all.push_back(
      {{"model.norm.*", model->output_weight()}, [model](const Weights& w, const Tensors& in) {
         return Tensors{model->losses(model->as_trained(w), in[0], in[1])};
       }});
  return all;
}

}  // namespace troupe::detail
