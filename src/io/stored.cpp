// Byte order, axis order, and streaming to and from a worker.
#include "io/stored.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>

namespace troupe::detail {

namespace {

constexpr std::int64_t file_piece_bytes = std::int64_t{4} << 20;

// Calls `visit` with views of at most a piece each, which follow each other in row-major order.
void for_each_piece(const Tensor& tensor, const std::function<void(const Tensor&)>& visit) {
  const std::int64_t bytes = tensor.count() * static_cast<std::int64_t>(size_of(tensor.dtype()));
  if (bytes <= file_piece_bytes) return visit(tensor);
  const std::int64_t rows = tensor.size(0);
  const std::int64_t step = file_piece_bytes / (bytes / rows);
  for (std::int64_t row = 0; row < rows; row += std::max<std::int64_t>(step, 1))
    for_each_piece(
        step == 0 ? select(tensor, 0, row) : slice(tensor, 0, row, std::min(rows, row + step)),
        visit);
}

// Reads from this element on, as the file orders them.
void read_elements(const StoredArray& stored, const InputFile& file, std::int64_t first,
                   std::span<std::byte> bytes) {
  const std::size_t size = size_of(stored.type);
  file.read(stored.offset + (first * size), bytes);
  for (std::size_t at = 0; stored.big_endian && at < bytes.size(); at += size)
    std::ranges::reverse(bytes.subspan(at, size));
  if (stored.type != DType::boolean) return;
  for (std::byte& byte : bytes) byte = byte == std::byte{0} ? byte : std::byte{1};
}

}  // namespace

std::optional<std::uint64_t> StoredArray::bytes() const {
  auto total = static_cast<std::int64_t>(size_of(type));
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(total, std::max<std::int64_t>(size, 1), &total) ||
        total > std::int64_t{1} << 56)
      return std::nullopt;
  }
  return shape.count() * size_of(type);
}

HostArray StoredArray::read(const InputFile& file) const {
  HostArray array(shape, type);
  if (!fortran_order) {
    read_elements(*this, file, 0, array.bytes());
    return array;
  }
  const auto size = static_cast<std::int64_t>(size_of(type));
  std::array<std::int64_t, Shape::max_rank> position{}, strides{};
  for (std::int64_t axis = shape.rank() - 1, stride = size; axis >= 0;
       stride *= shape[static_cast<int>(axis--)])
    strides[axis] = stride;
  std::vector<std::byte> piece;
  std::byte* const values = array.bytes().data();
  for (std::int64_t done = 0, at = 0; done < shape.count(); done += std::ssize(piece) / size) {
    piece.resize(std::min(file_piece_bytes, (shape.count() - done) * size));
    read_elements(*this, file, done, piece);
    for (std::size_t from = 0; from < piece.size(); from += size) {
      std::memcpy(values + at, &piece[from], size);
      for (int axis = 0; axis < shape.rank(); ++axis) {
        at += strides[axis];
        if (++position[axis] < shape[axis]) break;
        at -= strides[axis] * shape[axis];
        position[axis] = 0;
      }
    }
  }
  return array;
}

Tensor StoredArray::read(const InputFile& file, const Worker& worker) const {
  Tensor tensor = worker.empty(shape, type);
  std::vector<int> axes(shape.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (fortran_order) std::ranges::reverse(axes);
  // Two buffers take turns, so that one is read while the other goes up.
  const std::int64_t most = std::min<std::int64_t>(
      shape.count(), file_piece_bytes / static_cast<std::int64_t>(size_of(type)));
  std::array buffers{worker.empty_pinned({most}, type), worker.empty_pinned({most}, type)};
  std::int64_t done = 0;
  for_each_piece(permute(tensor, axes), [&](const Tensor& piece) {
    const Tensor staged = slice(buffers[0], 0, 0, piece.count());
    read_elements(*this, file, done, staged.host_bytes().get());
    copy_(piece, reshape(staged, piece.shape()));
    done += piece.count();
    std::swap(buffers[0], buffers[1]);
  });
  return tensor;
}

void write_values(OutputFile& file, const HostArray& array) { file.write(array.bytes()); }

void write_values(OutputFile& file, const Tensor& tensor) {
  for_each_piece(tensor, [&](const Tensor& piece) { file.write(piece.download().get().bytes()); });
}

}  // namespace troupe::detail
