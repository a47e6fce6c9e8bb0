// The scheduler and its page table, on a made-up device. Its cache holds, for each token, a hash of
// the sequence up to there. So a page that is wrong, stale or another's shows in the next token.
#include "generate/scheduler.hpp"

#include <deque>
#include <random>
#include <set>

#include "support/fixture.hpp"

namespace troupe::test {
namespace {

using detail::Scheduler;
using detail::TokenSequence;

std::uint64_t hash_with(std::uint64_t hash, std::int32_t token) {
  return (hash + token + 1) * 0x9e3779b97f4a7c15;
}
std::int32_t token_after(std::uint64_t hash) { return static_cast<std::int32_t>(hash >> 62) % 3; }

class MadeUpReplica {
 public:
  MadeUpReplica(const Scheduler::Limits& limits, std::uint64_t seed)
      : scheduler(limits),
        limits_(limits),
        random_(seed),
        cache_(limits.pages * limits.page_tokens) {}

  // With three ids, and mostly the first, many prompts begin alike.
  void submit() {
    const std::uint64_t most = cache_.size();
    ++numbers_;
    TokenSequence& own = sequences[numbers_] = {numbers_, static_cast<int>(random_() % 3)};
    own.max_length = static_cast<std::int64_t>(2 + (random_() % (most - 1)));
    own.tokens.resize(1 + (random_() % (own.max_length - 1)));
    for (std::int32_t& token : own.tokens) token = random_() % 6 == 0 ? 1 : 0;
    scheduler.add(own);
  }

  void end(std::map<std::uint64_t, TokenSequence>::iterator own) {
    scheduler.remove(own->second);
    sequences.erase(own);
  }

  /// As the real loop does: it sends a step, and then takes the choices of the one before.
  void turn(bool fails) {
    const std::vector<Scheduler::Piece> pieces = scheduler.plan();
    ASSERT_TRUE(!pieces.empty() || !in_flight_.empty() || sequences.empty()) << "it is stuck";
    std::vector<Choice> choices = run(pieces);
    if (fails) {
      std::vector<TokenSequence*> suspects;
      suspects.reserve(pieces.size());
      for (const Scheduler::Piece& piece : pieces) suspects.push_back(piece.sequence);
      scheduler.restart(suspects);
      std::ranges::fill(cache_, 0);
      return in_flight_.clear();
    }
    for (const auto& [number, token] : std::exchange(in_flight_, std::move(choices))) {
      const auto own = sequences.find(number);
      if (own == sequences.end()) continue;
      std::uint64_t hash = 0;
      for (const std::int32_t each : own->second.tokens) hash = hash_with(hash, each);
      ASSERT_EQ(token, token_after(hash));
      scheduler.give_token(own->second, token);
      if (std::ssize(own->second.tokens) == own->second.max_length) end(own);
    }
  }

  Scheduler scheduler;
  std::map<std::uint64_t, TokenSequence> sequences;

 private:
  using Choice = std::pair<std::uint64_t, std::int32_t>;

  std::uint64_t& cached(const TokenSequence& own, std::int64_t position) {
    return cache_.at((own.pages.numbers.at(position / limits_.page_tokens) * limits_.page_tokens) +
                     (position % limits_.page_tokens));
  }

  std::vector<Choice> run(const std::vector<Scheduler::Piece>& pieces) {
    std::vector<Choice> choices;
    std::int64_t tokens = 0;
    // No other piece can count on a lone token's row until the step has ended.
    std::set<const std::uint64_t*> lone_rows;
    for (const auto& [own, first, count, earlier_choice, chooses] : pieces) {
      tokens += count;
      std::uint64_t hash = 0;
      for (std::int64_t position = 0; position < first + count; ++position) {
        const bool is_earlier = position == first && earlier_choice;
        hash = hash_with(hash, is_earlier ? in_flight_.at(earlier_choice.value_or(0)).second
                                          : own->tokens.at(position));
        std::uint64_t& row = cached(*own, position);
        if (position < first)
          EXPECT_TRUE(row == hash && !lone_rows.contains(&row)) << "at " << position;
        else
          row = hash;
        if (position == first && count == 1) lone_rows.insert(&row);
      }
      if (chooses) choices.emplace_back(own->number, token_after(hash));
    }
    EXPECT_LE(tokens, limits_.step_tokens);
    EXPECT_LE(std::ssize(pieces), limits_.step_sequences);
    return choices;
  }

  Scheduler::Limits limits_;
  std::mt19937_64 random_;
  std::vector<std::uint64_t> cache_;
  std::vector<Choice> in_flight_;
  std::uint64_t numbers_ = 0;
};

TEST(Scheduling, EverySequenceSeesOnlyItsOwnTokensAndEndsWithItsPagesFree) {
  std::uint64_t hits = 0, preemptions = 0;
  for (int seed = 0; seed < setting("TROUPE_TEST_SEEDS", 100); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](std::int64_t most) {
      return 1 + static_cast<std::int64_t>(random() % most);
    };
    const std::int64_t step_tokens = up_to(12);
    MadeUpReplica replica({1 + up_to(12), up_to(4), step_tokens, up_to(step_tokens), seed % 5 != 0},
                          seed);
    for (int turn = 0; turn < 200 || !replica.sequences.empty(); ++turn) {
      if (turn < 200 && up_to(6) == 1) replica.submit();
      if (turn < 200 && up_to(25) == 1 && !replica.sequences.empty())
        replica.end(std::next(replica.sequences.begin(), up_to(std::ssize(replica.sequences)) - 1));
      replica.turn(/*fails=*/turn < 200 && up_to(60) == 1);
      ASSERT_FALSE(HasFailure());
      ASSERT_LT(turn, 10'000);
    }
    const TokenStats stats = replica.scheduler.stats();
    EXPECT_EQ(stats.cache_tokens_in_use, 0);
    EXPECT_TRUE(seed % 5 != 0 || stats.cache_hits == 0);
    hits += stats.cache_hits;
    preemptions += stats.preemptions;
  }
  EXPECT_GT(hits, 0);
  EXPECT_GT(preemptions, 0);
}

TEST(Scheduling, AnswersGoOnBesideALongPromptAndPrioritiesGoFirst) {
  Scheduler scheduler({.pages = 100, .page_tokens = 4, .step_tokens = 8, .step_sequences = 4});
  TokenSequence answer{1, 0, {5}, 100}, prompt{2, 0, std::vector(50, 1), 100},
      urgent{3, 1, {2, 2, 2}, 100};
  scheduler.add(answer);
  scheduler.plan();
  scheduler.add(prompt);
  scheduler.add(urgent);
  const auto piece = [](const TokenSequence& own, int count) {
    return testing::FieldsAre(&own, testing::_, count, testing::_, testing::_);
  };
  EXPECT_THAT(scheduler.plan(), ElementsAre(piece(answer, 1), piece(urgent, 3), piece(prompt, 4)));
}

TEST(Scheduling, ManyShortPromptsStartALotAtATime) {
  Scheduler scheduler({.pages = 100, .page_tokens = 4, .step_tokens = 512, .step_sequences = 40});
  std::deque<TokenSequence> prompts;
  for (std::uint64_t number = 0; number < 40; ++number)
    scheduler.add(prompts.emplace_back(TokenSequence{number, 0, {1, 2}, 3}));
  for (const int count : {16, 16, 8}) EXPECT_EQ(scheduler.plan().size(), count);
}

}  // namespace
}  // namespace troupe::test
