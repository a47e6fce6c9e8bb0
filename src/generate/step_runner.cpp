// A step is one upload, one program and one download. A token that the step before is still
// choosing is given as -1 minus that choice's number, and so never leaves the device.
#include "generate/step_runner.hpp"

#include <bit>
#include <cstring>
#include <numeric>
#include <ranges>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"
#include "generate/context.hpp"
#include "generate/key_spans.hpp"

namespace troupe::detail {
namespace {

constexpr int generation_side_stream = 4;
constexpr std::int64_t settings_words = sizeof(StepRunner::Settings) / sizeof(std::int32_t);
constexpr std::int64_t choice_words = sizeof(StepRunner::Choice) / sizeof(std::int32_t);
constexpr std::int64_t span_words = sizeof(op::KeySpan) / sizeof(std::int32_t);
// How many of attention's blocks run on an SM at once.
constexpr std::int64_t lone_blocks_on_sm = 5, run_blocks_on_sm = 2;
// The keys that such a block takes in at a time.
constexpr std::int64_t lone_key_step = 256, run_key_step = 64;
// A step of prompts makes few choices, and the output layer is large.
constexpr std::int64_t few_choices = 8;

// Up to 64 tokens, a step's time is that of reading the weights. Above, padding is under a third.
std::int64_t next_size(std::int64_t tokens) {
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(tokens)));
  return tokens + (tokens < 64 ? power : power / 2);
}

}  // namespace

StepRunner::StepRunner(const PlacedModel& model, const ModelOutline& outline,
                       const Scheduler::Limits& limits, std::int64_t max_length,
                       const std::string& name)
    : group_(model.group),
      stream_(group_.workers()[0].side_stream(generation_side_stream)),
      max_length_(max_length) {
  const StreamGuard guard(stream_);
  const PrivateFailures thrown_here;
  std::int64_t heads = 1, key_heads = 1;
  for (const auto& [owner, keys] : outline.keys) {
    heads = std::max(heads, keys.query_heads);
    key_heads = std::max(key_heads, keys.heads);
  }
  const std::int64_t sms = stream_.worker().properties().sm_count;
  lone_round_ = std::max<std::int64_t>(sms / key_heads, 1);
  wanted_runs_ = std::max<std::int64_t>(sms * run_blocks_on_sm / heads, 1);
  add_sizes(limits);
  const std::int64_t choices = limits.step_sequences;
  inputs_ = group_.zeros(
      {sizes_.back().starts[pages] + (choices * divide_up(max_length, op::page_tokens))},
      DType::i32);
  choices_ = group_.zeros({choices, choice_words}, DType::i32);
  ids_ = group_.zeros({limits.pages * op::page_tokens}, DType::i32);
  arrivals_ =
      group_.zeros({((lone_round_ * lone_blocks_on_sm) + wanted_runs_) * heads}, DType::i32);
  Tensors made = ids_.parts();
  for (const auto& [owner, keys] : outline.keys) {
    made.push_back(caches_[owner] = group_.workers()[owner.second].zeros(
                       {limits.pages, keys.heads, 2, op::page_tokens, keys.size}, keys.type));
  }
  try {
    when_ready(made).get();
  } catch (const Error& error) {
    for (const Tensor& each : made) each.clear_error().get();
    throw Error(error.code(), name + ": the cache cannot be made (" + error.what() +
                                  "); lower cache_tokens, or split the model over more workers");
  }

  // The largest comes first, so that the arena need not grow.
  const Arena arena;
  for (Size& size : std::views::reverse(sizes_))
    size.program = record([&] { send_step(model, outline, size); }, {name, arena});
  const bool is_on_gpu = stream_.worker().backend() == Backend::cuda;
  for (const Size& size : std::span(sizes_).first(is_on_gpu ? sizes_.size() : 1))
    run(size, blank_inputs(size)).choices();
}

