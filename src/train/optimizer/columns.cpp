// A stage's parts list their parameters in one order, but cut them into buckets each in its own
// way.
#include "train/optimizer/columns.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

Tensors column_of_each(const ModelPart& part, std::size_t column) {
  Tensors flats;
  for (const ModelState& copy : part.copies) flats.push_back(copy.columns[column]);
  return flats;
}

std::vector<BucketWindow> visit_column(
    std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& visit,
    const std::function<Tensor(BucketWindow&, std::size_t)>& open, bool with_frozen = true) {
  const FlatIndex& index = *stage[0].index;
  std::vector<BucketWindow> windows;
  for (const ModelPart& part : stage) windows.emplace_back(part, column);
  for (const FlatIndex::Bucket& bucket : index.buckets_of(index.columns[column])) {
    for (const std::size_t parameter : bucket.parameters) {
      if (!with_frozen && index.parameters[parameter].treatment.frozen) continue;
      Tensors values;
      for (BucketWindow& window : windows) values.push_back(open(window, parameter));
      visit(parameter, values);
    }
  }
  return windows;
}

}  // namespace

BucketWindow::BucketWindow(const ModelPart& part, const FlatIndex::Column& column, Tensors flats)
    : part_(&part), index_(part.index.get()), column_(&column), flats_(std::move(flats)) {}
BucketWindow::BucketWindow(const ModelPart& part, std::size_t column)
    : BucketWindow(part, part.index->columns[column], column_of_each(part, column)) {}

bool BucketWindow::move_to(std::size_t parameter) {
  const Span* wanted = &index_->buckets[index_->bucket_of(parameter)];
  if (std::exchange(bucket_, wanted) == wanted) return false;
  rooms_.clear();
  for (const Tensor& flat : flats_)
    rooms_.push_back(flat.worker().empty({wanted->size()}, flat.dtype()));
  return true;
}

Tensor BucketWindow::read(std::size_t parameter, std::size_t copy) {
  const FlatIndex::Entry& entry = index_->parameters[parameter];
  if (flats_.empty()) return {};
  if (column_->shards == 1) return entry.view(flats_[copy], column_->begin);
  if (move_to(parameter))
    gather_weights(part_->group, column_->holding(*bucket_).of(flats_), rooms_);
  return entry.view(rooms_[copy], bucket_->begin);
}

Tensor BucketWindow::write(std::size_t parameter) {
  if (flats_.empty() || column_->shards == 1) return read(parameter, 0);
  if (bucket_ != &index_->buckets[index_->bucket_of(parameter)]) store();
  if (move_to(parameter)) fill_(rooms_[0], 0);
  return index_->parameters[parameter].view(rooms_[0], bucket_->begin);
}

void BucketWindow::store() const {
  if (bucket_ == nullptr) return;
  part_->group.broadcast(rooms_, 0);
  for (std::size_t i = 0; i < rooms_.size(); ++i) {
    copy_(column_->holding(*bucket_).of(flats_[i]),
          index_->piece_of({0, bucket_->size()}, part_->copies[i].shard).of(rooms_[i]));
  }
}

Tensors fetch_to_all(const Group& everyone, const ModelPart& part, const Shape& shape, DType type,
                     const Tensor& own) {
  Tensors all;
  for (const Worker& worker : everyone.workers())
    all.push_back(everyone.rank_of(worker) == part.first_rank ? clone(own)
                                                              : worker.empty(shape, type));
  everyone.broadcast(all, part.first_rank);
  return all;
}

void read_column(std::span<const ModelPart> stage, std::size_t column, std::size_t copy,
                 const ColumnVisit& use) {
  visit_column(stage, column, use, [&](BucketWindow& window, std::size_t parameter) {
    return window.read(parameter, copy);
  });
}

void write_column(std::span<const ModelPart> stage, std::size_t column, const ColumnVisit& fill,
                  bool with_frozen) {
  for (const BucketWindow& window :
       visit_column(stage, column, fill, &BucketWindow::write, with_frozen))
    window.store();
}

}  // namespace troupe::detail
