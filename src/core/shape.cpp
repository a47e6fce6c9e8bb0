// Building and printing shapes.
#include <ostream>

#include <troupe/core/error.hpp>
#include <troupe/core/shape.hpp>

namespace troupe {

Shape::Shape(std::span<const std::int64_t> sizes) {
  for (const std::int64_t size : sizes) push_back(size);
}

void Shape::throw_too_many_axes() {
  throw Error(ErrorCode::invalid_argument,
              "Shape: a tensor has at most 8 axes; merge some with reshape");
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << to_string(shape);
}

}  // namespace troupe
