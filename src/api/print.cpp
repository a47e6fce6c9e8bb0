// Prints a tensor, fetching only the elements that are shown.
#include <algorithm>
#include <cmath>
#include <ostream>

#include <troupe/ops/indexing.hpp>
#include <troupe/ops/views.hpp>

#include "api/send/call.hpp"
#include "api/send/observer.hpp"
#include "api/send/trace_mark.hpp"

namespace troupe {
namespace {

using detail::Call;
using detail::Index;

constexpr Index most_in_full = 200;

// Copies the two ends of every axis from `axis` on.
void copy_ends(const Call& call, const Tensor& to, const Tensor& from, int axis) {
  if (axis == from.rank()) return call.copy(to, from);
  const Index shown = to.size(axis);
  const Index size = from.size(axis);
  if (shown == size) return copy_ends(call, to, from, axis + 1);
  const Index end = shown / 2;
  copy_ends(call, slice(to, axis, 0, end), slice(from, axis, 0, end), axis + 1);
  copy_ends(call, slice(to, axis, end, shown), slice(from, axis, size - end, size), axis + 1);
}

// The same for a tensor on a group, whose other elements stay where they are.
Tensor ends_on_one_worker(Tensor x, const Shape& shown) {
  if (!x.split_axis()) return x.parts()[0];
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Index size = x.size(axis), end = shown[axis] / 2;
    if (shown[axis] != size)
      x = concatenate({slice(x, axis, 0, end), slice(x, axis, size - end, size)}, axis);
  }
  return x.to(x.parts()[0].worker());
}

std::vector<std::string> words_for(const Tensor& whole, const Shape& shown) {
  const detail::TracingPause pause;
  const Tensor tensor = ends_on_one_worker(whole, shown);
  const Call call("to_string", {&tensor});
  const DType type = tensor.dtype();
  const bool is_real = is_floating(type) || is_float8(type);
  const Tensor ends = call.make(shown, is_real ? DType::f64 : DType::i64);
  copy_ends(call, ends, tensor, 0);
  std::vector<std::string> words;
  if (is_real) {
    const int digits = detail::is_half_type(type) ? 4 : 6;
    for (const double value : ends.download<double>().get()) {
      words.push_back(std::isnan(value) ? "nan" : fmt::format("{:.{}g}", value, digits));
    }
  } else {
    for (const Index value : ends.download<Index>().get()) {
      words.push_back(type == DType::boolean ? fmt::format("{}", value != 0)
                                             : std::to_string(value));
    }
  }
  return words;
}

class Printer {
 public:
  explicit Printer(const Tensor& tensor) : whole_(tensor.shape()), shown_(whole_) {
    for (int axis = 0; axis < whole_.rank() && whole_.count() > most_in_full; ++axis) {
      shown_[axis] = std::min<Index>(whole_[axis], axis + 2 < whole_.rank() ? 2 : 6);
    }
    words_ = words_for(tensor, shown_);
    for (const std::string& word : words_) width_ = std::max(width_, word.size());
  }

  std::string print(int axis) {
    if (axis == shown_.rank()) return fmt::format("{:>{}}", words_[next_++], width_);
    const int inner = shown_.rank() - axis - 1;
    const std::string gap =
        inner == 0 ? ", " : (inner == 1 ? ",\n" : ",\n\n") + std::string(axis + 1, ' ');
    std::string text = "[";
    for (Index i = 0; i < shown_[axis]; ++i) {
      if (i > 0) text += gap;
      if (shown_[axis] < whole_[axis] && i == shown_[axis] / 2) text += "..." + gap;
      text += print(axis + 1);
    }
    return text + "]";
  }

 private:
  Shape whole_;
  Shape shown_;
  std::vector<std::string> words_;
  std::size_t width_ = 0;
  std::size_t next_ = 0;
};

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined tensor";
  const std::string heading = detail::describe(tensor) + "\n";
  if (tensor.count() == 0) return heading + "[]";
  // Fetching them would wait for processes that may not be printing.
  if (tensor.split_axis() && detail::placement_of(tensor).crosses_processes())
    return heading + "its values are in several processes";
  try {
    return heading + Printer(detail::as_constant(tensor)).print(0);
  } catch (const Error& error) {
    return heading + "failed: " + error.what();
  }
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace troupe
