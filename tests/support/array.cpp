// The reference arrays, and the random cases that are made of them.
#include "support/array.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace troupe::test {
namespace {

// What lies between and around the elements of a view.
constexpr double filler = 1;

template <class Visit>
auto with_host_type(DType type, const Visit& visit) {
  // clang-format off
  switch (type) {
    case DType::boolean: return visit(bool{});
    case DType::u8: return visit(std::uint8_t{});
    case DType::i8: return visit(std::int8_t{});
    case DType::i16: return visit(std::int16_t{});
    case DType::i32: return visit(std::int32_t{});
    case DType::i64: return visit(std::int64_t{});
    case DType::f16: return visit(Half{});
    case DType::bf16: return visit(BFloat16{});
    case DType::f32: return visit(float{});
    default: return visit(double{});
  }
  // clang-format on
}

template <class T>
using Through = std::conditional_t<std::is_class_v<T>, float, T>;

std::int64_t count_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
}

Array download_contiguous(const Tensor& tensor) {
  Array array(Sizes(tensor.shape().begin(), tensor.shape().end()));
  with_host_type(tensor.dtype(), [&]<class T>(T) {
    using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;
    std::ranges::transform(tensor.download<Stored>().get(), array.values.begin(), [](Stored value) {
      return static_cast<double>(static_cast<Through<Stored>>(value));
    });
  });
  return array;
}

// Where each element of a view lies in its storage.
std::vector<std::int64_t> places_of(const Tensor& view) {
  Sizes strides(view.rank());
  for (int axis = 0; axis < view.rank(); ++axis) strides[axis] = view.stride(axis);
  std::vector<std::int64_t> places;
  for_each_position({view.shape().begin(), view.shape().end()}, [&](const Sizes& position) {
    places.push_back(
        std::inner_product(position.begin(), position.end(), strides.begin(), view.offset()));
  });
  return places;
}

}  // namespace

Array::Array(Sizes sizes, double value)
    : sizes(std::move(sizes)), values(count_of(this->sizes), value) {}

double Array::at(const Sizes& position) const {
  const std::size_t skipped = position.size() - sizes.size();
  std::int64_t index = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    index = (index * sizes[axis]) + (sizes[axis] == 1 ? 0 : position[skipped + axis]);
  }
  return values[index];
}

void for_each_position(const Sizes& sizes, const std::function<void(const Sizes&)>& visit) {
  Sizes position(sizes.size());
  for (std::int64_t left = count_of(sizes); left > 0; --left) {
    visit(position);
    for (std::size_t axis = sizes.size(); axis-- > 0;) {
      if (++position[axis] < sizes[axis]) break;
      position[axis] = 0;
    }
  }
}

Array tabulate(const Sizes& sizes, const std::function<double(const Sizes&)>& value) {
  Array array(sizes, std::vector<double>{});
  for_each_position(sizes, [&](const Sizes& position) { array.values.push_back(value(position)); });
  return array;
}

double epsilon(DType type) {
  if (!is_floating(type)) return 0;
  return type == DType::f16    ? 0x1p-10
         : type == DType::bf16 ? 0x1p-7
         : type == DType::f32  ? 0x1p-23
                               : 0x1p-52;
}

double rounded(double value, DType type) {
  if (type == DType::boolean) return value != 0 ? 1 : 0;
  if (!is_floating(type)) {
    return with_host_type(type, [&]<class T>(T) {
      return static_cast<double>(static_cast<Through<T>>(static_cast<std::int64_t>(value)));
    });
  }
  if (type == DType::f64 || !std::isfinite(value) || value == 0) return value;
  const int exponent = std::max(std::ilogb(value), type == DType::f16 ? -14 : -126);
  const double step = std::ldexp(epsilon(type), exponent);
  const double nearest = std::nearbyint(value / step) * step;
  return std::abs(nearest) >= (type == DType::f16 ? 0x1p16 : 0x1p128) ? value * INFINITY : nearest;
}

Tensor upload(const Worker& worker, const Array& array, DType type) {
  return with_host_type(type, [&]<class T>(T) {
    const auto values =
        std::make_unique<T[]>(array.count());  // NOLINT(*-avoid-c-arrays): of bool too
    std::ranges::transform(array.values, values.get(), [](double value) {
      return static_cast<T>(static_cast<Through<T>>(value));
    });
    return worker.upload(std::span(values.get(), array.count()), array.shape());
  });
}

Array download(const Tensor& tensor) {
  if (tensor.is_contiguous()) return download_contiguous(tensor);
  const Array storage = download_contiguous(storage_view(tensor));
  Array array({tensor.shape().begin(), tensor.shape().end()}, std::vector<double>{});
  for (const std::int64_t place : places_of(tensor))
    array.values.push_back(storage.values.at(place));
  return array;
}

Tolerance tolerance_of(DType type, double absolute_scale) {
  if (!is_floating(type)) return {};
  const double arithmetic = 16 * epsilon(type == DType::f64 ? type : DType::f32);
  const double least = type == DType::f16 ? 0x1p-24 : 1e-37;
  return {epsilon(type) + arithmetic, least + (arithmetic * absolute_scale)};
}

