// Each read goes to the system's cache of the file. A mapping would do the same, but would end the
// process if the file shrank.
#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include <troupe/files.hpp>

#include "io/identify.hpp"
#include "io/npy.hpp"

namespace troupe {

struct TokenFile::State {
  explicit State(const std::string& path) : file(path) {
    refuse_placeholder(file);
    if (path.ends_with(".npy") || starts_as_npy(file)) {
      stored = open_npy(file);
    } else {
      if (file.size() % 2 != 0)
        file.fail(fmt::format("it has {} bytes, an odd number, so it is not raw u16", file.size()));
      stored.shape = {static_cast<std::int64_t>(file.size() / 2)};
      stored.widen_from(2);
    }
    if (is_floating(stored.type) || stored.type == DType::boolean)
      file.fail(fmt::format("it holds {}, and token ids are integers", to_string(stored.type)));
    if (stored.fortran_order && stored.shape.rank() > 1)
      file.fail("it is in Fortran order; save it as one row");
  }

  template <class T>
  void narrow(const HostArray& from, std::span<std::int32_t> to) const {
    std::ranges::transform(from.values<T>(), to.begin(), [&](T id) {
      if (!std::in_range<std::int32_t>(id))
        file.fail(fmt::format("it has the token id {}, which is too large for i32", id));
      return static_cast<std::int32_t>(id);
    });
  }

  detail::InputFile file;
  detail::StoredArray stored;
};

TokenFile::TokenFile(const std::string& path) : state_(std::make_shared<const State>(path)) {}

const TokenFile::State& TokenFile::state() const {
  if (!state_)
    throw Error(ErrorCode::invalid_argument, "TokenFile: this handle has been moved from");
  return *state_;
}

std::int64_t TokenFile::size() const { return state().stored.shape.count(); }

HostArray TokenFile::read(std::int64_t first, std::int64_t count) const {
  if (first < 0 || count < 0 || first > size() - count) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("TokenFile: {} tokens from {} on are not all among its {}", count,
                            first, size()));
  }
  HostArray as_stored({count}, state_->stored.type);
  state_->stored.read_elements(state_->file, first, as_stored.bytes());
  if (as_stored.dtype() == DType::i32) return as_stored;
  HostArray ids({count}, DType::i32);
  const std::span to = ids.values<std::int32_t>();
  if (as_stored.dtype() == DType::u8) state_->narrow<std::uint8_t>(as_stored, to);
  if (as_stored.dtype() == DType::i8) state_->narrow<std::int8_t>(as_stored, to);
  if (as_stored.dtype() == DType::i16) state_->narrow<std::int16_t>(as_stored, to);
  if (as_stored.dtype() == DType::i64) state_->narrow<std::int64_t>(as_stored, to);
  return ids;
}

}  // namespace troupe
