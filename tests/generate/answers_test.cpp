// What a generation server answers.
#include <cmath>
#include <numeric>
#include <set>

#include "support/small_llama.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Answers);

TokenStats token_stats(const GenerationServer& server) {
  return server.stats().tokens.value_or(TokenStats{});
}

// They share up to 33 tokens.
std::vector<Ids> overlapping_prompts() {
  std::vector<Ids> prompts;
  for (const int shared : {33, 0, 16, 17, 32}) {
    Ids& own = prompts.emplace_back();
    for (int i = 0; i < shared; ++i) own.push_back(i * 7 % 61);
    own.push_back(shared + 1);
  }
  return prompts;
}

TEST_P(Answers, AreThoseOfTheWholeSequenceInPiecesPreemptedSharedAndSplit) {
  const SmallLlama llama;
  const LanguageModel model = llama.open();
  const Group world = start({.workers = 4, .simulated_gpus = 4}).world();
  const std::vector<Ids> prompts = overlapping_prompts();
  std::vector<Ids> wanted;
  wanted.reserve(prompts.size());
  for (const Ids& prompt : prompts) wanted.push_back(greedy_answer(model, worker(), prompt, 20));
  const auto check = [&](const Group& replica, std::int64_t step_tokens) {
    const GenerationServer server(
        {replica}, model, {.max_length = 60, .cache_tokens = 80, .step_tokens = step_tokens});
    std::vector<TokenStream> streams;
    streams.reserve(prompts.size());
    for (const Ids& prompt : prompts) streams.push_back(server.submit(prompt, {.max_tokens = 20}));
    for (std::size_t i = 0; i < streams.size(); ++i) EXPECT_EQ(streams[i].get(), wanted[i]) << i;
    EXPECT_EQ(token_stats(server).generated_tokens, 100);
    server.submit(prompts[0], {.max_tokens = 1}).get();
    const std::uint64_t hits = token_stats(server).cache_hits;
    EXPECT_EQ(server.submit(prompts[0], {.max_tokens = 20}).get(), wanted[0]);
    EXPECT_EQ(token_stats(server).cache_hits, hits + 32);
    EXPECT_EQ(token_stats(server).cache_tokens_in_use, 0);
  };
  check(worker(), 1);
  check(worker(1), 40);
  check(world.subgroup({2, 1}), 5);
  check(world, 4);
}

TEST_P(Answers, NeedNoMoreCacheThanTheLongestAndEndWithItsLastPosition) {
  const SmallLlama llama;
  const GenerationServer server({start({.workers = 1, .check = Checking{}}).worker(0)},
                                llama.open(),
                                {.max_length = 33, .cache_tokens = 33, .step_tokens = 4});
  const std::array wanted{greedy_answer(llama.open(), worker(), {1}, 32),
                          greedy_answer(llama.open(), worker(), {2}, 32)};
  // The second is preempted, unless it comes so late that the first is nearly done.
  EXPECT_TRUE(eventually([&] {
    const std::array streams{server.submit({1}), server.submit({2}, {.max_tokens = 1000})};
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(streams.at(i).get(), wanted.at(i));
      EXPECT_EQ(streams.at(i).ending(), Ending::length);
    }
    return token_stats(server).preemptions > 0;
  }));
}

TEST_P(Answers, AreRightWhereTheValuesAreAlsoTheTurnedOrNormalisedKeys) {
  const Weights weights(NamedTensors{{"table", worker().random({20, 16}, Normal{})},
                                     {"gain", worker().random({8}, Normal{})}});
  for (const int way : {0, 1, 2, 3}) {
    const auto model = [way](const Weights& w, const Tensor& tokens, const TokenContext& context) {
      const Tensor x = reshape(gather_rows(w["table"], tokens), {1, -1, 2, 8});
      const auto prepared = [&](const Tensor& heads) {
        return way % 2 == 0 ? rotary(heads, context.positions()) : rms_norm(heads, w["gain"]);
      };
      const Tensor k = prepared(x), y = context.attend(0, way < 2 ? prepared(x * 2) : k, k, k);
      return linear(reshape(y, {1, -1, 16}), w["table"]);
    };
    const Ids prompt{3, 7, 1, 9};
    const Tensor tokens = worker().upload(prompt, {1, 4});
    const Tensor all = log_softmax(model(weights, tokens, TokenContext(tokens)));
    const GenerationServer server({worker()}, weights, model, {.max_length = 16});
    const TokenStream stream =
        server.submit(prompt, {.max_tokens = 1, .temperature = 0, .log_probabilities = true});
    stream.get();
    EXPECT_NEAR(stream.log_probabilities()[0], floats(max(all, -1))[3], 1e-4) << way;
  }
}