testing::AssertionResult matches(const Array& actual, const Array& expected, Tolerance tolerance) {
  if (actual.sizes != expected.sizes) {
    return testing::AssertionFailure()
           << "the shape is " << actual.shape() << ", not " << expected.shape();
  }
  for (std::int64_t i = 0; i < actual.count(); ++i) {
    const double got = actual.values[i];
    const double want = expected.values[i];
    const bool close =
        std::isfinite(want) &&
        std::abs(got - want) <= tolerance.absolute + (tolerance.relative * std::abs(want));
    if (!close && got != want && !(std::isnan(got) && std::isnan(want))) {
      return testing::AssertionFailure()
             << "element " << i << " of " << actual.shape() << " is " << got << ", not " << want;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult matches(const Tensor& actual, const Array& expected, Tolerance tolerance) {
  return matches(download(actual), expected, tolerance) << " (" << to_string(actual.dtype()) << ')';
}

std::int64_t Cases::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random_() % (high - low + 1));
}

Sizes Cases::sizes(int min_rank, int max_rank, std::int64_t most) {
  Sizes result(between(min_rank, max_rank));
  for (std::int64_t& size : result) {
    size = one_in(40) ? 0 : pick(Sizes{1, 2, 3, 5, 7, 8, 10, 16, 33, 64, 100, 257, 1024});
    if (size > most) size = between(1, std::clamp<std::int64_t>(most, 1, 4));
    most /= std::max<std::int64_t>(size, 1);
  }
  std::ranges::shuffle(result, random_);
  return result;
}

Sizes Cases::shrunk(Sizes sizes) {
  if (one_in(2)) return sizes;
  for (std::int64_t& size : sizes) size = one_in(3) ? 1 : size;
  sizes.erase(sizes.begin(), sizes.begin() + between(0, std::ssize(sizes) / 2));
  return sizes;
}

Array Cases::values(const Sizes& sizes, DType type, double low, double high) {
  Array array(sizes);
  std::uniform_real_distribution<double> uniform(low, high);
  for (double& value : array.values) {
    value = rounded(is_floating(type) ? uniform(random_) : std::round(uniform(random_)), type);
    if (type == DType::boolean) value = static_cast<double>(between(0, 1));
  }
  return array;
}

Array Cases::awkward_values(const Sizes& sizes, DType type) {
  if (!is_floating(type)) return one_in(2) ? values(sizes, type) : values(sizes, type, -3e4, 3e4);
  Array array = one_in(5) ? values(sizes, type, -9, -1) : values(sizes, type);
  if (one_in(4)) {
    for (double& value : array.values) value = std::round(value);
  }
  if (array.count() > 0 && one_in(2)) {
    for (const double special : {double{NAN}, double{INFINITY}, -double{INFINITY}, 0.0}) {
      for (int i = 0; i < 3 && one_in(2); ++i)
        array.values[between(0, array.count() - 1)] = special;
    }
  }
  return array;
}

Tensor Cases::place(const Array& array, DType type) {
  if (one_in(3)) return upload(worker_, array, type);
  const int rank = static_cast<int>(array.sizes.size());
  std::vector<int> slot(rank);
  std::iota(slot.begin(), slot.end(), 0);
  if (one_in(3)) std::ranges::shuffle(slot, random_);
  Sizes steps(rank);
  Sizes starts(rank);
  Sizes stored(rank);
  for (int axis = 0; axis < rank; ++axis) {
    const bool roomy = array.sizes[axis] > 2 || rank < 3;
    steps[axis] = roomy && one_in(8) ? 2 : 1;
    starts[axis] = roomy && one_in(4) ? between(1, 2) : 0;
    const std::int64_t padding = array.sizes[axis] >= 8 && one_in(3) ? 8 : 0;
    stored[slot[axis]] = starts[axis] + (array.sizes[axis] * steps[axis]) + padding;
  }
  const std::int64_t lead = one_in(3) ? between(1, 8) : 0;

  Array storage({lead + count_of(stored)}, filler);
  Sizes place(rank);
  for_each_position(array.sizes, [&](const Sizes& position) {
    for (int axis = 0; axis < rank; ++axis)
      place[slot[axis]] = starts[axis] + (position[axis] * steps[axis]);
    std::int64_t index = 0;
    for (int i = 0; i < rank; ++i) index = (index * stored[i]) + place[i];
    storage.values[lead + index] = array.at(position);
  });

  const Tensor flat = slice(upload(worker_, storage, type), 0, lead, storage.count());
  Tensor view = permute(reshape(flat, Shape(stored)), slot);
  for (int axis = 0; axis < rank; ++axis) {
    view = slice(view, axis, starts[axis], starts[axis] + (array.sizes[axis] * steps[axis]),
                 steps[axis]);
  }
  return view;
}

testing::AssertionResult Cases::check(const std::function<Tensor(const Into&)>& op,
                                      const Array& expected, DType type, Tolerance tolerance) {
  const Tensor given = one_in(2) ? place(Array(expected.sizes, filler), type) : Tensor();
  const Tensor result = op(given.defined() ? into(given) : Into());
  if (result.dtype() != type)
    return testing::AssertionFailure() << "the type is " << to_string(result.dtype());
  if (!given.defined()) return matches(result, expected, tolerance);

  Array around = download(storage_view(given));
  for (const std::int64_t place : places_of(given)) around.values[place] = filler;
  if (!matches(around, Array(around.sizes, filler))) {
    return testing::AssertionFailure() << "it wrote outside its output, " << given.shape();
  }
  return matches(given, expected, tolerance);
}

testing::AssertionResult is_gradient(const Array& gradient,
                                     const std::function<double(const Array&)>& f, const Array& x) {
  constexpr double step = 1e-5;
  Array slopes(x.sizes);
  for (std::int64_t i = 0; i < x.count(); ++i) {
    Array moved = x;
    moved.values[i] = x.values[i] + step;
    const double above = f(moved);
    moved.values[i] = x.values[i] - step;
    slopes.values[i] = (above - f(moved)) / (2 * step);
  }
  return matches(gradient, slopes, {.relative = 1e-6, .absolute = 1e-7});
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double plain_gelu(double x) {
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x))));
}

double dot(const Array& a, const Array& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

}  // namespace troupe::test
