// Reading and writing a column of a stage, such as its master weights, a parameter at a time.
//
// Shards pass their values through one bucket at a time, so no worker ever holds more. Every
// process makes the same calls.
#pragma once

#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// Gets a parameter's number, and what each of the stage's parts holds of it. Those tensors are its
/// own until the next call. They are undefined in a process that has no copy of the stage.
using ColumnVisit = std::function<void(std::size_t parameter, const Tensors& values)>;

/// On the workers of one of the copies.
void read_column(std::span<const ModelPart> stage, std::size_t column, std::size_t copy,
                 const ColumnVisit& use);
/// On those of the first. `ModelPart::spread` must follow.
void write_column(std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& fill,
                  bool with_frozen = true);

/// Where a replica is in several processes: gives each of `everyone`'s workers what a part's first
/// copy has of a parameter or a buffer. `own` is that, in the process that has the copy.
Tensors fetch_to_all(const Group& everyone, const ModelPart& part, const Shape& shape, DType type,
                     const Tensor& own);

/// Shows one bucket at a time of flat tensors that lie as a column does, one for each copy.
class BucketWindow {
 public:
  BucketWindow(const ModelPart& part, const FlatIndex::Column& column, Tensors flats);
  BucketWindow(const ModelPart& part, std::size_t column);

  Tensor read(std::size_t parameter, std::size_t copy);
  Tensor write(std::size_t parameter);
  /// Hands what has been written to the shards.
  void store() const;

 private:
  /// False if it is there already.
  bool move_to(std::size_t parameter);

  const ModelPart* part_;
  const FlatIndex* index_;
  const FlatIndex::Column* column_;
  /// With shards, the rooms hold the whole bucket.
  Tensors flats_, rooms_;
  const Span* bucket_ = nullptr;
};

}  // namespace troupe::detail
