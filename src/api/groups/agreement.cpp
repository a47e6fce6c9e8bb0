// All of it is one exchange between the hosts, of the largest number at each position.
#include "api/groups/agreement.hpp"

#include <fmt/core.h>

#include "api/groups/group.hpp"
#include "api/send/recorder.hpp"
#include "compiler/compile.hpp"
#include "core/digest.hpp"
#include "job/job.hpp"

namespace troupe::detail {

namespace {

using Numbers = std::vector<std::int64_t>;

Numbers exchange_numbers(const Group& group, std::string what, Numbers numbers) {
  const GroupState& state = Handles::of(group);
  Proposal proposal = state.outline.proposal;
  proposal.signature = std::move(what);
  proposal.numbers = std::move(numbers);
  return state.runtime->shared.job().largest(std::move(proposal));
}

void throw_if_failed(const char* who, std::int64_t process) {
  if (process < 0) return;
  throw Error(
      ErrorCode::peer,
      fmt::format("{}: this call has thrown in process {}, so it counts in none", who, process));
}

}  // namespace

Numbers largest_in(const char* who, const Group& group, const Numbers& numbers) {
  if (!crosses_processes(group)) return numbers;
  return longest_in(fmt::format("{}, to compare {} numbers", who, numbers.size()).c_str(), group,
                    numbers);
}

Numbers longest_in(const char* who, const Group& group, const Numbers& numbers) {
  if (!crosses_processes(group) || group.workers().empty()) return numbers;
  refuse_on_worker(who);
  leave_recording(who);
  return exchange_numbers(group, fmt::format("{}{}", who, terms_of_thread()), numbers);
}

// Values agree if the largest of their hashes is also the smallest.
void require_agreement(const char* who, const Group& group, const std::vector<Setting>& settings) {
  constexpr std::size_t most_shown = 200;
  std::vector<std::int64_t> hashes;
  for (const Setting& setting : settings) {
    const auto hash =
        static_cast<std::int64_t>(checksum_of(std::as_bytes(std::span(setting.value))) / 2);
    hashes.insert(hashes.end(), {hash, -hash});
  }
  hashes = largest_in(who, group, hashes);
  for (std::size_t i = 0; i < settings.size(); ++i) {
    const auto& [what, value] = settings[i];
    if (hashes[2 * i] == -hashes[(2 * i) + 1]) continue;
    throw Error(
        ErrorCode::invalid_argument,
        fmt::format("{}: the processes differ in {}; give all the same. This one has {}{}", who,
                    what, value.substr(0, most_shown), value.size() > most_shown ? "..." : ""));
  }
}

AgreedOrder::AgreedOrder(const char* who, Group group)
    : who_(who), group_(std::move(group)), recorder_(thread_choices().recorder) {
  if (recorder_ == nullptr) {
    agree(/*has_failed=*/false, /*is_early=*/true);
    return;
  }
  first_node_ = recorder_->recording.nodes.size();
  recorder_->before_release = [this] { agree(/*has_failed=*/false, /*is_early=*/true); };
}

AgreedOrder::~AgreedOrder() {
  if (recorder_ != nullptr) recorder_->before_release = nullptr;
}

AgreedOrder::Flags AgreedOrder::agree(bool has_failed, bool is_early) {
  Recorder* recorder = std::exchange(recorder_, nullptr);
  Numbers numbers;
  if (recorder != nullptr) recorder->before_release = nullptr;
  if (recorder != nullptr && !is_early) {
    numbers = propose_places(std::span(recorder->recording.nodes).subspan(first_node_),
                             [&](BufferId id) { return recorder->is_temporary(id); });
  }
  const int process = Handles::of(group_).runtime->shared.members().process;
  numbers.insert(numbers.begin(), {has_failed ? process : -1, is_early ? 1 : 0});
  numbers =
      exchange_numbers(group_, fmt::format("{}'s passes{}", who_, terms_of_thread()), numbers);
  const Flags all{numbers[0], numbers[1] != 0};
  if (recorder != nullptr) {
    settle_places(recorder->recording.nodes, first_node_,
                  all.is_early ? std::span<std::int64_t>() : std::span(numbers).subspan(2));
  }
  return all;
}

void AgreedOrder::end(bool has_failed) {
  Flags all{-1, true};
  if (recorder_ != nullptr) {
    all = agree(has_failed, /*is_early=*/false);
    // A process that sends its collectives as it goes needs the others' to get any further.
    if (all.is_early) leave_recording(who_);
  }
  if (all.is_early) all = agree(has_failed, /*is_early=*/true);
  if (!has_failed) throw_if_failed(who_, all.failed_process);
}

// The first numbers are the process that has failed, whether any sends its ops as it goes, and
// whether any is only saying that it begins to. That one has yet to come to the meeting.
Numbers Lockstep::exchange(bool has_failed, const Numbers& numbers) {
  const std::string what = fmt::format("{}'s stages{}", who_, terms_of_thread());
  const int process = Handles::of(group_).runtime->shared.members().process;
  end();
  Numbers all;
  do {
    const Recorder* recorder = thread_choices().recorder;
    all = {has_failed ? process : -1, recorder == nullptr ? 1 : 0, 0};
    all.insert(all.end(), numbers.begin(), numbers.end());
    all = exchange_numbers(group_, what, std::move(all));
    if (all[1] != 0) leave_recording(who_);
  } while (all[2] != 0);
  if (!has_failed) throw_if_failed(who_, all[0]);
  is_over_ = has_failed;
  if (Recorder* recorder = thread_choices().recorder; recorder != nullptr && !is_over_)
    recorder->before_release = [this, what] { exchange_numbers(group_, what, {-1, 1, 1}); };
  return {all.begin() + 3, all.end()};
}

Numbers Lockstep::meet(const Numbers& numbers) { return exchange(/*has_failed=*/false, numbers); }

void Lockstep::fail() {
  if (!is_over_) exchange(/*has_failed=*/true, {});
}

void Lockstep::end() {
  is_over_ = true;
  if (Recorder* recorder = thread_choices().recorder) recorder->before_release = nullptr;
}

}  // namespace troupe::detail
