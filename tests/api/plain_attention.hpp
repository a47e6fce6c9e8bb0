// Attention and its gradients in plain doubles, from the definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/array.hpp"

namespace troupe::test {

/// Some tokens of one of the batch.
struct PlainSequence {
  std::int64_t batch, start, queries, keys;
};

/// Arrays are [batch, tokens, heads, size].
class PlainAttention {
 public:
  PlainAttention(Array q, Array k, Array v, Array error,
                 const std::vector<PlainSequence>& sequences, bool causal, double scale)
      : q(std::move(q)), k(std::move(k)), v(std::move(v)), error(std::move(error)), scale_(scale) {
    for (const PlainSequence& each : sequences) {
      for (std::int64_t i = 0; i < each.queries; ++i) {
        for (std::int64_t head = 0; head < y.sizes[2]; ++head)
          attend(each, i, head, causal ? i + 1 + each.keys - each.queries : each.keys);
      }
    }
  }

  Array q, k, v, error;
  Array y{q.sizes}, q_grad{q.sizes}, k_grad{k.sizes}, v_grad{k.sizes};
  Array log_sums{{q.sizes[0], q.sizes[2], q.sizes[1]}, -std::numeric_limits<double>::infinity()};

 private:
  void attend(const PlainSequence& sequence, std::int64_t query, std::int64_t head,
              std::int64_t keys) {
    if (keys <= 0) return;
    const std::int64_t size = q.columns();
    const auto own = [&](Array& array) {
      return &array
                  .values[((((sequence.batch * q.sizes[1]) + sequence.start + query) * q.sizes[2]) +
                           head) *
                          size];
    };
    const auto of_key = [&](Array& array, std::int64_t key) {
      return &array.values[((((sequence.batch * k.sizes[1]) + sequence.start + key) * k.sizes[2]) +
                            (head / (q.sizes[2] / k.sizes[2]))) *
                           size];
    };
    const auto product = [&](const double* a, const double* b) {
      return std::inner_product(a, a + size, b, 0.0);
    };
    const auto add = [&](double* to, double times, const double* from) {
      for (std::int64_t i = 0; i < size; ++i) to[i] += times * from[i];
    };
    std::vector<double> weights(keys), pulls(keys);
    for (std::int64_t j = 0; j < keys; ++j) weights[j] = scale_ * product(own(q), of_key(k, j));
    const double peak = std::ranges::max(weights);
    double total = 0, mean_pull = 0;
    for (double& weight : weights) total += weight = std::exp(weight - peak);
    log_sums
        .values[(((sequence.batch * q.sizes[2]) + head) * q.sizes[1]) + sequence.start + query] =
        peak + std::log(total);
    for (std::int64_t j = 0; j < keys; ++j) {
      add(own(y), weights[j] /= total, of_key(v, j));
      mean_pull += weights[j] * (pulls[j] = product(own(error), of_key(v, j)));
    }
    for (std::int64_t j = 0; j < keys; ++j) {
      const double of_score = scale_ * weights[j] * (pulls[j] - mean_pull);
      add(own(q_grad), of_score, of_key(k, j));
      add(of_key(k_grad, j), of_score, own(q));
      add(of_key(v_grad, j), weights[j], own(error));
    }
  }

  double scale_;
};

}  // namespace troupe::test
