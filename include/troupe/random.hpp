// Random numbers. A generator gives the same values on every worker and on both back ends, to
// rounding, whatever the tensor's strides.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include <troupe/core/generator.hpp>
#include <troupe/tensor.hpp>

namespace troupe {

/// In [low, high), also after rounding to the tensor's type.
struct Uniform {
  double low = 0;
  double high = 1;
};
struct Normal {
  double mean = 0;
  double stddev = 1;
};
/// The exponential of a `Normal{mean, stddev}`.
struct LogNormal {
  double mean = 0;
  double stddev = 1;
};
/// 1 with probability `p`, else 0. For tensors of any type.
struct Bernoulli {
  double p = 0.5;
};
struct Exponential {
  double rate = 1;
};
/// The number of trials up to and including the first success: 1, 2, ... Integer types work too.
struct Geometric {
  double p = 0.5;
};
struct Cauchy {
  double median = 0;
  double scale = 1;
};

using Distribution =
    std::variant<Uniform, Normal, LogNormal, Bernoulli, Exponential, Geometric, Cauchy>;

/// Fills `tensor`, and advances `generator`, or if that is null, the worker's own.
/// `Worker::random` makes a new tensor.
Tensor random_(const Tensor& tensor, const Distribution& distribution,
               Generator* generator = nullptr);

struct SampleOptions {
  /// Divides the logits. 0 always takes the greatest.
  double temperature = 1;
  /// Only so many of the greatest have a chance.
  std::optional<std::int64_t> top_k{};
};

/// Draws a position along the last axis, by the softmax of the logits. The result is i64, and loses
/// that axis.
Tensor sample(const Tensor& logits, const SampleOptions& options = {},
              Generator* generator = nullptr, const Into& out = {});

}  // namespace troupe
