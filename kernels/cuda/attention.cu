// Attention's forward pass.
#include "kernels/cuda/changed_scores.cuh"
#include "kernels/cuda/hopper/launch.hpp"

namespace troupe::detail::kernels {
namespace {

// With so few queries, as behind a cache, the time is that of reading the keys. A block is then one
// warp, whose rows are all the heads that share those keys, and the keys are cut into parts to fill
// the GPU.
constexpr Index few_queries = 16;
// Of a thread that merges them.
constexpr int parts_each = 4;

/// The parts' results, as [line][part], which are merged by their log sums.
struct Parts {
  float* y = nullptr;
  float* log_sums = nullptr;
  int keys_each = 1 << 30;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    attend(const __grid_constant__ AttentionOperands<typename Shape::T> job, BlockOrder order,
           HeadMover<Shape> mover, Parts parts,
           const __grid_constant__ RuleFor<Shape, ScoreRule> rule) {
  constexpr int m_bands = Shape::m;
  constexpr bool takes_group = Shape::threads == warp_threads;
  // Without lengths to read, a block can find its place while the kernel before still runs.
  if (job.sequences.has_lengths()) {
    follow_predecessor();
    if (global_thread() < job.sequences.count) job.sequences(global_thread());
  }
  const BlockPlace<Shape::own> at(order, job.sequences, /*backwards=*/true);
  const Sequence& sequence = at.sequence;
  const int heads = takes_group ? static_cast<int>(job.group) : 1;
  const int rows = (sequence.query_rows * heads) - at.top,
            queries = (sequence.queries * heads) - at.top;
  if (rows <= 0) return;
  // A lone query needs no division.
  const auto query_of = [&](int row) {
    return takes_group && at.top + row < heads       ? 0
           : takes_group && sequence.query_rows == 1 ? 1
                                                     : (at.top + row) / heads;
  };
  const auto head_of = [&](int row) { return ((at.head - query_of(row)) * heads) + at.top + row; };
  int begin = at.part * parts.keys_each;
  const auto limit_of = [&](int row) {
    return min(sequence.keys_seen_by(query_of(row)) - begin, parts.keys_each) + begin;
  };

  const typename Shape::Rows q{dynamic_shared<std::byte>()};
  const int top = Shape::warp_top();
  const KeyLimits<m_bands> limits([&](int row) { return limit_of(top + row); });
  follow_predecessor();
  mover.template load<Shape::own>(q, queries, [&](int row) {
    return job.q.at(sequence.batch, sequence.start + query_of(row), head_of(row));
  });
  RunningSoftmax<m_bands> softmax;
  Sums<m_bands, Shape::size> y{};
  const int end = queries > 0 ? limit_of(min(queries, Shape::own) - 1) : 0;
  if constexpr (Shape::changes) begin = rule.first_key_for(sequence, at.top);
  pass_keys(job, mover, q.from(Shape::own), sequence, takes_group ? at.head : at.head / job.group,
            begin, end, [&](int first, auto k, auto v) {
              if constexpr (Shape::changes) {
                ChangedScores<Shape, ScoreRule<typename Shape::T>>{rule, sequence, at.head,
                                                                   at.top + top, first}
                    .add_keys(softmax, y, q.from(top), k, v, job.scale);
              } else {
                softmax.template add_keys<Shape>(y, q.from(top), k, v, job.scale, limits, first);
              }
            });

  softmax.finish();
  const bool in_parts = takes_group && order.parts > 1;
  each_own_row<m_bands>([&](int m, int half) {
    const int row = top + own_row(m, half);
    if (row >= rows) return;
    const Index line =
        (job.line(sequence.batch, sequence.start + query_of(row), head_of(row)) * order.parts) +
        at.part;
    if (lane_number() % 4 == 0)
      (in_parts ? parts.log_sums : job.log_sums)[line] = softmax.log_sum(m, half);
    if (in_parts)
      softmax.template write_row<Shape::size>(y, m, half, parts.y + (line * Shape::size));
  });
  if (in_parts) return;
  mover.template store<Shape::size>(
      y, [&](int m, int half) { return softmax.share(m, half); }, q.from(top), rows - top, 0,
      [&](int row) {
        return job.y.at(sequence.batch, sequence.start + query_of(top + row), head_of(top + row));
      });
}

// `lanes` of a warp take four elements of one query's head, and share out the parts. All their
// loads are in flight together.
template <class T>
__global__ void __launch_bounds__(block_threads)
    merge_parts(const __grid_constant__ AttentionOperands<T> job, Parts parts, int count, int size,
                int lanes) {
  const Team team(lanes);
  const Index line = team.index() / (size / 4), tokens = job.sequences.query_rows;
  const int column = static_cast<int>(team.index() % (size / 4)) * 4;
  if (line >= job.batches * job.heads * tokens) return;
  T* y = job.y.at(line / tokens / job.heads, line % tokens, line / tokens % job.heads) + column;
  follow_predecessor();
  std::array<Merged, parts_each> own;
#pragma unroll
  for (int i = 0; i < parts_each; ++i) {
    const int part = team.lane + (i * lanes);
    own[i] = Merged::nothing();
    if (part < count)
      own[i] = {load_pack<4>(parts.y + (((line * count) + part) * size) + column),
                parts.log_sums[(line * count) + part], 1};
  }
  Merged all = Merged::of(own);
  all = Team::butterfly(all, lanes, team.members(), [](Merged a, const Merged& b) {
    a.add(b);
    return a;
  });
  if (team.lane != 0) return;
#pragma unroll
  for (float& sum : all.sums.at) sum = all.total == 0 ? 0 : sum / all.total;
  write_some(y, narrow_pack<T>(all.sums), job.size - column);
  if (column == 0) job.log_sums[line] = all.peak + logf(all.total);
}

// Best is one wave of blocks, which all end together. Otherwise the last must have enough to keep
// memory busy.
Index parts_for(Index whole, Index resident) {
  Index parts = std::clamp<Index>(resident / whole, 1, Index{parts_each} * warp_threads);
  while (whole * parts > resident && whole * parts < 16 * resident &&
         ((whole * parts) - 1) % resident < resident * 2 / 3)
    ++parts;
  return parts;
}

template <class Shape>
void launch_blocks(Queue& queue, const AttentionOperands<typename Shape::T>& job,
                   const BlockOrder& order, bool in_packs, Parts parts,
                   const RuleFor<Shape, ScoreRule>& rule = {}) {
  launch_kernel(queue, attend<Shape>,
                {static_cast<unsigned>(order.blocks), Shape::threads, Shape::shared_bytes(1)}, job,
                order, HeadMover<Shape>{static_cast<int>(job.size), in_packs}, parts, rule);
}

template <class T, int Size>
void launch_for_few(Queue& queue, const AttentionOperands<T>& job, bool in_packs) {
  constexpr int row_bytes = Size * sizeof(T);
  using Shape = Tiling<T, Size, 1, 1, std::min(8192 / row_bytes, 64)>;
  const Index rows = job.sequences.query_rows * job.group, keys = job.sequences.key_rows;
  const Index whole = BlockOrder(job.sequences, job.key_heads, 1, rows, Shape::own).blocks;
  const Index resident =
      Index{queue.sm_count()} *
      std::clamp<Index>(most_shared_bytes() / (Shape::shared_bytes(1) + 1024), 1, 8);
  Parts parts{.keys_each = static_cast<int>(divide_up(keys, parts_for(whole, resident) * 32) * 32)};
  const Index count = divide_up(keys, parts.keys_each);
  if (count > 1) {
    parts.y =
        reinterpret_cast<float*>(queue.scratch(job.lines() * count * (Size + 1) * sizeof(float)));
    parts.log_sums = parts.y + (job.lines() * count * Size);
  }
  launch_blocks<Shape>(queue, job, {job.sequences, job.key_heads, count, rows, Shape::own},
                       in_packs, parts);
  if (count == 1) return;
  const int lanes = power_of_two(divide_up(count, parts_each), 1, warp_threads);
  launch_kernel(queue, merge_parts<T>, Team::grid_for(job.lines() * Size / 4, lanes), job, parts,
                static_cast<int>(count), Size, lanes);
}

// Each is the largest that fits a thread's registers and 99 KiB of shared memory.
template <class T, int Size>
using ForwardTiling = Tiling<T, Size, 4, is_half<T> && (Size == 64 || Size == 128) ? 2 : 1,
                             std::min<int>(8192 / (Size * sizeof(T)), 64)>;
// One band leaves registers for what is added to the scores.
template <class T, int Size>
using ChangedForwardTiling = Tiling<T, Size, 4, 1, ForwardTiling<T, Size>::passing, true>;

}  // namespace

bool try_attention(Queue& queue, const op::Attention& attention, std::span<const View> views,
                   Flag* flag) {
  return with_head_size(named(attention, views).q, [&]<class T, int Size>(
                                                       T, std::integral_constant<int, Size>) {
    const AttentionOperands<T> job(attention.scale, attention.mask, named(attention, views), flag);
    const bool in_packs = heads_are_in_packs(named(attention, views));
    const bool changes = attention.mask.changes.any();
    if (!changes && !job.sequences.packed() && job.sequences.query_rows <= few_queries)
      return launch_for_few<T, Size>(queue, job, in_packs);
    const ScoreRule<T> rule(attention.mask.changes, named(attention, views).mask.changes);
    constexpr int changed_size = std::max(Size, 64);
    if constexpr (hopper::has_kernels<T, changed_size>) {
      if ((changes || Size == changed_size) &&
          hopper::Kernels<T, changed_size>::try_forward(queue, job, rule, named(attention, views)))
        return;
    }
    if (changes) {
      using Shape = ChangedForwardTiling<T, changed_size>;
      return launch_blocks<Shape>(
          queue, job, {job.sequences, job.heads, 1, job.sequences.query_rows, Shape::own}, in_packs,
          {}, rule);
    }
    using Shape = ForwardTiling<T, Size>;
    launch_blocks<Shape>(queue, job,
                         {job.sequences, job.heads, 1, job.sequences.query_rows, Shape::own},
                         in_packs, {});
  });
}

}  // namespace troupe::detail::kernels
