// The classes `GenerationServer`, `TokenStream` and `TokenContext`.
#include "servers.hpp"

namespace troupe::python {
namespace {

using ModelOrFunction = std::variant<LanguageModel, Callable>;

// From a list, an array or a tensor of another library's.
std::vector<std::int32_t> ids_in(nb::handle values, const char* what) {
  const auto refuse = [&](const std::string& why) {
    throw Error(ErrorCode::invalid_argument, std::string("submit: ") + what + why);
  };
  if (nb::hasattr(values, "keys")) refuse(" is a mapping; give its [\"input_ids\"]");
  const nb::object array = as_array(nb::isinstance<nb::set>(values) ? nb::list(values) : values);
  if (nb::cast<bool>(nb::str("US").attr("__contains__")(array.attr("dtype").attr("kind"))))
    refuse(" is text; give the ids that the model's tokenizer makes of it");
  const auto [shape, type] = form_of(array);
  if (shape.count() == 0) return {};
  if (shape.rank() > 1 || !is_integer(type))
    refuse(" is " + std::string(to_string(type)) + to_string(shape) + "; give one list of ids");
  const HostArray wide = to_host_array(array, DType::i64);
  for (const std::int64_t id : wide.values<std::int64_t>()) {
    if (!std::in_range<std::int32_t>(id))
      refuse(" has the id " + std::to_string(id) + ", which is in no vocabulary");
  }
  return {wide.values<std::int64_t>().begin(), wide.values<std::int64_t>().end()};
}

TokenStream submit_prompt(const GenerationServer& server, const ArrayLike& prompt,
                          std::optional<std::int64_t> max_tokens, std::optional<double> temperature,
                          std::optional<std::int64_t> top_k, std::optional<double> top_p,
                          std::optional<double> repetition_penalty,
                          std::optional<std::uint64_t> seed, const std::optional<ArrayLike>& stop,
                          bool log_probabilities, std::optional<double> deadline, int priority,
                          const std::stop_source* cancel) {
  const RequestOptions how = request_options(deadline, priority, cancel);
  const GenerationOptions options{max_tokens,
                                  temperature,
                                  top_k,
                                  top_p,
                                  repetition_penalty,
                                  seed,
                                  stop ? std::optional(ids_in(*stop, "`stop`")) : std::nullopt,
                                  log_probabilities,
                                  how.deadline,
                                  how.priority,
                                  how.cancel};
  std::vector<std::int32_t> ids = ids_in(prompt, "the prompt");
  const Unlocked while_sending;
  return server.submit(std::move(ids), options);
}

std::shared_ptr<GenerationServer> make_generation_server(
    const std::vector<GroupOrWorker>& replicas, const ModelOrFunction& model,
    const std::optional<WeightsOrDict>& weights, std::string name,
    std::optional<std::int64_t> max_length, std::optional<std::int64_t> cache_tokens,
    std::int64_t max_batch, std::int64_t step_tokens, std::int64_t max_requests, WhenFull when_full,
    bool share_prefixes, bool fp8) {
  const GenerationServerOptions options{std::move(name), max_length,     cache_tokens,
                                        max_batch,       step_tokens,    max_requests,
                                        when_full,       share_prefixes, fp8};
  const auto* known = std::get_if<LanguageModel>(&model);
  if (known != nullptr && !weights)
    return start_server<GenerationServer>(replicas, *known, options);
  if (!weights) throw nb::type_error("GenerationServer: a model of your own needs `weights`");
  if (known != nullptr)
    return start_server<GenerationServer>(replicas, weights_of(*weights), *known, options);
  return start_server<GenerationServer>(
      replicas, weights_of(*weights),
      to_function<Tensor, const Weights&, const Tensor&, const TokenContext&>(
          hold(std::get<Callable>(model))),
      options);
}

void bind_token_stream(nb::module_& module) {
  nb::enum_<Ending>(module, "Ending", "Why an answer has ended.")
      .value("stop", Ending::stop)
      .value("length", Ending::length);
  const auto itself = [](nb::handle self) {
    return nb::borrow<nb::typed<nb::object, TokenStream>>(self);
  };
  nb::class_<TokenStream>(
      module, "TokenStream",
      "The new tokens of one request, for `for` or `async for`. Dropping it cancels the request.")
      .def("__iter__", itself)
      .def("__aiter__", itself)
      .def("__next__",
           [](const TokenStream& self) {
             await(self.when_ready());
             const Unlocked if_another_thread_reads_it;
             const std::optional<std::int32_t> token = self.next();
             if (!token) throw nb::stop_iteration();
             return *token;
           })
      .def(
          "__anext__",
          [](nb::handle self) {
            return nb::module_::import_("troupe._awaiting").attr("next_token")(self);
          },
          nb::sig("def __anext__(self) -> collections.abc.Awaitable[int]"))
      .def("when_ready", &TokenStream::when_ready, "Ready once `next` would not wait.")
      .def("when_done", &TokenStream::when_done, "Ready once `get` would not wait.")
      .def(
          "get",
          [](const TokenStream& self) {
            await(self.when_done());
            return self.get();
          },
          "Waits for the end, and returns all of the answer, whatever has been read.")
      .def(
          "for_each", &TokenStream::for_each, "callback"_a, unlocked,
          "Calls it with each token that has not been read, on the runtime's thread for callbacks. "
          "The request goes on without the stream.")
      .def("cancel", &TokenStream::cancel, "Unless it ends first, the request fails.")
      .def_prop_ro("ending", &TokenStream::ending,
                   "None until the last token, and after a failure.")
      .def("log_probabilities", &TokenStream::log_probabilities,
           "Of each token so far, with no temperature, cut or penalty.");
}

}  // namespace

void bind_generation(nb::module_& module) {
  bind_token_stream(module);
  nb::class_<TokenContext>(module, "TokenContext",
                           "What a language model needs to know of its tokens, (batch, length).")
      .def(nb::init<const Tensor&>(), "x"_a, "For training, where each row is one whole sequence.")
      .def(nb::init<const Tensor&, const Tensor&>(), "x"_a, "lengths"_a,
           "For rows that a Loader has packed.")
      .def_prop_ro(
          "positions",
          [](const TokenContext& self) {
            const Unlocked while_sending;
            return self.positions();
          },
          "A vector, with each token's position in its own sequence.")
      .def("attend", &TokenContext::attend, "layer"_a, "q"_a, "k"_a, "v"_a, nb::kw_only(),
           "scale"_a = nb::none(), "window"_a = nb::none(), unlocked,
           "Causal attention on (batch, length, heads, size), also to earlier tokens.")
      .def("needed", &TokenContext::needed, "x"_a, unlocked,
           "Of (batch, length, ...), the tokens whose logits are needed.");
  bind_language_model(module);

  const GenerationServerOptions usual;
  nb::class_<GenerationServer> server(module, "GenerationServer",
                                      "Generates tokens for any thread's requests.");
  server
      .def(nb::new_(&make_generation_server), "replicas"_a, "model"_a, nb::kw_only(),
           "weights"_a = nb::none(), "name"_a = usual.name, "max_length"_a = nb::none(),
           "cache_tokens"_a = nb::none(), "max_batch"_a = usual.max_batch,
           "step_tokens"_a = usual.step_tokens, "max_requests"_a = usual.max_requests,
           enum_argument("when_full") = usual.when_full, "share_prefixes"_a = usual.share_prefixes,
           "fp8"_a = usual.fp8,
           "`model` is a LanguageModel, or `model(weights, tokens, context)` returns logits.")
      .def("submit", submit_prompt, "prompt"_a, nb::kw_only(), "max_tokens"_a = nb::none(),
           "temperature"_a = nb::none(), "top_k"_a = nb::none(), "top_p"_a = nb::none(),
           "repetition_penalty"_a = nb::none(), "seed"_a = nb::none(), "stop"_a = nb::none(),
           "log_probabilities"_a = false, "deadline"_a = nb::none(), "priority"_a = 0,
           "cancel"_a = nb::none(),
           "Takes token ids. What is left out comes from generation_config.json. The deadline is a "
           "time of `time.monotonic`.")
      .def_prop_ro("max_length", &GenerationServer::max_length,
                   "Of a prompt and its answer together.");
  bind_ending(server, "The same, but it fails them.");
}

}  // namespace troupe::python
