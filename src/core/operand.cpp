// Packing and unpacking operands.
#include "core/operand.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace troupe::detail {
namespace {

struct Header {
  std::int32_t worker;
  Memory memory;
  DType type;
  Access access;
  std::uint8_t rank;
};

}  // namespace

// NOLINTBEGIN(*-member-init)
OperandList::OperandList(const OperandList& other) : spilled_(other.spilled_), size_(other.size_) {
  std::copy_n(other.words_.begin(), size_, words_.begin());
}

OperandList::OperandList(OperandList&& other) noexcept { *this = std::move(other); }
// NOLINTEND(*-member-init)

OperandList& OperandList::operator=(OperandList&& other) noexcept {
  spilled_ = std::move(other.spilled_);
  size_ = std::exchange(other.size_, 0);
  std::copy_n(other.words_.begin(), size_, words_.begin());
  return *this;
}

std::uint64_t* OperandList::spill(std::size_t words) {
  if (spilled_.use_count() != 1) {
    const std::span<const std::uint64_t> so_far = this->words();
    auto own = std::make_shared<std::vector<std::uint64_t>>();
    own->reserve(2 * (so_far.size() + words));
    own->assign(so_far.begin(), so_far.end());
    spilled_ = std::move(own);
    size_ = 0;
  }
  spilled_->resize(spilled_->size() + words);
  return &(*spilled_)[spilled_->size() - words];
}

void OperandList::push_back(const BufferSpec& buffer, DType type, Access access,
                            const Layout& layout) {
  const auto rank = static_cast<std::uint8_t>(layout.rank());
  const std::size_t words = 4 + (std::size_t{2} * rank);
  const bool fits = !spilled_ && size_ + words <= words_.size();
  std::uint64_t* word = fits ? &words_[std::exchange(size_, size_ + words)] : spill(words);
  *word++ = std::bit_cast<std::uint64_t>(Header{buffer.worker, buffer.memory, type, access, rank});
  *word++ = buffer.id;
  *word++ = buffer.bytes;
  *word++ = layout.offset;
  for (int axis = 0; axis < rank; ++axis) {
    *word++ = layout.shape[axis];
    *word++ = layout.strides[axis];
  }
}

bool OperandList::mentions(BufferId id) const {
  const std::span<const std::uint64_t> all = words();
  for (std::size_t at = 0; at < all.size(); at += 4 + (2 * std::bit_cast<Header>(all[at]).rank)) {
    if (all[at + 1] == id) return true;
  }
  return false;
}

void OperandList::unpack(std::vector<Operand>& operands) const {
  operands.clear();
  const std::uint64_t* word = words().data();
  const std::uint64_t* const end = word + words().size();
  while (word != end) {
    const auto header = std::bit_cast<Header>(word[0]);
    Operand& operand = operands.emplace_back();
    operand.buffer = {word[1], word[2], header.worker, header.memory};
    operand.type = header.type;
    operand.access = header.access;
    operand.layout.offset = static_cast<Index>(word[3]);
    word += 4;
    for (int axis = 0; axis < header.rank; ++axis, word += 2) {
      operand.layout.push_back(static_cast<Index>(word[0]), static_cast<Index>(word[1]));
    }
  }
}

}  // namespace troupe::detail
