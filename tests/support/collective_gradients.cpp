// The objective is linear: rank r holds x = r + 1, and weighs its result by its own w = 2^r.
#include "support/collectives.hpp"

namespace troupe::test {

void check_collective_gradients(const Group& group) {
  const int size = group.size(), root = size - 1;
  const double all_weights = (1 << size) - 1;
  const Sizes sizes{size, 2};
  Tensors inputs;
  for (const Worker& worker : group.workers())
    inputs.push_back(worker.full(Shape(sizes), group.rank_of(worker) + 1));

  // `wanted` gives the gradient of a row of a rank's input. Rank `idle` does not use its result.
  const auto expect = [&](const char* what,
                          const std::function<Tensors(const Tensors&)>& collective,
                          const std::function<double(int rank, std::int64_t row)>& wanted,
                          int idle = -1) {
    const auto objective = [&](const Tensors& x) {
      Tensors own;
      for (const Tensor& each : x) own.push_back(clone(each));
      Tensor total = x[0].worker().zeros({});
      for (const Tensor& result : collective(own)) {
        const int rank = group.rank_of(result.worker());
        if (rank != idle) total = total + sum(result * (1 << rank)).to(total.worker());
      }
      return total;
    };
    for (const Tensor& gradient : value_and_grad(objective, inputs).gradients) {
      const int rank = group.rank_of(gradient.worker());
      EXPECT_TRUE(matches(
          gradient, tabulate(sizes, [&](const Sizes& at) { return wanted(rank, at[0]); }), {1e-6}))
          << what << ", rank " << rank;
    }
  };
  const auto in_place = [](auto call) {
    return [call](const Tensors& x) {
      call(x);
      return x;
    };
  };
  const auto sum_all = in_place([&](const Tensors& x) { group.all_reduce(x); });
  expect("all_reduce", sum_all, [&](int, std::int64_t) { return all_weights; });
  expect(
      "an unused result", sum_all, [&](int, std::int64_t) { return all_weights - (1 << root); },
      root);
  expect("a mean", in_place([&](const Tensors& x) { group.all_reduce(x, ReduceOp::mean); }),
         [&](int, std::int64_t) { return all_weights / size; });
  expect("reduce", in_place([&](const Tensors& x) { group.reduce(x, root); }),
         [&](int rank, std::int64_t) { return (1 << root) + (rank == root ? 0 : 1 << rank); });
  expect("broadcast", in_place([&](const Tensors& x) { group.broadcast(x, root); }),
         [&](int rank, std::int64_t) { return rank == root ? all_weights : 0; });
  expect(
      "all_gather", [&](const Tensors& x) { return group.all_gather(x); },
      [&](int, std::int64_t) { return all_weights; });
  expect(
      "reduce_scatter", [&](const Tensors& x) { return group.reduce_scatter(x); },
      [&](int, std::int64_t row) { return 1 << row; });
  expect(
      "all_to_all", [&](const Tensors& x) { return group.all_to_all(x); },
      [&](int, std::int64_t row) { return 1 << row; });
  expect("a ring of sends", in_place([&](const Tensors& x) {
           for (const Tensor& own : x) group.send(own, (group.rank_of(own.worker()) + 1) % size);
           for (const Tensor& own : x)
             group.receive(own, (group.rank_of(own.worker()) + size - 1) % size);
         }),
         [&](int rank, std::int64_t) { return 1 << ((rank + 1) % size); });
}

}  // namespace troupe::test