// Its kernels overlap, as a real model's do. All layers have the same weights.
Tensor crowd_logits(const Weights& w, const Tensor& tokens, const TokenContext& context) {
  Tensor x = gather_rows(w["table"], tokens);
  for (int layer = 0; layer < 3; ++layer) {
    Tensor y = rms_norm(x, w["gain"]);
    const auto heads = [&](const char* name) {
      return reshape(linear(y, w[name]), {1, x.size(1), -1, 64});
    };
    const Tensor q = heads("q"), k = heads("k"), v = heads("v");
    y = context.attend(layer, rotary(q, context.positions()), rotary(k, context.positions()), v);
    x = x + linear(reshape(y, x.shape()), w["out"]);
    y = rms_norm(x, w["gain"]);
    x = x + linear(silu(linear(y, w["q"])) * linear(y, w["out"]), w["out"]);
  }
  return linear(rms_norm(context.needed(x), w["gain"]), w["head"]);
}

TEST_P(Answers, OfACrowdInBf16AreAsLikelyAsTheWholeSequenceSays) {
  if (!on_cuda()) GTEST_SKIP() << "it is for the GPU's kernels";
  NamedTensors narrow{{"gain", worker().random({512}, Normal{1, 0.1}, DType::bf16)},
                      {"table", worker().random({99, 512}, Normal{}, DType::bf16)}},
      wide;
  for (const auto& [name, rows] :
       {std::pair("q", 512), {"k", 128}, {"v", 128}, {"out", 512}, {"head", 99}})
    narrow[name] = worker().random({rows, 512}, Normal{0, 0.05}, DType::bf16);
  for (const auto& [name, weight] : narrow) wide[name] = cast(weight, DType::f32);
  const GenerationServer server({worker()}, narrow, crowd_logits,
                                {.max_length = 2048, .cache_tokens = 32'768});
  std::vector<std::pair<Ids, TokenStream>> requests;
  for (int i = 0; i < 80; ++i) {
    Ids prompt(i % 20 == 0 ? 1010 + (10 * i) : 1 + (i * 37 % 200));
    for (int at = 0; at < std::ssize(prompt); ++at) prompt[at] = ((at * at) + (i % 3)) % 99;
    requests.emplace_back(
        prompt,
        server.submit(prompt, {.max_tokens = 100 - i, .seed = i, .log_probabilities = true}));
  }
  for (auto& [ids, stream] : requests) {
    const Ids answer = stream.get();
    ids.insert(ids.end(), answer.begin(), answer.end() - 1);
    const std::int64_t length = std::ssize(ids), count = std::ssize(answer);
    const Tensor tokens = worker().upload(ids, {1, length});
    const Tensor logits = select(crowd_logits(wide, tokens, TokenContext(tokens)), 0, 0);
    const Tensor losses =
        cross_entropy(slice(logits, 0, length - count, length), worker().upload(answer, {count}))
            .loss;
    EXPECT_THAT(floats(losses + worker().upload(stream.log_probabilities(), {count})),
                testing::Each(testing::FloatNear(0, 0.1F)))
        << length;
  }
}

TEST_P(Answers, OfASeedDependOnNoOtherRequest) {
  const SmallLlama llama;
  const GenerationServer server(runtime().workers(), llama.open(),
                                {.max_length = 48, .cache_tokens = 64, .step_tokens = 6});
  const auto ask = [&](std::optional<std::uint64_t> seed) {
    return server.submit({3, 4},
                         {.max_tokens = 40, .top_p = 0.9, .repetition_penalty = 1.2, .seed = seed});
  };
  const Ids alone = ask(7).get();
  const std::array crowd{ask(8), ask({}), ask({}), ask((1ULL << 32) + 7), ask(7), ask(7)};
  std::set<Ids> different;
  for (const TokenStream& each : crowd) different.insert(each.get());
  EXPECT_EQ(different.size(), 5);
  EXPECT_EQ(crowd[4].get(), alone);
  EXPECT_EQ(crowd[5].get(), alone);
}

TEST_P(Answers, AreDrawnFromWhatTheTemperatureAndTheCutsLeave) {
  const std::vector<float> chances{0.1, 0.4, 0, 0.05, 0.25, 0.2};
  const auto model = [](const Weights& w, const Tensor& tokens, const TokenContext& /*context*/) {
    return broadcast_to(w["logits"], {1, tokens.size(1), 6});
  };
  const GenerationServer server({worker()},
                                NamedTensors{{"logits", log(vector_on(worker(), chances)) + 9}},
                                model, {.max_length = 101, .step_tokens = 16});
  const auto expect_shares = [&](GenerationOptions options, const std::vector<float>& weights) {
    std::vector<TokenStream> streams;
    for (options.seed = 0; streams.size() < 16; options.seed = streams.size())
      streams.push_back(server.submit({0}, options));
    std::vector<double> counts(6);
    for (const TokenStream& stream : streams) {
      for (const std::int32_t token : stream) ++counts[token];
    }
    for (int id = 0; id < 6; ++id) {
      const double mean = 1600 * weights[id] / std::reduce(weights.begin(), weights.end());
      EXPECT_NEAR(counts[id], mean, 4 * std::sqrt(mean)) << id;
    }
  };
  expect_shares({}, chances);
  expect_shares({.temperature = 0.5}, {0.01, 0.16, 0, 0.0025, 0.0625, 0.04});
  expect_shares({.top_k = 4}, {0.1, 0.4, 0, 0, 0.25, 0.2});
  expect_shares({.top_p = 0.7}, {0, 0.4, 0, 0, 0.25, 0.2});
  expect_shares({.top_k = 3, .top_p = 0.7}, {0, 0.4, 0, 0, 0.25, 0});
  expect_shares({.top_p = 0}, {0, 1, 0, 0, 0, 0});
  expect_shares({.temperature = 1e-40}, {0, 1, 0, 0, 0, 0});

  const TokenStream stream = server.submit(
      {1}, {.temperature = 0, .repetition_penalty = 2, .stop = Ids{3}, .log_probabilities = true});
  EXPECT_THAT(stream.get(), ElementsAre(4, 5, 0, 3));
  EXPECT_EQ(stream.ending(), Ending::stop);
  EXPECT_NEAR(stream.log_probabilities()[3], std::log(0.05), 1e-5);
}

TEST_P(Answers, TakeTheirDefaultsFromTheFolder) {
  const SmallLlama llama;
  const Ids greedy = greedy_answer(llama.open(), worker(), {5}, 6);
  const auto answer = [&](const std::string& settings, const GenerationOptions& options) {
    write_file(llama.folder / "generation_config.json", "{" + settings + "}");
    const GenerationServer server({worker()}, llama.open(), {.step_tokens = 1});
    return server.submit({5}, options).get();
  };
  const std::string stop = R"("eos_token_id": [)" + std::to_string(greedy[0]) + "]";
  EXPECT_EQ(answer(stop, {}), Ids{greedy[0]});
  EXPECT_EQ(answer(stop + R"(, "max_new_tokens": 6)", {.stop = Ids{}}), greedy);
  EXPECT_EQ(answer(R"("max_length": 7, "do_sample": true, "top_k": 1)", {}), greedy);
  EXPECT_NE(answer(R"("max_length": 7, "do_sample": true, "temperature": 9)", {.seed = 1}), greedy);
}

}  // namespace
}  // namespace troupe::test
