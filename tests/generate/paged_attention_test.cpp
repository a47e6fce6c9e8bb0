// Attention to a cache of pages beside plain attention, and the plan of its spans.
#include <cstring>
#include <numeric>
#include <random>

#include "api/ops/generation.hpp"
#include "compiler/checks.hpp"
#include "generate/key_spans.hpp"

namespace troupe::test {
namespace {

using detail::op::KeySpan;
using detail::op::page_tokens;

TEST(KeySpans, CoverEachTokensKeysOnceWithThePartsFirst) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    std::vector<KeySpan> sequences;
    std::vector<int> unseen;
    for (int i = below(6); i >= 0; --i) {
      const KeySpan& own = sequences.emplace_back(
          KeySpan{static_cast<int>(unseen.size()), 1 + below(300), i, below(10 << below(12))});
      for (int token = 0; token < own.tokens; ++token) unseen.push_back(own.position + token + 1);
    }
    const int wanted = 1 + below(200);
    const std::vector<KeySpan> spans = detail::plan_spans(sequences, wanted, 16 << below(5));
    for (int i = 0; i < std::ssize(spans); ++i) {
      const KeySpan& span = spans[i];
      ASSERT_TRUE(span.parts == 1 || i < wanted) << seed;
      ASSERT_EQ(span.begin, span.part == 0 ? 0 : spans[i - 1].end) << seed;
      ASSERT_TRUE(span.begin % page_tokens == 0 && span.begin < span.end &&
                  span.tokens <= KeySpan::most_tokens)
          << seed;
      for (int token = 0; token < span.tokens; ++token)
        unseen[span.token + token] -=
            std::max(std::min(span.end, span.position + token + 1) - span.begin, 0);
    }
    EXPECT_THAT(unseen, testing::Each(0)) << seed;
  }
}

TROUPE_BACKEND_SUITE(Pages);

struct PagedCase {
  std::int64_t heads, key_heads, size;
  DType type;
  /// 0: q and k as they are. 1: after a rotary embedding. 2: after a norm and an interleaved one.
  int preparation;
  std::optional<std::int64_t> window{};
};

/// Three sequences in shuffled pages, of a cache that starts as NaNs.
class PagedSequences {
 public:
  static constexpr int longest = 336, pages_each = longest / page_tokens;

