// Which tokens of which requests each step of a replica takes. Plain logic, with no threads.
#pragma once

#include <set>

#include <troupe/server.hpp>

#include "generate/page_table.hpp"

namespace troupe::detail {

struct TokenSequence {
  /// With those that steps in flight will choose.
  std::int64_t length() const { return std::ssize(tokens) + unknown; }

  /// In the order of arrival.
  std::uint64_t number = 0;
  int priority = 0;
  /// The prompt, and the answer so far.
  std::vector<std::int32_t> tokens{};
  std::int64_t max_length = 0;

  // The rest is the scheduler's.

  PageTable::Pages pages{};
  /// Its tokens that have been in a step since it last got its pages.
  std::int64_t cached = 0;
  int unknown = 0;
  /// Of the last step's choices, the one that is its latest token.
  int choice = 0;
  bool has_started = false;
  /// It was in a step that failed, and has not been given a token since.
  bool is_suspect = false;
};

/// A sequence *runs* while it holds pages, and otherwise *waits*. A step may be planned while the
/// one before is in flight, but no further ahead.
class Scheduler {
 public:
  struct Limits {
    /// The most prompts of a step. Attention starts blocks for that many, whether or not they come.
    std::int64_t step_prompts() const { return std::max<std::int64_t>(step_tokens / 32, 16); }

    std::int64_t pages, page_tokens, step_tokens, step_sequences;
    bool shares_prefixes = true;
  };
  /// The tokens of one sequence in a step.
  struct Piece {
    TokenSequence* sequence;
    std::int64_t first, count;
    /// If its one token is not known yet: which choice of the step before that is.
    std::optional<int> earlier_choice;
    /// It ends the sequence so far, so it makes the step's next choice.
    bool chooses;
  };

  explicit Scheduler(const Limits& limits)
      : limits_(limits), pages_(limits.pages, limits.page_tokens) {}

  /// It fits in the cache alone, and stays where it is until it is removed.
  void add(TokenSequence& sequence) { waiting_.insert(&sequence); }
  void remove(TokenSequence& sequence);
  /// Empty if all must wait for the step in flight.
  std::vector<Piece> plan();
  /// For each piece that chooses, in order, unless its sequence has been removed.
  void give_token(TokenSequence& sequence, std::int32_t token);
  /// The steps in flight have failed, and the cache is lost. The suspects go first, one at a time.
  void restart(std::span<TokenSequence* const> suspects);

  std::int64_t waiting() const { return std::ssize(waiting_); }
  /// Only the counts that it knows.
  TokenStats stats() const;

 private:
  struct GoesFirst {
    bool operator()(const TokenSequence* a, const TokenSequence* b) const {
      return std::tuple(b->is_suspect, b->priority, a->number) <
             std::tuple(a->is_suspect, a->priority, b->number);
    }
  };

  void preempt(TokenSequence& sequence);
  /// False if it has had to preempt.
  bool make_room();
  bool try_start_next();
  void publish(TokenSequence& sequence);

  Limits limits_;
  PageTable pages_;
  std::set<TokenSequence*, GoesFirst> waiting_, running_;
  TokenStats counts_;
};

}  // namespace troupe::detail
