// A step ends with its longest span, so that is kept as short as the number of spans allows.
#include "generate/key_spans.hpp"

#include <algorithm>
#include <queue>

namespace troupe::detail {

std::int64_t most_parts_of(std::int64_t keys, std::int64_t key_step) {
  const std::int64_t steps = divide_up(keys, key_step);
  return steps <= 4 ? 1 : std::min<std::int64_t>(steps, op::KeySpan::most_parts);
}

std::vector<op::KeySpan> plan_spans(std::span<const op::KeySpan> sequences, std::int64_t wanted,
                                    std::int64_t key_step) {
  using op::KeySpan;
  std::vector<KeySpan> wholes;
  std::int64_t all_steps = 0;
  for (const KeySpan& sequence : sequences) {
    for (int first = 0; first < sequence.tokens; first += KeySpan::most_tokens) {
      KeySpan& whole = wholes.emplace_back(sequence);
      whole.token += first;
      whole.position += first;
      whole.tokens = std::min(sequence.tokens - first, KeySpan::most_tokens);
      whole.end = whole.position + whole.tokens;
      all_steps += divide_up(whole.end, key_step);
    }
  }
  std::ranges::sort(wholes, {},
                    [](const KeySpan& whole) { return std::pair(-whole.end, whole.token); });

  // First each gets its even share of parts. Any that are left go to those with the longest parts.
  const auto steps_of = [&](const KeySpan& whole) { return divide_up(whole.end, key_step); };
  const auto most_parts = [&](const KeySpan& whole) { return most_parts_of(whole.end, key_step); };
  std::priority_queue<std::pair<double, std::ptrdiff_t>> longest;
  const auto offer = [&](const KeySpan& whole) {
    if (whole.parts < most_parts(whole))
      longest.emplace(static_cast<double>(whole.end) / whole.parts, wholes.data() - &whole);
  };
  std::int64_t left = wanted;
  for (KeySpan& whole : wholes) {
    left -= whole.parts = static_cast<std::int32_t>(
        std::clamp<std::int64_t>(steps_of(whole) * wanted / all_steps, 1, most_parts(whole)));
    offer(whole);
  }
  for (; left > 0 && !longest.empty(); --left) {
    KeySpan& whole = wholes[-longest.top().second];
    longest.pop();
    ++whole.parts;
    offer(whole);
  }

  std::vector<KeySpan> spans;
  for (const KeySpan& whole : wholes) {
    const std::int64_t steps = steps_of(whole), parts = whole.parts;
    const auto edge = [&](std::int64_t part) {
      return std::min(static_cast<std::int32_t>(steps * part / parts * key_step), whole.end);
    };
    for (std::int32_t part = 0; part < parts; ++part) {
      spans.push_back({whole.token, whole.tokens, whole.first_page, whole.position, edge(part),
                       edge(part + 1), part, static_cast<std::int32_t>(parts)});
    }
  }
  return spans;
}

}  // namespace troupe::detail
