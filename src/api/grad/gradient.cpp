// A first term is kept as it is, and the parts of a split are written side by side.
#include "api/grad/gradient.hpp"

#include <algorithm>
#include <numeric>

#include <troupe/troupe.hpp>

namespace troupe::detail {
namespace {

// Each new part is compared with all the others.
constexpr std::size_t most_parts = 64;

// `term` has the shape of `layout`. This gives its elements in the order in which they lie there.
Tensor in_memory_order(const Tensor& term, const Layout& layout) {
  if (layout.contiguous()) return term;
  std::vector<int> axes(layout.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](int axis) { return std::pair(-layout.strides[axis], axis); });
  return permute(term, axes);
}

}  // namespace

void Gradient::keep_in(Tensor destination, bool adds) {
  destination_ = std::move(destination);
  if (adds) values_ = destination_;
  is_owned_ = adds;
}

Tensor Gradient::new_values() const {
  return destination_.defined() ? destination_ : worker().empty({variable_->count}, type());
}

Tensor Gradient::view(const Layout& layout) const {
  Layout moved = layout;
  moved.offset += values_.offset();
  return view_of(values_, moved);
}

void Gradient::complete() {
  if (constant_) {
    values_ = filled({variable_->count}, *constant_);
    constant_.reset();
  }
  if (values_.defined() && parts_.empty()) return;
  Tensors kept;
  for (const Layout& part : parts_) kept.push_back(clone(view(part)));
  if (!values_.defined()) values_ = new_values();
  fill_(values_, 0);
  for (std::size_t i = 0; i < kept.size(); ++i) copy_(view(parts_[i]), kept[i]);
  parts_.clear();
  is_owned_ = true;
}

void Gradient::own() {
  complete();
  if (!std::exchange(is_owned_, true)) values_ = clone(values_);
}

std::optional<Room> Gradient::room_for(const Layout& layout, bool can_add) {
  // Too few elements were read for the terms to cover it.
  if (!exists() && !is_whole(layout) && variable_->elements_read < variable_->count) complete();
  if (exists() && parts_.empty())
    return can_add && is_owned_ ? std::optional(Room{view(layout), true}) : std::nullopt;
  if (!exists()) {
    values_ = new_values();
    is_owned_ = true;
    elements_in_parts_ = 0;
  }
  if (parts_.size() == most_parts ||
      std::ranges::any_of(parts_, [&](const Layout& part) { return may_share(part, layout); }))
    return std::nullopt;
  parts_.push_back(layout);
  elements_in_parts_ += layout.count();
  if (elements_in_parts_ == variable_->count) parts_.clear();
  return Room{view(layout)};
}

void Gradient::add(const Layout& layout, Tensor term) {
  if (term.worker() != worker()) term = term.to(worker());
  if (term.dtype() != type()) term = cast(term, type());
  if (is_whole(layout) && !destination_.defined() && !is_owned_) {
    term = in_memory_order(term, layout);
    const bool is_first = !exists();
    values_ = is_first ? term : read(Layout::row_major(term.shape())) + term;
    is_owned_ = !is_first;
    return;
  }
  const std::optional<Room> room = room_for(layout, /*can_add=*/true);
  if (!room) own();
  room && !room->adds ? copy_(view(layout), term) : add_(view(layout), term);
}

Tensor Gradient::filled(const Shape& shape, double constant) const {
  return broadcast_to(worker().full({}, constant, type()), shape);
}

bool Gradient::try_set(const Layout& view, double constant) {
  if (view.repeats() || !is_whole(view) || exists() || destination_.defined()) return false;
  constant_ = constant;
  return true;
}

Tensor Gradient::read(const Layout& layout) {
  complete();
  if (!values_.is_contiguous() && is_whole(layout) && layout.contiguous()) {
    if (const std::optional<Layout> same = layout_of(values_).reshaped(layout.shape))
      return view_of(values_, *same);
  }
  if (!values_.is_contiguous()) own();
  return view(layout);
}

void Gradient::zero(const Layout& layout) {
  own();
  fill_(view(layout), 0);
}

void Gradient::reset() { *this = Gradient(*variable_); }

Tensor Gradient::finish(const Shape& shape) {
  own();
  Tensor all = view(Layout::row_major(shape));
  reset();
  return all;
}

}  // namespace troupe::detail
