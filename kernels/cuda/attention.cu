// Attention's forward pass. A query's sums are kept relative to its greatest score so far, so no
// more than a tile of scores exists at a time.
#include "kernels/cuda/attention.cuh"

namespace troupe::detail::kernels {
namespace {

// With so few queries, as behind a cache, the time is that of reading the keys. A block is then one
// warp, whose rows are all the heads that share those keys, and the keys are cut into parts to fill
// the GPU.
constexpr Index few_queries = 16;

/// The parts' results, as [line][part], which are merged by their log sums.
struct Parts {
  float* y = nullptr;
  float* log_sums = nullptr;
  int keys_each = 1 << 30;
};

template <int M>
struct RunningSoftmax {
  __device__ __forceinline__ RunningSoftmax() {
    each_own_row<M>([&](int m, int half) { peak[m][half] = std::numeric_limits<float>::lowest(); });
  }

  /// Turns scores into weights, and brings `y` to the same footing.
  template <int Keys, int Size>
  __device__ __forceinline__ void weigh(Sums<M, Keys>& scores, Sums<M, Size>& y) {
    each_own_row<M>([&](int m, int half) {
      float higher = peak[m][half];
      each_in_row<Keys>(half,
                        [&](int piece, int i) { higher = fmaxf(higher, scores[m][piece][i]); });
      higher = along_row(higher, [](float a, float b) { return fmaxf(a, b); });
      const float factor = falling_exp(peak[m][half] - higher);
      peak[m][half] = higher;
      float more = 0;
      each_in_row<Keys>(half, [&](int piece, int i) {
        more += scores[m][piece][i] = falling_exp(scores[m][piece][i] - higher);
      });
      sum[m][half] = fmaf(sum[m][half], factor, more);
      each_in_row<Size>(half, [&](int piece, int i) { y[m][piece][i] *= factor; });
    });
  }

  __device__ __forceinline__ void finish() {
    each_own_row<M>([&](int m, int half) {
      sum[m][half] = along_row(sum[m][half], [](float a, float b) { return a + b; });
    });
  }
  __device__ __forceinline__ float share(int m, int half) const {
    return sum[m][half] == 0 ? 0 : 1 / sum[m][half];
  }
  __device__ __forceinline__ float log_sum(int m, int half) const {
    return peak[m][half] + logf(sum[m][half]);
  }

