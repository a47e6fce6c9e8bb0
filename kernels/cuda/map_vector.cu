// Element-wise kernels at memory speed, for f32, the half types and logic, in aligned rows.
#include "kernels/cuda/common.cuh"
#include "kernels/formulas.hpp"

namespace troupe::detail::kernels {
namespace {

// Two packs in flight for each argument hide the latency of memory.
constexpr int packs_per_thread = 2;
constexpr int block_packs = packs_per_thread * block_threads;

struct Argument {
  const void* data;
  Index row_stride;
  float constant;
  /// One value serves the whole row.
  bool repeats;
};

template <int Arity>
struct VectorMap {
  void* out;
  Index out_row_stride;
  Index packs;
  /// 0 if there is only one row.
  unsigned packs_per_row;
  /// Elements after the last pack of a single row.
  int tail;
  std::array<Argument, Arity> in;
};

template <int N, class T>
__device__ __forceinline__ Pack<float, N> fetch(const Argument& argument, const void* address) {
  Pack<float, N> values;
  const T* data = static_cast<const T*>(address);
  if (argument.repeats) {
    const float value = argument.data != nullptr ? narrow<float>(widen(*data)) : argument.constant;
#pragma unroll
    for (float& each : values.at) each = value;
  } else {
    const Pack<T, N> pack = load_pack<N>(data);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if constexpr (std::is_same_v<T, bool>) {
        values.at[j] = pack.at[j] ? 1.0F : 0.0F;
      } else if constexpr (std::is_integral_v<T>) {
        values.at[j] = pack.at[j];
      } else {
        values.at[j] = widen(pack.at[j]);
      }
    }
  }
  return values;
}

template <class F, class In, class Out, int N>
struct Piece {
  using First = std::conditional_t<F::selects, bool, In>;
  Out* out;
  std::array<const void*, F::arity> in;
  std::array<Pack<float, N>, F::arity> x;

  __device__ __forceinline__ void locate(const VectorMap<F::arity>& map, Index row, Index column) {
    out = static_cast<Out*>(map.out) + (row * map.out_row_stride) + column;
#pragma unroll
    for (int i = 0; i < F::arity; ++i) {
      const Argument& argument = map.in[i];
      const Index at = (row * argument.row_stride) + (argument.repeats ? 0 : column);
      in[i] = static_cast<const std::byte*>(argument.data) +
              (at * (i == 0 ? sizeof(First) : sizeof(In)));
    }
  }

  __device__ __forceinline__ void read(const VectorMap<F::arity>& map) {
    x[0] = fetch<N, First>(map.in[0], in[0]);
#pragma unroll
    for (int i = 1; i < F::arity; ++i) x[i] = fetch<N, In>(map.in[i], in[i]);
  }

  __device__ __forceinline__ void write() const {
    constexpr int n = F::arity;
    Pack<float, N> result;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      result.at[j] = evaluate<F>(x[0].at[j], x[1 % n].at[j], x[2 % n].at[j], x[3 % n].at[j]);
    }
    write_pack(out, narrow_pack<Out>(result));
  }
};

template <class F, class In, class Out, int N>
__global__ void __launch_bounds__(block_threads)
    map_vector(const __grid_constant__ VectorMap<F::arity> map) {
  const Index first = (Index{blockIdx.x} * block_packs) + threadIdx.x;

  std::array<Piece<F, In, Out, N>, packs_per_thread> pieces;
#pragma unroll
  for (int i = 0; i < packs_per_thread; ++i) {
    const Index pack = first + (Index{i} * block_threads);
    const Index row = map.packs_per_row != 0 ? static_cast<unsigned>(pack) / map.packs_per_row : 0;
    pieces[i].locate(map, row, (pack - row * map.packs_per_row) * N);
  }
  follow_predecessor();
#pragma unroll
  for (int i = 0; i < packs_per_thread; ++i) {
    if (first + (Index{i} * block_threads) < map.packs) pieces[i].read(map);
  }
#pragma unroll
  for (int i = 0; i < packs_per_thread; ++i) {
    if (first + (Index{i} * block_threads) < map.packs) pieces[i].write();
  }
  if (first < map.tail) {
    Piece<F, In, Out, 1> piece;
    piece.locate(map, 0, (map.packs * N) + first);
    piece.read(map);
    piece.write();
  }
}

template <class F, class In, class Out>
bool try_launch(Queue& queue, const MapPlan& plan) {
  constexpr int n = std::min(pack_size<In>, pack_size<Out>);
  const bool one_row = plan.rank == 1;
  const Index packs = plan.count / n;
  if (!one_row && (plan.sizes[0] % n != 0 || packs > std::numeric_limits<unsigned>::max())) {
    return false;
  }
  const auto packed = [&](const MapPlan::Slot& slot) {
    return slot.strides[0] == 1 && packs_align(slot.data, slot.type, slot.strides[1], n);
  };
  if (!packed(plan.out)) return false;

  VectorMap<F::arity> map{plan.out.data,
                          plan.out.strides[1],
                          packs,
                          one_row ? 0 : static_cast<unsigned>(plan.sizes[0] / n),
                          static_cast<int>(plan.count % n),
                          {}};
  for (int i = 0; i < F::arity; ++i) {
    const MapPlan::Slot& slot = plan.in[i];
    if (slot.strides[0] != 0 && !packed(slot)) return false;
    map.in[i] = {slot.data, slot.strides[1], constant_as<float>(slot.constant),
                 slot.strides[0] == 0};
  }
  const unsigned blocks = std::max(1U, blocks_for(packs, block_packs));
  launch_kernel(queue, map_vector<F, In, Out, n>, {blocks, block_threads}, map);
  return true;
}

// Calls `visit` if the type is one of those that get these kernels.
template <class Visit>
bool with_fast_type(DType type, const Visit& visit) {
  if (type == DType::f32) return visit(float{});
  if (type == DType::bf16) return visit(BFloat16{});
  return type == DType::f16 && visit(Half{});
}

bool try_conversion(Queue& queue, const MapPlan& plan) {
  return with_fast_type(plan.out.type, [&]<class Out>(Out) {
    const auto convert = [&]<class In>(In) {
      return try_launch<formula::Identity, In, Out>(queue, plan);
    };
    return plan.type == DType::u8 ? convert(std::uint8_t{}) : with_fast_type(plan.type, convert);
  });
}

struct TryFormula {
  Queue& queue;
  const MapPlan& plan;
  bool& launched;

  template <class F>
  void operator()(F /*formula*/) const {
    if constexpr (std::is_same_v<F, formula::Identity>) {
      launched = try_conversion(queue, plan);
    } else if constexpr (F::domain == Domain::boolean) {
      launched = try_launch<F, bool, bool>(queue, plan);
    } else {
      launched = with_fast_type(plan.type, [&]<class T>(T) {
        return try_launch<F, T, std::conditional_t<F::compares, bool, T>>(queue, plan);
      });
    }
  }
};

}  // namespace

bool try_vector_map(Queue& queue, const MapPlan& plan) {
  bool launched = false;
  if (plan.rank <= 2) Formulas::with(plan.formula, TryFormula{queue, plan, launched});
  return launched;
}

const void* some_vector_map() {
  return reinterpret_cast<const void*>(map_vector<formula::Add, float, float, 4>);
}

}  // namespace troupe::detail::kernels
