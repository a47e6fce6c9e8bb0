// Answers come first in a step, with one token each. Prompts get what is left, in their order.
#include "generate/scheduler.hpp"

#include <algorithm>

namespace troupe::detail {
namespace {

// Its last token is never an input.
std::int64_t tokens_due(const TokenSequence& sequence) {
  return sequence.length() < sequence.max_length ? sequence.length() - sequence.cached : 0;
}

}  // namespace

void Scheduler::remove(TokenSequence& sequence) {
  waiting_.erase(&sequence);
  running_.erase(&sequence);
  pages_.release(sequence.pages);
  sequence.cached = 0;
}

void Scheduler::preempt(TokenSequence& sequence) {
  remove(sequence);
  add(sequence);
}

bool Scheduler::make_room() {
  const std::size_t before = running_.size();
  for (auto next = running_.begin(); next != running_.end();) {
    TokenSequence& own = **next;
    if (tokens_due(own) == 0 || pages_.try_grow(own.pages, own.length())) {
      ++next;
      continue;
    }
    TokenSequence& last = **running_.rbegin();
    ++counts_.preemptions;
    preempt(last);
    if (&last == &own) break;
  }
  return running_.size() == before;
}

bool Scheduler::try_start_next() {
  if (waiting_.empty() || std::ssize(running_) >= limits_.step_sequences) return false;
  TokenSequence& next = **waiting_.begin();
  if (next.unknown != 0 || (!running_.empty() && (*running_.begin())->is_suspect)) return false;
  // Each that runs will soon need another page.
  const std::optional<std::int64_t> shared =
      pages_.try_start(next.pages, next.tokens, /*spare=*/std::ssize(running_));
  if (!shared) return false;
  next.cached = *shared;
  if (!std::exchange(next.has_started, true)) {
    counts_.prompt_tokens += next.tokens.size();
    counts_.cache_hits += *shared;
  }
  running_.insert(waiting_.extract(waiting_.begin()));
  return true;
}

void Scheduler::publish(TokenSequence& sequence) {
  const std::int64_t known = std::min(sequence.cached, std::ssize(sequence.tokens));
  if (limits_.shares_prefixes)
    pages_.publish(sequence.pages, std::span(sequence.tokens).first(known));
}

std::vector<Scheduler::Piece> Scheduler::plan() {
  const bool has_room = make_room();
  std::vector<Piece> step;
  std::int64_t left = limits_.step_tokens;
  int choices = 0;
  const auto take = [&](TokenSequence& own) {
    const std::int64_t due = tokens_due(own), count = std::min(due, left);
    if (count == 0) return;
    step.push_back({&own, own.cached, count,
                    own.unknown != 0 ? std::optional(own.choice) : std::nullopt, count == due});
    left -= count;
    own.cached += count;
    // A step stores a run's keys before it attends, so even its own pieces can share them.
    if (count > 1) publish(own);
    if (count < due) return;
    ++own.unknown;
    own.choice = choices++;
  };
  std::vector<TokenSequence*> prompts;
  for (TokenSequence* own : running_) tokens_due(*own) > 1 ? prompts.push_back(own) : take(*own);
  for (TokenSequence* own : prompts) take(*own);
  for (std::int64_t count = std::ssize(prompts);
       has_room && left > 0 && !waiting_.empty() && count < limits_.step_prompts(); ++count) {
    TokenSequence& next = **waiting_.begin();
    if (!try_start_next()) break;
    take(next);
  }
  return step;
}

void Scheduler::give_token(TokenSequence& sequence, std::int32_t token) {
  sequence.tokens.push_back(token);
  --sequence.unknown;
  publish(sequence);
  if (!sequence.is_suspect) return;
  remove(sequence);
  sequence.is_suspect = false;
  add(sequence);
}

void Scheduler::restart(std::span<TokenSequence* const> suspects) {
  while (!running_.empty()) preempt(**running_.begin());
  pages_.unpublish_all();
  for (TokenSequence* own : waiting_) own->unknown = 0;
  for (TokenSequence* own : suspects) {
    remove(*own);
    own->is_suspect = true;
    add(*own);
  }
}

TokenStats Scheduler::stats() const {
  TokenStats all = counts_;
  all.cache_tokens = limits_.pages * limits_.page_tokens;
  all.cache_tokens_in_use = pages_.tokens_in_use();
  return all;
}

}  // namespace troupe::detail
