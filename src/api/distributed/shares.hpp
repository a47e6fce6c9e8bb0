// What trainers, servers and files need of tensors on a group, beyond the public calls.
//
// A tensor named `like` only says how a whole is placed. It may be undefined or plain, and then
// each part is the whole. A *member* counts the group's workers in this process.
#pragma once

#include <troupe/collectives.hpp>

namespace troupe::detail {

/// As `Tensor::parts`, but those of a replicated tensor can be written.
Tensors raw_parts(const Tensor& x);
/// The tensor on `group` that has these parts. `like` may be on another group of that size.
Tensor join_parts(const Group& group, const Tensor& like, Tensors parts);
/// The same for parts that are the whole's rows in turn. `rows` go by rank.
Tensor join_rows(const Group& group, const std::vector<std::int64_t>& rows, Tensors parts);
/// A copy of `x` on `group`, placed likewise. A group of one worker gets all of it.
Tensor place_on(const Group& group, const Tensor& like, const Tensor& x);

/// Copies what a member holds of `from`, which may be anywhere, to the plain tensor `to`.
void copy_part(const Tensor& to, const Tensor& from, const Tensor& like, std::size_t member);
/// The same in host memory. `put_part` goes the other way, and its `like` must be split.
HostArray part_of(const HostArray& whole, const Tensor& like, std::size_t member);
void put_part(const HostArray& whole, const HostArray& part, const Tensor& like,
              std::size_t member);
/// As `Worker::upload`, with no copy if nobody else has the array.
Tensor upload_own(const Worker& worker, HostArray array);
/// Overwrites a tensor on a group. A process that holds none of a split one may leave it out.
void upload_into(const Tensor& to, const HostArray& values);

}  // namespace troupe::detail
