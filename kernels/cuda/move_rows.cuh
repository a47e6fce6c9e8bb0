// Copies rows of bytes to and from places that a function gives.
#pragma once

#include "kernels/cuda/loose.cuh"
#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// A team of a warp or less takes one stretch of one row.
struct MoveTeams {
  static constexpr int units_each = 4;

  MoveTeams(RowMoves moves, Index units)
      : count(moves.count),
        bytes(moves.bytes),
        size(std::max(power_of_two(units, 1, 4),
                      power_of_two(divide_up(units, units_each), 1, warp_threads))),
        // A row of no bytes may still have an index to check.
        stretches(std::max<Index>(1, divide_up(units, Index{size} * units_each))) {}

  Grid grid() const { return Team::grid_for(count * stretches, size); }

  Index count, bytes;
  int size;
  Index stretches;
};

/// Calls move(to, from, the thread's first unit) for the team's row.
template <class Locate, class Move>
__device__ __forceinline__ void with_stretch(const MoveTeams& teams, const Locate& locate,
                                             const Move& move) {
  follow_predecessor();
  const Team team(teams.size);
  const Index row = teams.stretches == 1 ? team.index() : team.index() / teams.stretches;
  if (row >= teams.count) return;
  const RowMove places = locate(row);
  if (places.to == nullptr) return;
  move(places.to, places.from,
       ((team.index() - (row * teams.stretches)) * team.size * MoveTeams::units_each) + team.lane);
}

template <class Unit, class Locate>
__global__ void __launch_bounds__(block_threads)
    move_units(const __grid_constant__ MoveTeams teams, const __grid_constant__ Locate locate) {
  with_stretch(teams, locate, [&](std::byte* to, const std::byte* from, Index first) {
    const Index left = (teams.bytes / Index{sizeof(Unit)}) - first;
    std::array<Unit, MoveTeams::units_each> units{};
#pragma unroll
    for (int i = 0; i < MoveTeams::units_each; ++i) {
      if (from != nullptr && i * teams.size < left)
        units[i] = reinterpret_cast<const Unit*>(from)[first + (i * teams.size)];
    }
#pragma unroll
    for (int i = 0; i < MoveTeams::units_each; ++i) {
      if (i * teams.size < left) reinterpret_cast<Unit*>(to)[first + (i * teams.size)] = units[i];
    }
  });
}

/// Its units are the aligned words of the destination. Rows start and end on an `Edge`.
template <class Edge, class Locate>
__global__ void __launch_bounds__(block_threads)
    move_loose(const __grid_constant__ MoveTeams teams, const __grid_constant__ Locate locate) {
  with_stretch(teams, locate, [&](std::byte* to, const std::byte* from, Index first) {
    constexpr int edge = sizeof(Edge);
    const Nearby near((first * pack_bytes) - misalignment(to), teams.bytes);
    const int step = teams.size * pack_bytes;
    std::array<Fetch<true>, MoveTeams::units_each> fetches;
#pragma unroll
    for (int i = 0; i < MoveTeams::units_each; ++i) {
      if (from != nullptr) fetches[i] = {from + near.base, near.first + (i * step), near.count};
    }
#pragma unroll
    for (int i = 0; i < MoveTeams::units_each; ++i) {
      const int at = near.first + (i * step);
      write_masked(reinterpret_cast<Edge*>(to + near.base + at),
                   as_pack_of<Edge>(fetches[i].words()),
                   inside_mask<pack_size<Edge>>(at / edge, near.count / edge));
    }
  });
}

template <class Locate>
void launch_moves(Queue& queue, RowMoves moves, const Locate& locate) {
  const int unit = 1 << std::countr_zero(moves.address_bits | pack_bytes);
  const bool loose = unit < pack_bytes && moves.bytes > Index{16} * unit;
  const MoveTeams teams(moves, loose ? divide_up(moves.bytes + pack_bytes - unit, pack_bytes)
                                     : moves.bytes / (unit == 8 ? 4 : unit));
  const auto kernel =
      unit == pack_bytes ? move_units<uint4, Locate>
      : unit >= 4 ? (loose ? move_loose<std::uint32_t, Locate> : move_units<std::uint32_t, Locate>)
      : unit == 2 ? (loose ? move_loose<std::uint16_t, Locate> : move_units<std::uint16_t, Locate>)
                  : (loose ? move_loose<std::uint8_t, Locate> : move_units<std::uint8_t, Locate>);
  launch_kernel(queue, kernel, teams.grid(), teams, locate);
}

}  // namespace troupe::detail::kernels
