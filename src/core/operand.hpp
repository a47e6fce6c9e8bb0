// What a command says about each tensor that it touches.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/view.hpp"

namespace troupe::detail {

/// Names a storage for the life of its runtime. Commands hold names, not references: the message
/// that drops a storage follows every command that uses it through the same ordered inbox.
using BufferId = std::uint64_t;

enum class Access : std::uint8_t {
  read,
  write,   ///< Every element is replaced, whatever it was.
  update,  ///< Read and written.
};

/// A storage. Its worker allocates it when a command first needs it.
struct BufferSpec {
  BufferId id = 0;
  std::size_t bytes = 0;
  int worker = 0;
  Memory memory = Memory::device;
};

struct Operand {
  BufferSpec buffer{};
  DType type = DType::u8;
  Access access = Access::read;
  Layout layout{};

  Range range() const { return layout.range(type); }
};

/// Operands packed into words, so that a command fills few cache lines on its way to the worker.
class OperandList {
 public:
  // The words past `size_` stay untouched, since touching them is the cost that this class avoids.
  OperandList() {}  // NOLINT(*-member-init, modernize-use-equals-default)
  OperandList(const OperandList& other);
  OperandList(OperandList&& other) noexcept;
  OperandList& operator=(OperandList&& other) noexcept;
  OperandList& operator=(const OperandList&) = delete;
  ~OperandList() = default;

  void push_back(const BufferSpec& buffer, DType type, Access access, const Layout& layout);
  bool mentions(BufferId id) const;
  /// Replaces the contents of `operands`.
  void unpack(std::vector<Operand>& operands) const;

 private:
  std::span<const std::uint64_t> words() const {
    return spilled_ ? std::span<const std::uint64_t>(*spilled_) : std::span(words_).first(size_);
  }
  /// Makes room for this many more words in `spilled_`.
  std::uint64_t* spill(std::size_t words);

  /// Holds all the words once `words_` is too small. Copies share it, since several workers that
  /// free a sender's memory at once would queue for a lock.
  std::shared_ptr<std::vector<std::uint64_t>> spilled_;
  std::size_t size_ = 0;
  std::array<std::uint64_t, 32> words_;
};

}  // namespace troupe::detail
