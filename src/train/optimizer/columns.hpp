// Reading and writing a stage's master weights, or one of its moments, a parameter at a time.
//
// `column` is as for `ModelState::column`. Shards pass their values through one bucket at a time,
// so no worker ever holds more. Every process makes the same calls.
#pragma once

#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// Gets a parameter's number, and what each of the stage's parts holds of it. Those tensors are its
/// own until the next call.
using ColumnVisit = std::function<void(std::size_t parameter, const Tensors& values)>;

/// On the workers of one replica.
void read_column(std::span<const ModelPart> stage, std::size_t column, std::size_t member,
                 const ColumnVisit& use);
/// On those of the first. `ModelPart::spread` must follow.
void write_column(std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& fill);

}  // namespace troupe::detail
