// What a trainer needs to know of the calls that its model makes, and to tell them.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <troupe/core/generator.hpp>
#include <troupe/ops/float8.hpp>
#include <troupe/tensor.hpp>

namespace troupe::detail {

class ModelWatch {
 public:
  /// While it lives, the calling thread's ops report to the watch.
  class Scope {
   public:
    explicit Scope(ModelWatch& watch);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    ModelWatch& watch_;
    ModelWatch* outer_;
  };

  /// A `cross_entropy` whose rows do not all count alike: it ignores a label, or weighs them.
  struct UnevenLoss {
    Tensor loss;
    std::optional<std::int64_t> ignored;
    bool is_mean;
    /// What their mean divides by.
    std::function<Tensor()> count;
  };

  /// Before each call of the model.
  void begin_call();
  /// In a step, a `Generator` of the user's only chooses a stream of draws. The place in that
  /// stream follows the worker's generator, which checkpoints hold. So this throws for one that has
  /// gone back to where it was, since its draws would not repeat.
  void note_draw(const Generator& generator);
  void forget_draws();

  /// See `troupe::is_evaluating`.
  bool evaluates = false;
  /// Set if large products are to be in 8 bits. `products` then gets each choice.
  std::optional<std::int64_t> float8_least_size;
  std::set<ProductChoice> products;
  /// Since `begin_call`.
  std::vector<UnevenLoss> uneven_losses;
  /// What all processes must have alike in this step. It joins the signature of each collective.
  std::string terms;

 private:
  /// Of the latest two calls.
  std::set<std::array<std::uint64_t, 3>> draws_, earlier_draws_;
};

}  // namespace troupe::detail
