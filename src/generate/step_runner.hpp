// One replica's cache, and the recorded programs that run its steps.
#pragma once

#include <troupe/program.hpp>
#include <troupe/stream.hpp>

#include "api/ops/generation.hpp"
#include "generate/model_probe.hpp"
#include "generate/scheduler.hpp"

namespace troupe::detail {

/// Its calls come from one thread at a time.
class StepRunner {
 public:
  using Settings = op::ChooseTokens::Settings;
  using Choice = op::ChooseTokens::Choice;

  struct Launched {
    /// Blocks.
    std::vector<Choice> choices() const;

    /// The size of its program.
    std::int64_t tokens = 0;
    Future<std::vector<std::int32_t>> words{};
  };

  /// On a GPU, it blocks until each program has run once.
  StepRunner(const PlacedModel& model, const ModelOutline& outline, const Scheduler::Limits& limits,
             std::int64_t max_length, const std::string& name);

  /// There are settings for each piece that chooses. This fills in where its sequence is.
  Launched launch(std::span<const Scheduler::Piece> step,
                  std::span<const Settings> settings_in_order);
  /// After a failed step. It blocks, and the cache's contents are then of no use.
  void clear_errors() const;

  const Group& group() const { return group_; }

 private:
  /// The sections of a step's inputs, in order. Only the last varies in its length.
  enum Section : std::uint8_t {
    lone_spans,
    run_spans,
    tokens,
    rows,
    positions,
    first_pages,
    needed,
    settings,
    pages
  };
  struct Size {
    std::int64_t tokens, choices;
    /// Otherwise each sequence has one token, and makes a choice.
    bool has_runs;
    /// The most lone tokens, and how many of their spans fill a GPU.
    std::int64_t lone = 0, wanted_lone = 0;
    std::array<std::int64_t, pages + 1> starts{};
    Program program{};
  };

  void add_sizes(const Scheduler::Limits& limits);
  void add_size(Size size, const Scheduler::Limits& limits);
  Tensor section(const Size& size, Section which) const;
  void send_step(const PlacedModel& model, const ModelOutline& outline, const Size& size) const;
  Launched run(const Size& size, const std::vector<std::int32_t>& inputs) const;
  /// With nothing but padding.
  static std::vector<std::int32_t> blank_inputs(const Size& size);

  Group group_;
  Stream stream_;
  std::int64_t max_length_;
  /// How many spans give each SM one block. Lone tokens take several such rounds at once.
  std::int64_t lone_round_ = 1, wanted_runs_ = 1;
  Tensor inputs_, choices_, ids_, arrivals_;
  /// By layer and member.
  std::map<std::pair<std::int64_t, std::size_t>, Tensor> caches_;
  /// Rising.
  std::vector<Size> sizes_;
};

}  // namespace troupe::detail
