// Generation through the server, with random weights in bf16, beside the limits of the card: all
// parts, or those that the arguments name. With --small, one small model stands for all, which is
// enough to try it on the host. generation.py, torch_generation.py and torch_batching.py have the
// peers.
#include <random>
#include <set>
#include <thread>

#include <fmt/core.h>

#include "measure.hpp"
#include "random_llama.hpp"

namespace {

using namespace troupe;
using bench::Clock;
using bench::RandomLlama;
using Ids = TokenStream::Tokens;

constexpr std::int64_t cached = 512, timed_tokens = 64, long_prompt = 8192;

Ids some_ids(std::int64_t count, std::uint64_t seed) {
  std::mt19937 random(seed);
  Ids ids(count);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % 1000);
  return ids;
}

// The median time of work that is waited for.
double median_seconds(const Worker& worker, const std::function<void()>& work) {
  bench::Samples seconds;
  for (int round = 0; round < 5; ++round) {
    seconds.add(bench::seconds_of([&] {
      work();
      worker.synchronize();
    }));
  }
  return seconds.median();
}

struct CardLimits {
  CardLimits(const Worker& worker, bool is_small) {
    const std::int64_t side = is_small ? 256 : 8192;
    const Tensor from = worker.random({8, side, side}, Normal{}, DType::bf16), to = clone(from);
    // As a copy both reads and writes them.
    bytes = 4.0 * static_cast<double>(from.count()) /
            median_seconds(worker,
                           [&] {
                             for (int i = 0; i < 10; ++i) copy_(to, from);
                           }) *
            10;
    products =
        8 * std::pow(side, 3) / median_seconds(worker, [&] { matmul(from, from, into(to)); });
  }

  /// In a second: bytes that a copy moves, and multiplications of a large product.
  double bytes, products;
};

// An answer's log probabilities, beside the whole sequence's with no cache. Those of unrelated
// logits would be about 2 apart.
void check_answer(const GenerationServer& server, const RandomLlama& llama,
                  double tolerance = 0.25) {
  constexpr std::int64_t asked = 700, answered = 32;
  Ids ids = some_ids(asked, 0);
  const TokenStream stream =
      server.submit(ids, {.max_tokens = answered, .seed = 0, .log_probabilities = true});
  const Ids answer = stream.get();
  ids.insert(ids.end(), answer.begin(), answer.end());
  const Tensor logits = llama.model(llama.weights, llama.worker.upload(ids, {1, std::ssize(ids)}));
  const Tensor losses =
      cross_entropy(
          cast(slice(select(logits, 0, 0), 0, asked - 1, asked + answered - 1), DType::f32),
          llama.worker.upload(answer, {answered}))
          .loss;
  const Tensor given = llama.worker.upload(stream.log_probabilities(), {answered});
  const float gap = mean(abs(given + losses)).item<float>().get();
  bench::require(gap < tolerance,
                 fmt::format("{}'s log probabilities are off by {}", llama.name, gap));
}

void measure_decoding(const RandomLlama& llama, std::int64_t clients, const CardLimits& card,
                      bool fp8 = false) {
  const GenerationServer server({llama.worker}, llama.weights, llama.model,
                                {.max_length = 1024, .cache_tokens = 1024 * clients, .fp8 = fp8});
  check_answer(server, llama, fp8 ? 1 : 0.25);
  bench::Samples seconds;
  for (int round = 0; round < 5; ++round) {
    // One prompt goes in each step, so all are answering once the last has begun.
    std::vector<TokenStream> streams;
    streams.reserve(clients);
    for (std::int64_t client = 0; client < clients; ++client)
      streams.push_back(
          server.submit(some_ids(cached - (timed_tokens / 2), (round * clients) + client + 1)));
    streams.back().next();
    seconds.add(bench::seconds_of([&] {
      for (int token = 0; token < timed_tokens; ++token) streams.back().next();
    }));
  }
  const std::string workload = fmt::format("decoding {}, {} clients", llama.name, clients);
  const double bytes =
      llama.weight_bytes() + (llama.token_bytes() * static_cast<double>(clients * cached));
  bench::report(workload, fp8 ? "troupe fp8" : "troupe", "us a step", seconds, 1e6 / timed_tokens);
  if (fp8) return;
  bench::report_one(workload, "its bytes, copied", "us a step", 1e6 * bytes / card.bytes);
  if (llama.name == "smol135m") llama.print_case(workload, {{cached, 1}});
}

// Each thread reads its tokens one by one, as they come.
void measure_threads(const RandomLlama& llama, std::int64_t threads, std::int64_t answer) {
  constexpr std::int64_t prompt = 128;
  const GenerationServer server({llama.worker}, llama.weights, llama.model,
                                {.max_length = 1024, .cache_tokens = 1024 * threads});
  bench::Samples rates;
  for (int round = 0; round < 5; ++round) {
    std::atomic<std::int64_t> tokens = 0;
    const double seconds = bench::seconds_of([&] {
      std::vector<std::jthread> clients(threads);
      for (std::int64_t seed = round * threads; std::jthread & client : clients) {
        client = std::jthread([&, ids = some_ids(prompt, ++seed)] {
          const TokenStream stream = server.submit(ids, {.max_tokens = answer});
          while (stream.next()) ++tokens;
        });
      }
    });
    bench::require(tokens == threads * answer, "the number of tokens");
    rates.add(static_cast<double>(tokens) / seconds);
  }
  const std::string workload = fmt::format("generating for {} threads", threads);
  bench::report(workload, "from C++", "tokens a second", rates, 1);
  llama.print_case(workload, {static_cast<std::size_t>(threads), {prompt, answer}});
}