// Small steps mostly have only answers, and those need no kernel for runs.
void StepRunner::add_sizes(const Scheduler::Limits& limits) {
  const std::int64_t most = limits.step_tokens, sequences = limits.step_sequences;
  for (std::int64_t count = 1, last = 0; last < most;
       last = std::exchange(count, std::min(next_size(count), most))) {
    const std::int64_t choices = std::min(count, sequences);
    if (last < sequences) add_size({choices, choices, false}, limits);
    if (count < std::min(2 * few_choices, most)) continue;
    add_size({count, std::min(choices, few_choices), true}, limits);
    if (choices > few_choices && count >= std::min(8 * few_choices, most))
      add_size({count, choices, true}, limits);
  }
}

void StepRunner::add_size(Size size, const Scheduler::Limits& limits) {
  // Only a step's last piece can be without a choice.
  const std::int64_t pieces = std::min(size.choices + 1, limits.step_sequences),
                     runs = std::min({size.tokens / 2, pieces, limits.step_prompts()}) +
                            (size.tokens / op::KeySpan::most_tokens);
  size.lone = std::min(size.tokens, pieces);
  size.wanted_lone = lone_round_ * std::min(divide_up(size.lone, lone_round_), lone_blocks_on_sm);
  const std::array lengths{std::min(size.lone + size.wanted_lone,
                                    size.lone * most_parts_of(max_length_, lone_key_step)) *
                               span_words,
                           size.has_runs ? (runs + wanted_runs_) * span_words : 0,
                           size.tokens,
                           size.tokens,
                           size.tokens,
                           size.tokens,
                           size.choices,
                           size.choices * settings_words};
  std::partial_sum(lengths.begin(), lengths.end(), size.starts.begin() + 1);
  sizes_.push_back(std::move(size));
}

Tensor StepRunner::section(const Size& size, Section which) const {
  if (which == pages) return slice(inputs_, 0, size.starts[pages], inputs_.count());
  const Tensor words = slice(inputs_, 0, size.starts.at(which), size.starts.at(which + 1));
  return which <= run_spans ? reshape(words, {words.count() / span_words, span_words}) : words;
}

void StepRunner::send_step(const PlacedModel& model, const ModelOutline& outline,
                           const Size& size) const {
  Tensors ids;
  std::vector<PagedTokens> paged;
  for (std::size_t member = 0; member < group_.workers().size(); ++member) {
    const auto own = [&](Section which) { return section(size, which).parts()[member]; };
    paged.push_back({own(rows), own(positions), own(first_pages), own(pages), own(lone_spans),
                     size.has_runs ? own(run_spans) : Tensor(), raw_parts(arrivals_)[member],
                     static_cast<int>(wanted_runs_), static_cast<int>(size.lone)});
    ids.push_back(
        store_tokens(raw_parts(ids_)[member], own(tokens), choices_.parts()[member], own(rows)));
  }

  ModelOutline seen;
  const auto require_outline = [](bool holds) {
    if (!holds)
      throw Error(ErrorCode::invalid_argument,
                  "GenerationServer: the model's layers, heads or vocabulary change from one call "
                  "to the next; keep them the same for any number of tokens");
  };
  const auto attend = [&](std::int64_t layer, std::size_t member, const Tensor& q, const Tensor& k,
                          const Tensor& v, AttendOptions options) {
    if (options.window >= max_length_) options.window.reset();
    const std::pair owner(layer, member);
    seen.keys[owner] = {q.size(2), k.size(2), k.size(3), k.dtype()};
    require_outline(outline.keys.contains(owner) && outline.keys.at(owner) == seen.keys[owner]);
    return paged_attention(q, k, v, caches_.at(owner), paged[member], options);
  };
  // The model gets copies, which it may write.
  const Tensor logits = call_packed(model.forward, model.weights,
                                    {join_parts(group_, {}, ids), clone(section(size, positions)),
                                     size.has_runs ? section(size, needed) : Tensor(), attend});
  require_outline(seen.keys == outline.keys && logits.size(1) == outline.vocabulary);
  for (std::size_t member = 0; member < paged.size(); ++member) {
    choose_tokens(slice(raw_parts(choices_)[member], 0, 0, size.choices), logits.parts().at(member),
                  section(size, settings).parts()[member], ids_.parts()[member],
                  paged[member].pages);
  }
}

