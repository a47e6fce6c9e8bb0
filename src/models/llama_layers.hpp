// A Llama as a trainer's layers.
#pragma once

#include "models/llama.hpp"

namespace troupe::detail {

[[noreturn]] void refuse_for_model(const std::string& why);
void require_tokens(const Llama& model, const Tensor& tokens);

/// See `LanguageModel::layers`.
std::vector<DataParallel::Layer> layers_of(const std::shared_ptr<const Llama>& model);

}  // namespace troupe::detail