void measure_offline(const RandomLlama& llama, std::int64_t requests, const CardLimits& card) {
  std::mt19937 random(1);
  std::uniform_int_distribution<std::int64_t> length(100, 1024);
  std::vector<std::pair<Ids, std::int64_t>> work;
  std::vector<std::array<std::int64_t, 2>> lengths;
  double products = 0, bytes = 0;
  std::int64_t steps = 0;
  for (std::int64_t i = 0; i < requests; ++i) {
    const std::int64_t prompt = length(random), answer = length(random);
    work.emplace_back(some_ids(prompt, i + 1), answer);
    lengths.push_back({prompt, answer});
    products += llama.products_for_prompt(static_cast<double>(prompt));
    bytes += llama.token_bytes() * static_cast<double>(answer * ((2 * prompt) + answer)) / 2;
    steps = std::max(steps, answer);
  }
  bytes += llama.weight_bytes() * static_cast<double>(steps);
  const GenerationServer server(
      {llama.worker}, llama.weights, llama.model,
      {.max_length = 2048, .cache_tokens = 1400 * requests, .step_tokens = 2048});
  check_answer(server, llama);
  const double seconds = bench::seconds_of([&] {
    std::vector<TokenStream> streams;
    streams.reserve(work.size());
    for (const auto& [prompt, answer] : work)
      streams.push_back(server.submit(prompt, {.max_tokens = answer}));
    for (std::size_t i = 0; i < work.size(); ++i)
      bench::require(std::ssize(streams[i].get()) == work[i].second, "an answer's length");
  });
  bench::report_one("offline", "troupe", "s", seconds);
  bench::report_one("offline", "its limit", "s", (products / card.products) + (bytes / card.bytes));
  llama.print_case("offline", lengths);
}

void measure_long_prompts(const RandomLlama& llama, std::int64_t length) {
  const GenerationServer server({llama.worker}, llama.weights, llama.model,
                                {.max_length = 2 * length, .cache_tokens = 4 * length});
  const auto first_token = [&](const Ids& prompt) {
    return bench::seconds_of([&] { server.submit(prompt, {.max_tokens = 1}).get(); });
  };
  bench::Samples usual, longest, first, cold, shared;
  for (int round = 1; round <= 5; ++round) {
    const Ids prefix = some_ids((length / 2) + 1, 100 + round);
    cold.add(first_token(prefix));
    shared.add(first_token(prefix));

    const TokenStream client = server.submit(some_ids(length / 16, 200 + round));
    const auto gap = [&] { return bench::seconds_of([&] { client.next(); }); };
    client.next();
    for (int token = 0; token < 20; ++token) usual.add(gap());
    double most = 0;
    const Clock::time_point start = Clock::now();
    const TokenStream other = server.submit(some_ids(length, round), {.max_tokens = 1});
    const std::jthread reader([&] {
      other.get();
      first.add(std::chrono::duration<double>(Clock::now() - start).count());
    });
    while (!other.when_done().ready()) most = std::max(most, gap());
    longest.add(most);
  }
  const Tensor tokens = llama.worker.upload(some_ids(length, 1), {1, length});
  Tensor kept;
  const Program pass = record([&] { kept = llama.without_head(tokens); });
  bench::report("a client's gap", "beside a long prompt", "ms", longest, 1e3);
  bench::report("a client's gap", "usual", "ms", usual, 1e3);
  bench::report("a long prompt", "to its first token", "ms", first, 1e3);
  bench::report_one("a long prompt", "one pass", "ms",
                    1e3 * median_seconds(llama.worker, [&] { pass.run(); }));
  bench::report("first token", "after a shared prefix", "ms", shared, 1e3);
  bench::report("first token", "cold", "ms", cold, 1e3);
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run([&] {
    std::set<std::string> parts(argv + 1, argv + argc);
    const bool is_small = parts.erase("--small") != 0;
    const auto wants = [&](const char* part) { return parts.empty() || parts.contains(part); };
    const Runtime runtime({.workers = 1, .compile = Compilation::at_once});
    const CardLimits card(runtime.worker(0), is_small);
    const auto llama = [&](const char* name, const RandomLlama::Sizes& sizes) {
      return RandomLlama(name, is_small ? RandomLlama::Sizes{1, 32, 2, 1, 16, 64, 1000} : sizes,
                         runtime.worker(0));
    };
    const RandomLlama llama1b = llama("llama1b", {16, 2048, 32, 8, 64, 8192, 128'256});
    if (wants("decoding")) {
      const RandomLlama llama8b = llama("llama8b", {32, 4096, 32, 8, 128, 14'336, 128'256, false});
      for (const bool fp8 : {false, true}) {
        for (const std::int64_t clients : {1, is_small ? 2 : 64})
          measure_decoding(llama1b, clients, card, fp8);
        measure_decoding(llama8b, 1, card, fp8);
      }
      measure_decoding(llama("smol135m", {30, 576, 9, 3, 64, 1536, 49'152}), 1, card);
    }
    if (wants("prompts")) measure_long_prompts(llama1b, is_small ? 1024 : long_prompt);
    if (wants("threads")) measure_threads(llama1b, is_small ? 4 : 64, is_small ? 16 : 512);
    if (wants("offline"))
      measure_offline(llama("qwen06b", {28, 1024, 16, 8, 128, 3072, 151'936, true, true}),
                      is_small ? 4 : 256, card);
  });
}
