// The steps that the rules share: cutting a replicated tensor, and combining parts.
#pragma once

#include <troupe/troupe.hpp>

#include "api/ops/group_rules.hpp"

namespace troupe::detail {

Shape shape_of_part(const GroupPlacement& placement, Shape shape, std::size_t member);
Tensor empty_on(const GroupPlacement& placement, const Shape& shape, DType type);
Tensor upload_parts(const char* name, const HostArray& array, const GroupPlacement& placement);

/// What `rank` holds of a plain tensor. It is a view unless the rank has several segments.
Tensor share_of(const Tensor& whole, int axis, const Partition& partition, int rank);
/// A replicated tensor, placed as given, with no communication. It may share its memory.
Tensor cut_to(const Tensor& x, const GroupPlacement& placement);
/// The members' segments: `visit(member, segment)`, in the order of the axis.
void for_own_segments(const GroupPlacement& placement,
                      const std::function<void(std::size_t, const Segment&)>& visit);

/// Adds up new tensors in place, one on each member, and returns them as one that is replicated.
Tensor sum_of_parts(const char* name, const Group& group, Tensors partials);
/// A term that changes no sum. Adding 0 would change -0.
inline Scalar nothing_in(DType type) { return is_floating(type) ? Scalar(-0.0) : Scalar(0); }
/// A split tensor, replicated.
Tensor gather_parts(const char* name, const Tensor& x);
/// Gives a new replicated tensor the values of rank 0.
void follow_rank_zero(const char* name, const Tensor& x);

/// A split tensor as [the axes before the split one, the rest]. It must be contiguous.
Tensor as_split_matrix(const Tensor& x);
/// Replicated indices as i64. If one is not below `limit`, they fail as a row gather would. Where
/// an all-reduce passes that on, one rank's check is enough, and gives the user one error.
Tensor checked_indices(const char* name, const Tensor& indices, Index limit,
                       std::optional<int> only_rank);

}  // namespace troupe::detail
