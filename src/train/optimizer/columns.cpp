// A stage's parts list their parameters in one order, but cut them into buckets each in its own
// way.
#include "train/optimizer/columns.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

/// Shows one bucket of a part's column at a time.
class BucketWindow {
 public:
  BucketWindow(const ModelPart& part, std::size_t column) : part_(&part), index_(part.index.get()) {
    const std::int64_t largest = std::ranges::max(index_->buckets, {}, &Span::size).size();
    for (const ModelState& copy : part.copies) {
      columns_.push_back(copy.column(column));
      if (part.is_sharded()) rooms_.push_back(copy.worker.empty({largest}));
    }
  }

  Tensor read(std::size_t parameter, std::size_t member) {
    if (!part_->is_sharded()) return index_->parameters[parameter].view(columns_[member]);
    if (move_to(parameter))
      gather_weights(part_->group, index_->in_shard(*bucket_).of(columns_), wholes());
    return index_->parameters[parameter].view(rooms_[member], bucket_->begin);
  }

  Tensor write(std::size_t parameter) {
    if (!part_->is_sharded()) return index_->parameters[parameter].view(columns_[0]);
    if (bucket_ != &index_->buckets[index_->bucket_of(parameter)]) store();
    if (move_to(parameter)) fill_(wholes()[0], 0);
    return index_->parameters[parameter].view(rooms_[0], bucket_->begin);
  }

  /// Hands what has been written to the shards.
  void store() const {
    if (bucket_ == nullptr) return;
    part_->group.broadcast(wholes(), 0);
    for (std::size_t i = 0; i < rooms_.size(); ++i) {
      copy_(index_->in_shard(*bucket_).of(columns_[i]),
            index_->piece_of({0, bucket_->size()}, part_->copies[i].shard).of(rooms_[i]));
    }
  }

 private:
  /// False if it is there already.
  bool move_to(std::size_t parameter) {
    const Span* wanted = &index_->buckets[index_->bucket_of(parameter)];
    return std::exchange(bucket_, wanted) != wanted;
  }
  Tensors wholes() const { return Span{0, bucket_->size()}.of(rooms_); }

  const ModelPart* part_;
  const FlatIndex* index_;
  Tensors columns_, rooms_;
  const Span* bucket_ = nullptr;
};

std::vector<BucketWindow> visit_column(
    std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& visit,
    const std::function<Tensor(BucketWindow&, std::size_t)>& open) {
  std::vector<BucketWindow> windows;
  for (const ModelPart& part : stage) windows.emplace_back(part, column);
  for (const FlatIndex::Bucket& bucket : stage[0].index->buckets_with(/*frozen=*/column == 0)) {
    for (const std::size_t parameter : bucket.parameters) {
      Tensors values;
      for (BucketWindow& window : windows) values.push_back(open(window, parameter));
      visit(parameter, values);
    }
  }
  return windows;
}

}  // namespace

void read_column(std::span<const ModelPart> stage, std::size_t column, std::size_t member,
                 const ColumnVisit& use) {
  visit_column(stage, column, use, [&](BucketWindow& window, std::size_t parameter) {
    return window.read(parameter, member);
  });
}

void write_column(std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& fill) {
  for (const BucketWindow& window : visit_column(stage, column, fill, &BucketWindow::write))
    window.store();
}

}  // namespace troupe::detail
