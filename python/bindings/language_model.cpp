// The class `LanguageModel`.
#include "bindings.hpp"

namespace troupe::python {

void bind_language_model(nb::module_& module) {
  using Defaults = GenerationOptions;
  record_class<Defaults>(module, "GenerationDefaults", "What generation_config.json says.")
      .def_ro("max_tokens", &Defaults::max_tokens)
      .def_ro("temperature", &Defaults::temperature)
      .def_ro("top_k", &Defaults::top_k)
      .def_ro("top_p", &Defaults::top_p)
      .def_ro("repetition_penalty", &Defaults::repetition_penalty)
      .def_ro("stop", &Defaults::stop);

  using Self = const LanguageModel&;
  nb::class_<LanguageModel>(
      module, "LanguageModel",
      "A Llama, SmolLM2, Mistral, Qwen2 or Qwen3, from a folder of Hugging Face's.")
      .def(
          "__init__",
          [](LanguageModel* self, const std::filesystem::path& folder, std::optional<DType> type) {
            const Unlocked while_reading;
            new (self) LanguageModel(folder, type);
          },
          "folder"_a, enum_argument("dtype") = nb::none(),
          "It reads no weights yet. By default, the model has the files' type.")
      .def(
          "with_lora",
          [](Self self, std::int64_t rank, double alpha,
             const std::optional<std::vector<std::string>>& targets, std::uint64_t seed) {
            return self.with_lora({rank, alpha, targets.value_or(LoraOptions().targets), seed});
          },
          nb::kw_only(), "rank"_a = LoraOptions().rank, "alpha"_a = LoraOptions().alpha,
          optional_argument("targets"), "seed"_a = 0,
          "The same model with low-rank adapters, by default on all products of each block.")
      .def_prop_ro("dtype", &LanguageModel::dtype, "What it computes in.")
      .def_prop_ro("vocabulary", &LanguageModel::vocabulary, "The number of ids.")
      .def_prop_ro("max_length", &LanguageModel::max_length, "The most tokens of a sequence.")
      .def_prop_ro("generation_defaults", &LanguageModel::generation_defaults, nb::rv_policy::copy,
                   "For what a request leaves out.")
      .def_prop_ro("default_length", &LanguageModel::default_length,
                   "Where a request ends that has no max_tokens, or None.")
      .def(
          "weights",
          [](Self self, const GroupOrWorker& place, const std::optional<WeightsOrDict>& values) {
            return values ? self.weights(group_of(place), weights_of(*values))
                          : self.weights(group_of(place));
          },
          "group"_a, "values"_a = nb::none(), unlocked,
          "On a worker or split over a group: from the files, or copies of other values.")
      .def(
          "__call__",
          [](Self self, const WeightsOrDict& weights, const Tensor& tokens,
             const TokenContext* context) {
            return context != nullptr ? self(weights_of(weights), tokens, *context)
                                      : self(weights_of(weights), tokens);
          },
          "weights"_a, "tokens"_a, "context"_a = nb::none(), unlocked,
          "The logits of the token after each of (batch, length).")
      .def(
          "parameters",
          [](Self self, const GroupOrWorker& place) {
            const std::vector<Parameter> listed = [&] {
              const Unlocked while_reading;
              return self.parameters(group_of(place));
            }();
            nb::typed<nb::dict, std::string, Tensor> named = nb::dict();
            for (const auto& [name, initial] : listed)
              named[name.c_str()] = nb::cast(static_cast<const Tensor&>(initial));
            return named;
          },
          "group"_a, "For a trainer: the files' values, on a worker or split over a group.")
      .def("layers", &LanguageModel::layers,
           "For a trainer. A batch is [tokens] or [tokens, labels]. Each token predicts the next "
           "label, and labels of -100 do not count.")
      .def("groups", &LanguageModel::groups,
           "For a trainer. With adapters, they freeze the other weights.")
      .def(
          "splits",
          [](Self self, int workers) {
            Splits in_order;
            for (const auto& [name, split] : self.splits(workers)) in_order[name.c_str()] = split;
            return in_order;
          },
          "workers"_a, "For a trainer's `distribute`, with so many tensor_workers.")
      .def(
          "save",
          [](Self self, const std::filesystem::path& folder, const WeightsOrDict& weights) {
            self.save(folder, weights_of(weights));
          },
          "folder"_a, "weights"_a, unlocked,
          "Writes a folder that `transformers` loads, with any adapters merged.")
      .def(
          "save_adapters",
          [](Self self, const std::filesystem::path& folder, const WeightsOrDict& weights) {
            self.save_adapters(folder, weights_of(weights));
          },
          "folder"_a, "weights"_a, unlocked, "Writes a folder that `peft` loads.");
}

}  // namespace troupe::python
