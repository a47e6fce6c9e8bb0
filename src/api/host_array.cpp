// Checks a host array's sizes.
#include <algorithm>

#include <fmt/core.h>

#include <troupe/core/error.hpp>
#include <troupe/host_array.hpp>

namespace troupe {

namespace {

template <class... Arguments>
[[noreturn]] void reject_array(fmt::format_string<Arguments...> why, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              "HostArray: " + fmt::format(why, std::forward<Arguments>(arguments)...));
}

std::size_t checked_bytes(const Shape& shape, DType type) {
  if (type > detail::last_type) reject_array("{} is not a DType", static_cast<int>(type));
  auto bytes = static_cast<std::int64_t>(size_of(type));
  for (const std::int64_t size : shape) {
    if (size < 0) reject_array("the shape {} has a negative size", to_string(shape));
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes))
      reject_array("the shape {} is too large: its size overflows", to_string(shape));
  }
  return shape.count() * size_of(type);
}

}  // namespace

HostArray::HostArray(const Shape& shape, DType type)
    : shape_(shape), type_(type), has_allocated_(true) {
  const std::size_t bytes = checked_bytes(shape, type);
  try {
    // NOLINTNEXTLINE(*-avoid-c-arrays): one allocation, aligned for every type.
    data_ = std::make_shared_for_overwrite<std::int64_t[]>((bytes / 8) + 1);
  } catch (const std::bad_alloc&) {
    throw Error(ErrorCode::out_of_memory,
                fmt::format("HostArray: the host has no room for {}{}, which is {} bytes",
                            to_string(type), to_string(shape), bytes));
  }
}

HostArray::HostArray(std::shared_ptr<void> data, const Shape& shape, DType type)
    : shape_(shape), type_(type), data_(std::move(data)) {
  if (checked_bytes(shape, type) != 0 && !data_) reject_array("the data is null");
}

HostArray HostArray::unshared() && {
  if (has_allocated_ && data_.use_count() == 1) return std::move(*this);
  HostArray copy(shape_, type_);
  std::ranges::copy(bytes(), copy.bytes().begin());
  return copy;
}

void HostArray::fill_from(const void* values, std::size_t count) const {
  if (count != static_cast<std::size_t>(shape_.count()))
    reject_array("the shape {} needs {} values, but {} were given", to_string(shape_),
                 shape_.count(), count);
  std::copy_n(static_cast<const std::byte*>(values), bytes().size(), bytes().begin());
}

void HostArray::require_type(DType type) const {
  if (type != type_) reject_array("it holds {}, not {}", to_string(type_), to_string(type));
}

}  // namespace troupe
