// Checking a generation server's options and requests, and starting its replicas.
#include <algorithm>
#include <cmath>
#include <random>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "core/start_thread.hpp"
#include "generate/step_loop.hpp"
#include "generate/weight_storage.hpp"
#include "serve/weights.hpp"

namespace troupe {
namespace {

// Positions and the numbers of pages are i32 on the device.
constexpr std::int64_t most_tokens = std::int64_t{1} << 29;

}  // namespace

class GenerationServer::State {
 public:
  /// Gives a replica its weights. They decide which of its workers the model runs on.
  using Load = std::function<Weights(const Group&)>;

  /// `known` is null for a model of the user's.
  State(const std::vector<Group>& replicas, const Load& load, const Model& model,
        const LanguageModel* known, GenerationServerOptions options)
      : options_(std::move(options)),
        defaults_(known != nullptr ? known->generation_defaults() : GenerationOptions{}),
        default_length_(known != nullptr ? known->default_length().value_or(most_tokens)
                                         : most_tokens),
        desk(options_, replicas) {
    require(!replicas.empty(), "there are no replicas");
    require(model != nullptr, "the model is empty");
    const detail::Scheduler::Limits limits = checked_limits(known);
    for (const Group& group : replicas) {
      require(std::ssize(group.workers()) == group.size(),
              "a replica has workers in another process");
      detail::PlacedModel placed{group, load(group), model};
      if (std::ranges::none_of(placed.weights.all(),
                               [](const auto& named) { return named.second.is_on_group(); }))
        placed.group = group.workers()[0];
      const detail::ModelOutline outline = outline_of(placed, max_length, options_.name);
      if (known == nullptr && loops_.empty()) require_separate_tokens(placed, options_.name);
      vocabulary_ = outline.vocabulary;
      put_side_by_side(placed);
      require(!options_.fp8 || try_narrowing_weights(placed),
              "fp8 finds no weight to convert. That takes one of f16, bf16 or f32 which is only "
              "the right side of products, and whose values are finite and fit one scale");
      loops_.emplace_back(desk, loops_.size(), options_.name,
                          detail::StepRunner(placed, outline, limits, max_length, options_.name),
                          limits);
    }
    try {
      for (detail::StepLoop& loop : loops_)
        threads_.push_back(detail::start_thread(options_.name, [&loop] { loop.run(); }));
    } catch (...) {
      desk.close(/*drains=*/true);
      throw;
    }
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { desk.close(/*drains=*/true); }

  std::shared_ptr<detail::TokenChannel> submit(std::vector<std::int32_t> prompt,
                                               const GenerationOptions& options) {
    const std::int64_t length = std::ssize(prompt);
    require(length > 0, "the prompt is empty");
    require(length < max_length,
            "the prompt has {} tokens, which leaves no room for an answer in max_length, {}",
            length, max_length);
    require_ids(prompt, "the prompt");
    const std::int64_t most =
        chosen(options, &GenerationOptions::max_tokens, default_length_ - length);
    require(most > 0 || options.max_tokens,
            "the prompt has {} tokens, and the model's files set max_length to {}; give max_tokens",
            length, default_length_);
    require(most > 0, "max_tokens is {}; use 1 or more", most);
    if (options.stop) require_ids(*options.stop, "`stop`");
    std::vector stop = chosen(options, &GenerationOptions::stop, std::vector<std::int32_t>());
    std::ranges::sort(stop);
    const RequestOptions how{options.deadline, options.priority, options.cancel};
    require(!detail::has_deadline_of_another_clock(how), "{}", detail::another_clock);

    auto channel = std::make_shared<detail::TokenChannel>(worker(), options.log_probabilities);
    detail::TokenSequence sequence{.priority = options.priority,
                                   .tokens = std::move(prompt),
                                   .max_length = length + std::min(most, max_length - length)};
    desk.submit(
        {std::move(sequence), length, settings_for(options), std::move(stop), how, channel});
    return channel;
  }

  const Worker& worker() const { return loops_[0].group().workers()[0]; }

 private:
  template <class... Arguments>
  void require(bool holds, fmt::format_string<Arguments...> why, Arguments&&... arguments) const {
    if (holds) return;
    throw Error(ErrorCode::invalid_argument,
                options_.name + ": " + fmt::format(why, std::forward<Arguments>(arguments)...));
  }

  detail::Scheduler::Limits checked_limits(const LanguageModel* known) {
    constexpr std::int64_t page = detail::op::page_tokens, most_in_a_step = 1 << 16;
    const std::int64_t longest =
        std::min(known != nullptr ? known->max_length() : most_tokens, most_tokens);
    max_length = options_.max_length.value_or(std::min<std::int64_t>(
        {2048, longest, std::max<std::int64_t>(options_.cache_tokens.value_or(longest), 2)}));
    require(max_length >= 2 && max_length <= longest, "max_length is {}; use 2 to {}{}", max_length,
            longest, known != nullptr ? ", the model's max_position_embeddings" : "");
    const std::int64_t cache =
        options_.cache_tokens.value_or(std::min(8 * max_length, most_tokens));
    require(cache >= max_length && cache <= most_tokens,
            "cache_tokens is {}; use from max_length, {}, to {}", cache, max_length, most_tokens);
    require(options_.step_tokens > 0 && options_.step_tokens <= most_in_a_step,
            "step_tokens is {}; use 1 to {}", options_.step_tokens, most_in_a_step);
    require(options_.max_batch > 0 && options_.max_requests > 0,
            "max_batch and max_requests must be at least 1");
    const std::int64_t pages = (cache + page - 1) / page,
                       step = std::min(options_.step_tokens, pages * page);
    return {pages, page, step, std::min({options_.max_batch, step, pages}),
            options_.share_prefixes};
  }

  void require_ids(std::span<const std::int32_t> ids, const char* what) const {
    for (const std::int32_t id : ids)
      require(id >= 0 && id < vocabulary_, "{} has the id {}; use 0 to {}", what, id,
              vocabulary_ - 1);
  }

  template <class T>
  T chosen(const GenerationOptions& given, std::optional<T> GenerationOptions::* field,
           const std::type_identity_t<T>& otherwise) const {
    return (given.*field).value_or((defaults_.*field).value_or(otherwise));
  }

  detail::StepRunner::Settings settings_for(const GenerationOptions& given) const {
    // Whoever cuts the distribution means to draw from it.
    const bool means_to_draw =
        !given.temperature && (given.top_k || given.top_p) && defaults_.temperature == 0;
    const double temperature =
                     means_to_draw ? 1 : chosen(given, &GenerationOptions::temperature, 1),
                 top_p = chosen(given, &GenerationOptions::top_p, 1),
                 penalty = chosen(given, &GenerationOptions::repetition_penalty, 1);
    const std::int64_t top_k = chosen(given, &GenerationOptions::top_k, 0);
    require(temperature >= 0 && temperature <= 1e30, "the temperature is {}; use 0 or more",
            temperature);
    require(top_k >= 0, "top_k is {}; use 1 or more, or 0 for all", top_k);
    require(top_p >= 0 && top_p <= 1, "top_p is {}; use 0 to 1", top_p);
    require(penalty >= 1e-3 && penalty <= 1e3,
            "the repetition_penalty is {}; use 0.001 to 1000, where 1 is none", penalty);
    thread_local std::mt19937_64 seeds(std::random_device{}());
    const std::uint64_t seed = given.seed.value_or(seeds());
    return {.temperature = static_cast<float>(temperature),
            .top_p = static_cast<float>(top_p),
            .repetition_penalty = static_cast<float>(penalty),
            .top_k = static_cast<std::int32_t>(std::min(top_k, vocabulary_)),
            .seed_low = static_cast<std::uint32_t>(seed),
            .seed_high = static_cast<std::uint32_t>(seed >> 32),
            .wants_log_probability = given.log_probabilities ? 1 : 0};
  }

  GenerationServerOptions options_;
  GenerationOptions defaults_;
  std::int64_t default_length_, vocabulary_ = 0;

 public:
  std::int64_t max_length = 0;
  detail::RequestDesk desk;

 private:
  std::deque<detail::StepLoop> loops_;
  std::vector<std::jthread> threads_;
};

namespace {

// The weights must be as they were at one time, for all replicas.
template <class Make>
auto with_snapshot(const Weights& weights, const std::string& name, const Make& make) {
  detail::Snapshot snapshot;
  for (const auto& [key, weight] : weights.all()) snapshot.add(weight);
  auto made = make();
  snapshot.require_unchanged(name);
  return made;
}

Weights copies_for(const Group& group, const Weights& weights, const std::string& name) {
  NamedTensors named = weights.all();
  Tensors listed;
  for (const auto& [key, weight] : named) listed.push_back(weight);
  detail::require_fit(listed, group, name);
  const Tensors own = detail::copy_weights_to(listed, group, listed);
  for (std::size_t i = 0; auto& [key, weight] : named) weight = own[i++];
  return named;
}

}  // namespace

GenerationServer::GenerationServer(const Server::Replicas& replicas, const LanguageModel& model,
                                   const GenerationServerOptions& options)
    : state_(std::make_unique<State>(
          replicas, [&](const Group& group) { return model.weights(group); }, model, &model,
          options)) {}

GenerationServer::GenerationServer(const Server::Replicas& replicas, const Weights& weights,
                                   const LanguageModel& model,
                                   const GenerationServerOptions& options)
    : state_(with_snapshot(weights, options.name, [&] {
        const auto load = [&](const Group& group) { return model.weights(group, weights); };
        return std::make_unique<State>(replicas, load, model, &model, options);
      })) {}

GenerationServer::GenerationServer(const Server::Replicas& replicas, const Weights& weights,
                                   const Model& model, const GenerationServerOptions& options)
    : state_(with_snapshot(weights, options.name, [&] {
        const auto load = [&](const Group& group) {
          return copies_for(group, weights, options.name);
        };
        return std::make_unique<State>(replicas, load, model, nullptr, options);
      })) {}

GenerationServer::GenerationServer(GenerationServer&& other) noexcept = default;
GenerationServer& GenerationServer::operator=(GenerationServer&& other) noexcept {
  GenerationServer taken(std::move(other));
  std::swap(state_, taken.state_);
  return *this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): it has a worker once it has been made.
GenerationServer::~GenerationServer() {
  if (state_ && detail::is_in_forked_child(state_->worker())) std::ignore = state_.release();
}

GenerationServer::State& GenerationServer::state() const {
  if (!state_) throw Error(ErrorCode::invalid_argument, "GenerationServer: it has been moved from");
  if (detail::is_in_forked_child(state_->worker()))
    throw Error(ErrorCode::stopped, "GenerationServer: its threads did not survive fork");
  return *state_;
}

TokenStream GenerationServer::submit(std::vector<std::int32_t> prompt,
                                     const GenerationOptions& options) const {
  return TokenStream(state().submit(std::move(prompt), options));
}

void GenerationServer::close(bool drains) const {
  if (!state_ || !detail::is_in_forked_child(state_->worker())) state().desk.close(drains);
}
void GenerationServer::drain() const { close(true); }
void GenerationServer::stop() const { close(false); }
std::int64_t GenerationServer::max_length() const { return state().max_length; }
ServerStats GenerationServer::stats() const { return state().desk.stats(); }

}  // namespace troupe