std::vector<std::int32_t> StepRunner::blank_inputs(const Size& size) {
  std::vector<std::int32_t> inputs(size.starts[pages]);
  std::fill(inputs.begin() + size.starts[rows], inputs.begin() + size.starts[positions], -1);
  return inputs;
}

StepRunner::Launched StepRunner::run(const Size& size,
                                     const std::vector<std::int32_t>& inputs) const {
  const StreamGuard guard(stream_);
  for (const Tensor& part : raw_parts(slice(inputs_, 0, 0, std::ssize(inputs))))
    copy_(part, part.worker().upload(inputs, part.shape()));
  size.program.run();
  return {size.tokens, slice(choices_.parts()[0], 0, 0, size.choices).download<std::int32_t>()};
}

StepRunner::Launched StepRunner::launch(std::span<const Scheduler::Piece> step,
                                        std::span<const Settings> settings_in_order) {
  std::int64_t all_tokens = 0;
  for (const Scheduler::Piece& piece : step) all_tokens += piece.count;
  const Size& size = *std::ranges::find_if(sizes_, [&](const Size& each) {
    return each.tokens >= all_tokens && each.choices >= std::ssize(settings_in_order) &&
           (each.has_runs || all_tokens == std::ssize(settings_in_order));
  });
  std::vector<std::int32_t> inputs = blank_inputs(size);
  std::array<std::vector<op::KeySpan>, 2> sequences;
  const auto put = [&](Section which, std::int64_t at, std::int64_t value) {
    inputs[size.starts.at(which) + at] = static_cast<std::int32_t>(value);
  };
  std::int64_t count = 0, choices = 0;
  for (const auto& [sequence, first, length, earlier_choice, chooses] : step) {
    const std::int64_t first_page = std::ssize(inputs) - size.starts[pages], end = first + length;
    sequences.at(length == 1 ? lone_spans : run_spans)
        .push_back({static_cast<std::int32_t>(count), static_cast<std::int32_t>(length),
                    static_cast<std::int32_t>(first_page), static_cast<std::int32_t>(first)});
    std::copy_n(sequence->pages.numbers.begin(), ((end - 1) / op::page_tokens) + 1,
                std::back_inserter(inputs));
    for (std::int64_t position = first; position < end; ++position, ++count) {
      put(tokens, count,
          earlier_choice ? -1 - earlier_choice.value_or(0) : sequence->tokens[position]);
      put(rows, count,
          (sequence->pages.numbers[position / op::page_tokens] * std::int64_t{op::page_tokens}) +
              (position % op::page_tokens));
      put(positions, count, position);
      put(first_pages, count, first_page);
    }
    if (!chooses) continue;
    Settings own = settings_in_order[choices];
    own.first_page = static_cast<std::int32_t>(first_page);
    own.length = static_cast<std::int32_t>(end);
    std::memcpy(&inputs[size.starts[settings] + (choices * settings_words)], &own, sizeof(own));
    put(needed, choices++, count - 1);
  }
  for (const Section which : {lone_spans, run_spans}) {
    const std::vector spans = which == lone_spans
                                  ? plan_spans(sequences.at(which), size.wanted_lone, lone_key_step)
                                  : plan_spans(sequences.at(which), wanted_runs_, run_key_step);
    std::ranges::copy(
        std::as_bytes(std::span(spans)),
        std::as_writable_bytes(std::span(inputs).subspan(size.starts.at(which))).begin());
  }
  return run(size, inputs);
}

std::vector<StepRunner::Choice> StepRunner::Launched::choices() const {
  const std::vector<std::int32_t> all = words.get();
  std::vector<Choice> result(all.size() / choice_words);
  std::ranges::copy(std::as_bytes(std::span(all)),
                    std::as_writable_bytes(std::span(result)).begin());
  return result;
}

void StepRunner::clear_errors() const {
  const StreamGuard guard(stream_);
  for (const Tensor* each : {&inputs_, &choices_, &ids_, &arrivals_}) {
    for (const Tensor& part : raw_parts(*each)) part.clear_error().get();
  }
  for (const auto& [owner, cache] : caches_) cache.clear_error().get();
}

}  // namespace troupe::detail
