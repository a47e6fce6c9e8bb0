// A rank's values follow from the seed, so every process knows what all the others hold.
#include "support/collectives.hpp"

#include <cmath>

#include "mlp.hpp"

namespace troupe::test {

namespace {

class CollectiveRound {
 public:
  CollectiveRound(const Group& group, unsigned seed) : group_(group), seed_(seed), random_(seed) {
    type_ = all_types[seed % all_types.size()];
    op_ = static_cast<ReduceOp>(random_() % 5);
    if (op_ == ReduceOp::mean && !is_floating(type_)) op_ = ReduceOp::sum;
    if (op_ == ReduceOp::sum && type_ == DType::boolean) op_ = ReduceOp::max;
    root_ = static_cast<int>(random_() % group.size());
    const std::array<std::int64_t, 6> lengths{0, 1, 3, 17, 64, 1031};
    const Sizes sizes{group.size() * static_cast<std::int64_t>(1 + (random_() % 2)),
                      lengths.at(random_() % 6)};
    for (int rank = 0; rank < group.size(); ++rank) {
      // Sums and products of these are exact in every type.
      held_.push_back(tabulate(sizes, [&](const Sizes& /*at*/) {
        const auto value = static_cast<double>(random_() % 5) - 2;
        return type_ == DType::boolean ? static_cast<double>(value > 0) : rounded(value, type_);
      }));
    }
  }

  void check() const {
    SCOPED_TRACE(testing::Message() << "seed " << seed_ << ", " << to_string(type_) << ", op "
                                    << static_cast<int>(op_));
    Array total = combined();
    const int size = group_.size();
    Tensors x = placed();
    group_.all_reduce(x, op_);
    expect("all_reduce", x, [&](int /*rank*/) { return total; });
    group_.reduce(x = placed(), root_, op_);
    expect("reduce", x, [&](int rank) { return rank == root_ ? total : held_[rank]; });
    group_.broadcast(x = placed(), root_);
    expect("broadcast", x, [&](int /*rank*/) { return held_[root_]; });
    expect("all_gather", group_.all_gather(x = placed()),
           [&](int /*rank*/) { return joined(held_); });
    expect("reduce_scatter", group_.reduce_scatter(x, op_),
           [&](int rank) { return block(total, rank); });
    expect("the inputs", x, [&](int rank) { return held_[rank]; });
    expect("all_to_all", group_.all_to_all(x, seed_ % 2 == 0 ? x : Tensors{}), [&](int rank) {
      std::vector<Array> blocks;
      blocks.reserve(size);
      for (const Array& theirs : held_) blocks.push_back(block(theirs, rank));
      return joined(blocks);
    });
    x = placed();
    for (const Tensor& own : x) group_.send(own, (group_.rank_of(own.worker()) + 1) % size);
    for (const Tensor& own : x)
      group_.receive(own, (group_.rank_of(own.worker()) + size - 1) % size);
    expect("a ring of sends", x, [&](int rank) { return held_[(rank + size - 1) % size]; });
    group_.barrier().get();
  }

 private:
  Tensors placed() const {
    Tensors tensors;
    for (const Worker& worker : group_.workers())
      tensors.insert(
          tensors.begin(),
          Cases(worker, seed_ + worker.index()).place(held_[group_.rank_of(worker)], type_));
    return tensors;
  }

  Array combined() const {
    Array total = held_[0];
    for (std::int64_t i = 0; i < total.count(); ++i) {
      double& value = total.values[i];
      for (const Array& theirs : std::span(held_).subspan(1)) {
        const double other = theirs.values[i];
        value = op_ == ReduceOp::min       ? std::min(value, other)
                : op_ == ReduceOp::max     ? std::max(value, other)
                : op_ == ReduceOp::product ? value * other
                                           : value + other;
        if (type_ != DType::boolean) value = rounded(value, type_);
      }
      if (op_ == ReduceOp::mean) value = rounded(value / group_.size(), type_);
    }
    return total;
  }

  Array block(const Array& array, int index) const {
    const std::int64_t each = array.count() / group_.size();
    const auto first = array.values.begin() + (index * each);
    return {{array.sizes[0] / group_.size(), array.sizes[1]}, {first, first + each}};
  }

  static Array joined(const std::vector<Array>& parts) {
    Array all({parts[0].sizes[0] * std::ssize(parts), parts[0].sizes[1]}, std::vector<double>{});
    for (const Array& part : parts)
      all.values.insert(all.values.end(), part.values.begin(), part.values.end());
    return all;
  }

  void expect(const char* what, const Tensors& tensors,
              const std::function<Array(int)>& wanted) const {
    ASSERT_EQ(tensors.size(), group_.workers().size());
    for (const Tensor& tensor : tensors)
      EXPECT_TRUE(matches(tensor, wanted(group_.rank_of(tensor.worker())))) << what;
  }

  const Group& group_;
  unsigned seed_;
  std::mt19937 random_;
  DType type_;
  ReduceOp op_;
  int root_;
  std::vector<Array> held_;
};

}  // namespace

void check_collectives(const Group& group, unsigned seed, int rounds) {
  for (int round = 0; round < rounds; ++round)
    CollectiveRound(group, (seed * 1000) + round).check();
}

std::vector<Array> train_briefly(const Group& group, const DataParallelOptions& options, int steps,
                                 int width, bool by_hand) {
  const Worker first = group.workers()[0];
  // Only rank 0's start counts.
  const std::vector<Parameter> parameters =
      example::mlp_parameters(first, {784, width, width, 10}, 5 + group.rank_of(first));
  const auto backward = [](const Replica& replica, const Tensors& shard) {
    return example::mlp_backward(replica, 3, shard[0], shard[1]);
  };
  const auto forward = [&](const Weights& weights, const Tensors& shard) {
    Tensors listed;
    for (const Parameter& parameter : parameters) listed.push_back(weights[parameter.name]);
    return cross_entropy(example::mlp_forward(listed, shard[0]).back(), shard[1]).loss;
  };
  DataParallel trainer = by_hand ? DataParallel(group, parameters, backward, options)
                                 : DataParallel(group, parameters, forward, options);
  Generator generator{.seed = 9};
  for (int step = 0; step < steps; ++step) {
    // No number of workers divides 61, and a batch of 2 leaves some with nothing.
    const Tensor x = first.random({step == 7 ? 2 : 61, 784}, Uniform{}, DType::f32, &generator);
    trainer.step(shard(group, {x, argmax(slice(x, 1, 0, 10), 1)}), 0.002);
  }
  std::vector<Array> replicas;
  for (std::size_t member = 0; member < group.workers().size(); ++member) {
    Tensors weights = trainer.weights(member);
    for (Tensor& weight : weights) weight = reshape(weight, {-1});
    replicas.push_back(download(concatenate(weights)));
  }
  return replicas;
}

double distance(const Array& a, const Array& b) {
  double squares = 0;
  for (std::int64_t i = 0; i < a.count(); ++i) squares += std::pow(a.values[i] - b.values[i], 2);
  return std::sqrt(squares);
}

}  // namespace troupe::test