  PagedSequences(const Worker& worker, const PagedCase& own)
      : worker_(worker), case_(own), pages_(3 * pages_each) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, std::mt19937(own.size));
    cache_ = worker.full({3 * pages_each, own.key_heads, 2, page_tokens, own.size}, NAN, own.type);
    arrivals_ = worker.zeros({60 * own.heads}, DType::i32);
    const Shape keys{3, longest, own.key_heads, own.size};
    all_ = draw_inputs(
        worker, {{3, longest, own.heads, own.size}, keys, keys, {own.size}, {own.size}}, own.type);
    Tensors wide;
    for (const Tensor& each : all_) wide.push_back(cast(each, DType::f32));
    const Tensor places = worker.arange(0, longest);
    wanted_ = attention(prepared(wide[0], wide[3], places), prepared(wide[1], wide[4], places),
                        wide[2], {.causal = true, .window = own.window});
  }

  /// The tokens before it must not notice.
  void spoil_value(int position) const { fill_(select(select(all_[2], 0, 0), 0, position), NAN); }

  /// Takes so many more tokens of each, and a token of padding. Returns the error.
  double step(const std::array<int, 3>& counts, int wanted_spans,
              std::int64_t checked = longest * 3) {
    std::vector<int> rows, cache_rows, positions, first_pages;
    std::array<std::vector<KeySpan>, 2> sequences;
    for (int i = 0; i < 3; ++i) {
      sequences.at(counts.at(i) == 1 ? 0 : 1)
          .push_back({static_cast<int>(rows.size()), counts.at(i), i * pages_each, done_.at(i)});
      for (int token = 0; token < counts.at(i); ++token) {
        rows.push_back((i * longest) + done_.at(i));
        cache_rows.push_back((pages_[rows.back() / page_tokens] * page_tokens) +
                             (rows.back() % page_tokens));
        positions.push_back(done_.at(i)++);
        first_pages.push_back(i * pages_each);
      }
    }
    const Tensor real = slice(upload(rows), 0, 0, std::min(checked, std::ssize(rows)));
    rows.push_back(0);
    positions.push_back(0);
    first_pages.push_back(0);
    cache_rows.push_back(-1);
    const detail::PagedTokens tokens{
        upload(cache_rows), upload(positions), upload(first_pages), upload(pages_),
        spans_for(sequences[0], wanted_spans),
        sequences[1].empty() ? Tensor() : spans_for(sequences[1], wanted_spans), arrivals_,
        wanted_spans,
        // The more there can be, the fewer warps each has.
        std::ssize(rows) % 2 == 0 ? 3 : 300};
    const Tensor q = picked(all_[0], upload(rows)), k = picked(all_[1], upload(rows)),
                 v = picked(all_[2], upload(rows));
    Tensor y;
    const Program program = record([&] {
      y = detail::paged_attention(prepared(q, all_[3], tokens.positions),
                                  prepared(k, all_[4], tokens.positions), v, cache_, tokens,
                                  {{}, case_.window});
    });
    program.run();
    const std::array merged{": attend(", "{rotary rotary attend}",
                            "{rms_norm rms_norm rotary rotary attend}"};
    EXPECT_EQ(
        count_lines(program.dump(), merged.at(case_.type == DType::f64 ? 0 : case_.preparation)), 1)
        << program.dump();
    return error_of(slice(y, 1, 0, real.count()), picked(wanted_, real));
  }

 private:
  Tensor upload(const std::vector<int>& values) const {
    return worker_.upload(values, {std::ssize(values)});
  }
  static Tensor picked(const Tensor& x, const Tensor& rows) {
    return reshape(gather_rows(reshape(x, {3 * longest, -1}), rows), {1, -1, x.size(2), x.size(3)});
  }
  Tensor prepared(const Tensor& x, const Tensor& gain, const Tensor& positions) const {
    if (case_.preparation == 0) return x;
    const bool all = case_.preparation == 2;
    return rotary(all ? rms_norm(x, gain) : x, positions, {.interleaved = all});
  }
  Tensor spans_for(const std::vector<KeySpan>& sequences, int wanted) const {
    std::vector<KeySpan> spans = detail::plan_spans(sequences, wanted, 32);
    spans.resize(spans.size() + 2);
    std::vector<int> words(spans.size() * 8);
    std::memcpy(words.data(), spans.data(), words.size() * sizeof(int));
    return reshape(upload(words), {-1, 8});
  }

  Worker worker_;
  PagedCase case_;
  std::vector<int> pages_;
  std::array<int, 3> done_{};
  Tensor cache_, arrivals_, wanted_;
  Tensors all_;
};

TEST_P(Pages, AttendAsWholeSequencesDoInAnyPiecesAndParts) {
  using enum DType;
  std::vector<PagedCase> cases{
      {8, 4, 8, f32, 2}, {1, 1, 7, bf16, 0}, {5, 5, 2, f64, 1}, {2, 1, 8, f32, 0, 21}};
  if (on_cuda()) {
    cases.insert(cases.end(), {{9, 3, 64, bf16, 1},
                               {16, 8, 128, bf16, 2},
                               {20, 1, 40, f16, 1},
                               {400, 400, 16, bf16, 0},
                               {4, 2, 96, f16, 0},
                               {4, 2, 64, bf16, 1, 100},
                               {2, 2, 128, f16, 0, 1},
                               {2, 1, 128, f32, 1},
                               {8, 8, 256, bf16, 2}});
  }
  for (const PagedCase& own : cases) {
    PagedSequences sequences(worker(), own);
    const double most = own.type == bf16 ? 0.02 : own.type == f16 ? 0.003 : 2e-5;
    for (int step = 0; const std::array<int, 3>& counts : {std::array{1, 131, 17},
                                                           {2, 1, 16},
                                                           {200, 150, 1},
                                                           {1, 1, 1},
                                                           {1, 40, 1},
                                                           {1, 1, 1},
                                                           {1, 1, 1}})
      EXPECT_LT(sequences.step(counts, std::array{1, 9, 30}.at(step++ % 3)), most)
          << own.heads << " heads of " << own.size << ", step " << step;
  }
}

TEST_P(Pages, ANanReachesOnlyTheTokensFromItsOwnOn) {
  for (const int checked : {5, 6}) {
    PagedSequences sequences(worker(), {2, 1, 16, DType::bf16, 0});
    sequences.spoil_value(5);
    EXPECT_EQ(sequences.step({9, 1, 1}, 1, checked) < 0.02, checked == 5);
  }
}

}  // namespace
}  // namespace troupe::test
