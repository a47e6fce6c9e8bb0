// Generating text for many threads, from a language model that is one forward function.
#pragma once

#include <iterator>

#include <troupe/server.hpp>
#include <troupe/weights.hpp>

namespace troupe {

class LanguageModel;

namespace detail {
class ContextState;
class TokenChannel;
}  // namespace detail

/// What a language model needs to know of its tokens, [batch, length]. A server packs those of many
/// requests into one row, so only `attend` may mix them. A cheap handle.
class TokenContext {
 public:
  /// For training, where each row is one whole sequence. Only the first two axes of `x` count, and
  /// where it is.
  explicit TokenContext(const Tensor& x);
  /// For rows that a `Loader` has packed, with its `lengths`. Each sample attends only to itself.
  TokenContext(const Tensor& x, const Tensor& lengths);
  explicit TokenContext(std::shared_ptr<detail::ContextState> state) : state_(std::move(state)) {}

  /// A vector of `length` integers: each token's position in its own sequence. For packed rows,
  /// there is one for each row.
  Tensor positions() const;
  /// Causal `attention`, on [batch, length, heads, size], also to the sequence's earlier tokens.
  /// Each call of the model's has a `layer` number of its own.
  Tensor attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                std::optional<double> scale = {}, std::optional<std::int64_t> window = {}) const;
  /// Of `x` [batch, length, ...], the tokens whose logits are needed. In training that is all of
  /// them. To call it before the output layer saves a server most of that layer's work.
  Tensor needed(const Tensor& x) const;

 private:
  detail::ContextState& state() const;

  std::shared_ptr<detail::ContextState> state_;
};

/// Of one request. What is left out comes from a `LanguageModel`'s generation_config.json, or else
/// is as it says here.
struct GenerationOptions {
  /// New ones. By default, and at most, as many as fit in the server's `max_length`.
  std::optional<std::int64_t> max_tokens{};
  /// Divides the logits. 0 always takes the greatest. By default 1.
  std::optional<double> temperature{};
  /// Only so many of the greatest have a chance, or with 0, all.
  std::optional<std::int64_t> top_k{};
  /// Of those, only the fewest whose probabilities add up to this. By default 1.
  std::optional<double> top_p{};
  /// Above 1, it makes the ids less likely that the prompt or the answer already has. By default 1.
  std::optional<double> repetition_penalty{};
  /// By default, another for each request.
  std::optional<std::uint64_t> seed{};
  /// The answer ends with the first of these ids, which is its last token.
  std::optional<std::vector<std::int32_t>> stop{};
  /// For `TokenStream::log_probabilities`.
  bool log_probabilities = false;

  /// As in `RequestOptions`, but they also end a request that has started.
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  int priority = 0;
  std::stop_token cancel{};
};

/// Why an answer has ended.
enum class Ending : std::uint8_t { stop, length };

/// The new tokens of one request. They are made whether or not anybody reads them. A cheap,
/// thread-safe handle. Dropping the last one cancels the request.
class TokenStream {
 public:
  using Tokens = std::vector<std::int32_t>;

  /// Blocks for the next token, and is empty at the end. If the request has failed, it throws that
  /// after the tokens that came before.
  std::optional<std::int32_t> next() const;
  /// Ready once `next` would not block, and once `get` would not.
  Future<void> when_ready() const;
  Future<void> when_done() const;
  /// Blocks until the end, and gives all of the answer, whatever has been read.
  Tokens get() const;
  /// Calls `callback` with each token that has not been read, as `Future::then` would, and then
  /// gives what `get` does. The request goes on without the stream. If the callback throws, it
  /// ends.
  Future<Tokens> for_each(std::function<void(std::int32_t)> callback) const;

  /// Unless it ends first, the request fails with `ErrorCode::cancelled`.
  void cancel() const;
  /// Empty until the last token has been made, and after a failure.
  std::optional<Ending> ending() const;
  /// Of each token so far, by the model's own logits: with no temperature, cut or penalty. It
  /// throws unless the request has asked for them.
  std::vector<float> log_probabilities() const;

  /// For a range-based `for`, which calls `next`.
  struct Iterator {
    std::int32_t operator*() const { return token.value_or(0); }
    void operator++() { token = stream->next(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return !token; }

    const TokenStream* stream;
    std::optional<std::int32_t> token;
  };
  Iterator begin() const { return {this, next()}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class GenerationServer;
  explicit TokenStream(std::shared_ptr<detail::TokenChannel> channel);
  detail::TokenChannel& channel() const;

  std::shared_ptr<detail::TokenChannel> channel_;
};

struct GenerationServerOptions {
  /// For error messages and the metrics.
  std::string name = "generation";
  /// Of a prompt and its answer together. By default 2,048, or a `LanguageModel`'s limit if that is
  /// less.
  std::optional<std::int64_t> max_length{};
  /// Each replica's cache has room for so many tokens, which is at least `max_length`. By default,
  /// eight times that.
  std::optional<std::int64_t> cache_tokens{};
  /// The most requests in a step, and the most tokens. A longer prompt goes in pieces.
  std::int64_t max_batch = 256;
  std::int64_t step_tokens = 512;
  /// The bound on the requests that have not ended.
  std::int64_t max_requests = 8192;
  WhenFull when_full = WhenFull::block;
  /// Requests that begin alike share that part of the cache, and its work. From its own timing, a
  /// client can then tell that a prompt which it has guessed was sent before.
  bool share_prefixes = true;
  /// Keeps the weights that only products read in e4m3, which halves their memory beside bf16. The
  /// model sees and computes in its own type, as before.
  bool fp8 = false;
};

/// Any thread may call it. Each step of a replica makes one token for each of its requests, and
/// takes in pieces of new prompts. Steps run on side stream 4.
class GenerationServer {
 public:
  /// From tokens [1, length] to logits [1, length or as many as are `needed`, vocabulary]. It is
  /// called only as the server starts, to be checked and recorded.
  using Model = std::function<Tensor(const Weights& weights, const Tensor& tokens,
                                     const TokenContext& context)>;

  /// Each replica reads its weights from the files. One that is a group splits them, and its cache.
  GenerationServer(const Server::Replicas& replicas, const LanguageModel& model,
                   const GenerationServerOptions& options = {});
  /// The same with other weights, such as a trainer's. Each replica gets a copy.
  GenerationServer(const Server::Replicas& replicas, const Weights& weights,
                   const LanguageModel& model, const GenerationServerOptions& options = {});
  /// For a model of your own. The weights are copied and the model is checked as by a `Server`.
  GenerationServer(const Server::Replicas& replicas, const Weights& weights, const Model& model,
                   const GenerationServerOptions& options = {});
  GenerationServer(GenerationServer&& other) noexcept;
  GenerationServer& operator=(GenerationServer&& other) noexcept;
  /// Calls `drain`.
  ~GenerationServer();

  /// It throws if the prompt or an option is wrong, if too many requests refuse it, and if the
  /// server has stopped or lost every replica.
  [[nodiscard]] TokenStream submit(std::vector<std::int32_t> prompt,
                                   const GenerationOptions& options = {}) const;

  /// Both refuse later requests, and block until all have ended. `stop` fails them.
  void drain() const;
  void stop() const;

  std::int64_t max_length() const;
  /// A batch is a step, and a row is a token. `queued_rows` counts the requests that are not
  /// running.
  ServerStats stats() const;

 private:
  class State;
  State& state() const;
  void close(bool drains) const;

  std::unique_ptr<State> state_;
};

}  // namespace troupe