  std::array<std::array<float, 2>, M> peak, sum{};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    attend(const __grid_constant__ AttentionOperands<typename Shape::T> job, BlockOrder order,
           HeadMover<Shape> mover, Parts parts) {
  constexpr int m_bands = Shape::m, keys = Shape::passing;
  constexpr bool takes_group = Shape::threads == warp_threads;
  follow_predecessor();
  if (global_thread() < job.sequences.count) job.sequences(global_thread());
  const BlockPlace<Shape::own> at(order, job.sequences, /*backwards=*/true);
  const Sequence& sequence = at.sequence;
  const int heads = takes_group ? static_cast<int>(job.group) : 1;
  const int rows = (sequence.query_rows * heads) - at.top,
            queries = (sequence.queries * heads) - at.top;
  if (rows <= 0) return;
  const auto query_of = [&](int row) { return (at.top + row) / heads; };
  const auto head_of = [&](int row) { return (at.head * heads) + ((at.top + row) % heads); };
  const int begin = at.part * parts.keys_each;
  const auto limit_of = [&](int row) {
    return min(sequence.keys_seen_by(query_of(row)) - begin, parts.keys_each) + begin;
  };

  const typename Shape::Rows q{dynamic_shared<std::byte>()};
  mover.template load<Shape::own>(q, queries, [&](int row) {
    return job.q.at(sequence.batch, sequence.start + query_of(row), head_of(row));
  });
  const int top = Shape::warp_top();
  const KeyLimits<m_bands> limits([&](int row) { return limit_of(top + row); });
  RunningSoftmax<m_bands> softmax;
  Sums<m_bands, Shape::size> y{};
  pass_keys(
      job, mover, q.from(Shape::own), sequence, takes_group ? at.head : at.head / job.group, begin,
      queries > 0 ? limit_of(min(queries, Shape::own) - 1) : 0, [&](int first, auto k, auto v) {
        if (first >= limits.any) return;
        Sums<m_bands, keys> scores = q.from(top).template times_rows<m_bands, keys>(k);
        each_own_row<m_bands>([&](int m, int half) {
          each_in_row<keys>(half, [&](int piece, int i) { scores[m][piece][i] *= job.scale; });
        });
        limits.template hide_unseen<keys>(scores, first, least<float>());
        softmax.template weigh<keys, Shape::size>(scores, y);
        v.template add_weighted<m_bands, keys, Shape::size>(y, scores, 0);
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
    if (!in_parts) return;
    const float share = softmax.share(m, half);
#pragma unroll
    for (int piece = 0; piece < Shape::size / 8; ++piece) {
      store_pack(
          parts.y + (line * Shape::size) + own_column(piece, 0),
          Pack<float, 2>{{y[m][piece][2 * half] * share, y[m][piece][(2 * half) + 1] * share}});
    }
  });
  if (in_parts) return;
  mover.template store<Shape::size>(
      y, [&](int m, int half) { return softmax.share(m, half); }, q.from(top), rows - top, 0,
      [&](int row) {
        return job.y.at(sequence.batch, sequence.start + query_of(top + row), head_of(top + row));
      });
}

// A block takes one query's head. Its threads go across that in fours, and down the parts.
template <class T>
__global__ void __launch_bounds__(block_threads)
    merge_parts(const __grid_constant__ AttentionOperands<T> job, Parts parts, int count,
                int size) {
  follow_predecessor();
  const Team team(block_threads);
  const Index line = blockIdx.x;
  const float* log_sums = parts.log_sums + (line * count);
  const float own = team.lane < count ? log_sums[team.lane] : least<float>();
  const float peak = fmaxf(team.max(own), std::numeric_limits<float>::lowest());
  const float total = team.sum(falling_exp(own - peak));

  const int across = size / 4;
  Pack<float, 4> sums{};
#pragma unroll 4
  for (int part = team.lane / across; part < count; part += block_threads / across) {
    const auto terms =
        load_pack<4>(parts.y + (((line * count) + part) * size) + (team.lane % across * 4));
    const float weight = falling_exp(log_sums[part] - peak);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums.at[j] = fmaf(weight, terms.at[j], sums.at[j]);
  }
  __shared__ __align__(16) std::array<float, 4 * block_threads> of_thread;
  store_pack(&of_thread[4 * team.lane], sums);
  __syncthreads();
  if (team.lane >= job.size) return;
  float sum = 0;
  for (int at = team.lane; at < 4 * block_threads; at += size) sum += of_thread[at];
  const Index tokens = job.sequences.query_rows;
  job.y.at(line / tokens / job.heads, line % tokens, line / tokens % job.heads)[team.lane] =
      narrow<T>(total == 0 ? 0 : sum / total);
  if (team.lane == 0) job.log_sums[line] = peak + logf(total);
}

template <class Shape>
void launch_blocks(Queue& queue, const AttentionOperands<typename Shape::T>& job,
                   const BlockOrder& order, bool in_packs, Parts parts) {
  launch_kernel(queue, attend<Shape>,
                {static_cast<unsigned>(order.blocks), Shape::threads, Shape::shared_bytes(1)}, job,
                order, HeadMover<Shape>{static_cast<int>(job.size), in_packs}, parts);
}

template <class T, int Size>
void launch_for_few(Queue& queue, const AttentionOperands<T>& job, bool in_packs) {
  constexpr int row_bytes = Size * sizeof(T);
  using Shape = Tiling<T, Size, 1, 1, std::min(8192 / row_bytes, 64)>;
  const Index rows = job.sequences.query_rows * job.group, keys = job.sequences.key_rows;
  const Index whole = BlockOrder(job.sequences, job.key_heads, 1, rows, Shape::own).blocks;
  // Several waves of blocks, so that the last, partly filled one costs little.
  const Index wanted =
      std::min<Index>(divide_up(Index{queue.sm_count()} * 24, whole), block_threads);
  Parts parts{.keys_each = static_cast<int>(divide_up(keys, wanted * 64) * 64)};
  const Index count = divide_up(keys, parts.keys_each);
  if (count > 1) {
    parts.y =
        reinterpret_cast<float*>(queue.scratch(job.lines() * count * (Size + 1) * sizeof(float)));
    parts.log_sums = parts.y + (job.lines() * count * Size);
  }
  launch_blocks<Shape>(queue, job, {job.sequences, job.key_heads, count, rows, Shape::own},
                       in_packs, parts);
  if (count > 1)
    launch_kernel(queue, merge_parts<T>, {static_cast<unsigned>(job.lines()), block_threads}, job,
                  parts, static_cast<int>(count), Size);
}

// Each is the largest that fits a thread's registers and 99 KiB of shared memory.
template <class T, int Size>
using ForwardTiling = Tiling<T, Size, 4, is_half<T> && (Size == 64 || Size == 128) ? 2 : 1,
                             std::min<int>(8192 / (Size * sizeof(T)), 64)>;

}  // namespace

bool try_attention(Queue& queue, const op::Attention& attention, std::span<const View> views,
                   Flag* flag) {
  return with_head_size(views[2], [&]<class T, int Size>(T, std::integral_constant<int, Size>) {
    const AttentionOperands<T> job(attention.scale, attention.mask, views, flag);
    const bool in_packs = heads_are_in_packs(views);
    if (!job.sequences.packed() && job.sequences.query_rows <= few_queries)
      return launch_for_few<T, Size>(queue, job, in_packs);
    using Shape = ForwardTiling<T, Size>;
    launch_blocks<Shape>(queue, job,
                         {job.sequences, job.heads, 1, job.sequences.query_rows, Shape::own},
                         in_packs, {});
  });
}

}  // namespace troupe::detail::kernels
