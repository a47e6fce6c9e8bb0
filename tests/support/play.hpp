// Seeded random programs, which give the same bits however troupe chooses to run them.
#pragma once

#include <random>

#include "support/fixture.hpp"

namespace troupe::test {

/// Element-wise ops of every kind on aliasing views, in place and through temporaries, on several
/// streams and workers. Between them come copies, collectives, draws, users' functions, and
/// products whose sums are exact.
class Play {
 public:
  static constexpr int streams = 3;

  /// The seed picks the shape, unless one is given, and the types.
  Play(const Runtime& runtime, unsigned seed, const Shape& shape = {});

  /// Sends the same ops each time. It calls `between` before each step.
  void perform(int steps, const std::function<void()>& between = [] {});
  /// The bits of all the lasting tensors as f64, with all NaNs alike.
  std::vector<std::uint64_t> outcome() const;

 private:
  struct Stock {
    /// One for each type, with a last axis that has room for many views.
    std::vector<Tensor> lasting;
    std::vector<Tensor> temporaries;
  };

  int pick(std::size_t count) { return static_cast<int>(random_() % count); }
  Tensor view(int worker, int type);
  Tensor input(bool may_broadcast = true);
  Into output();
  Tensor elementwise();
  Tensor interlude();

  unsigned seed_;
  std::mt19937 random_;
  Shape shape_;
  std::vector<DType> types_;
  std::vector<Stock> stocks_;
  /// Those of the current step.
  int worker_ = 0;
  int type_ = 0;
};

}  // namespace troupe::test
