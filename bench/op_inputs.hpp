// Inputs that torch_inputs.py can make again, value for value, and samples of results for it to
// check.
#pragma once

#include <sstream>

#include <troupe/troupe.hpp>

#include "measure.hpp"

namespace bench {

struct Input {
  /// Reals are in (-2, 2). Half of the skewed indices are 0.
  enum class Values : std::uint8_t { real, positive, mask, indices, skewed, distinct };
  enum class Form : std::uint8_t {
    dense,
    /// It starts one element past an aligned address.
    unaligned,
    /// Its rows are three elements apart.
    padded,
    /// In memory, its last two axes are swapped, or the two before the last.
    transposed,
    permuted,
  };

  troupe::Shape shape;
  Form form = Form::dense;
  Values values = Values::real;
  /// Of indices.
  std::int64_t limit = 0;
};

class InputMaker {
 public:
  /// The values are the top bits of a quadratic, which wraps alike everywhere.
  InputMaker(const troupe::Worker& worker, std::int64_t most_elements) {
    const troupe::Tensor steps =
        worker.arange(0, most_elements + (64 * spacing)) * std::int64_t{0x1e3779b97f4a7c15};
    pool_ = cast(steps * (steps + std::int64_t{0x2545f4914f6cdd1d}), troupe::DType::f32) * 0x1p-62;
  }

  troupe::Tensors make(const std::vector<Input>& inputs, troupe::DType type) const {
    troupe::Tensors all;
    for (const Input& input : inputs) all.push_back(make(input, type, std::ssize(all)));
    return all;
  }

 private:
  static constexpr std::int64_t spacing = 1024;

  troupe::Tensor make(const Input& input, troupe::DType type, std::int64_t number) const {
    using Form = Input::Form;
    troupe::Shape stored = input.shape;
    const int last = stored.rank() - 1, swapped = input.form == Form::transposed ? last : last - 1;
    const bool swaps = input.form == Form::transposed || input.form == Form::permuted;
    if (swaps) std::swap(stored[swapped], stored[swapped - 1]);
    if (input.form == Form::padded) stored[last] += 3;
    const std::int64_t skipped = input.form == Form::unaligned ? 1 : 0,
                       count = stored.count() + skipped;
    const troupe::Tensor flat =
        values(input, slice(pool_, 0, number * spacing, (number * spacing) + count), type);
    const troupe::Tensor whole = reshape(slice(flat, 0, skipped, count), stored);
    return swaps ? transpose(whole, swapped, swapped - 1)
                 : slice(whole, last, 0, input.shape[last]);
  }

  static troupe::Tensor values(const Input& input, const troupe::Tensor& reals,
                               troupe::DType type) {
    using Values = Input::Values;
    if (input.values == Values::real) return cast(reals, type);
    if (input.values == Values::positive) return cast(abs(reals) + 0.25, type);
    if (input.values == Values::mask) return reals > 0;
    const troupe::Tensor sizes = input.values == Values::skewed ? relu(reals) : abs(reals);
    if (input.values == Values::distinct) return top_k(reals, reals.count()).positions;
    return cast(sizes * (static_cast<double>(input.limit) / 2.001), troupe::DType::i64);
  }

  troupe::Tensor pool_;
};

/// Prints a line of JSON, from which the PyTorch peer repeats a case and checks its results. `more`
/// has further fields, each with a comma after it.
inline void describe_case(const std::string& workload, const std::string& more, troupe::DType type,
                          const std::vector<Input>& inputs, const troupe::Tensors& results) {
  std::ostringstream line;
  const auto list = [&](const auto& items, const auto& print) {
    const char* separator = "";
    line << '[';
    for (const auto& item : items) {
      line << std::exchange(separator, ", ");
      print(item);
    }
    line << ']';
  };
  line << R"({"case": ")" << workload << "\", " << more << R"("type": ")" << to_string(type)
       << R"(", "inputs": )";
  list(inputs, [&](const Input& input) {
    line << '[' << input.shape << ", " << static_cast<int>(input.form) << ", "
         << static_cast<int>(input.values) << ", " << input.limit << ']';
  });
  line << R"(, "samples": )";
  list(results, [&](const troupe::Tensor& result) {
    const troupe::Tensor flat = reshape(contiguous(result), {-1});
    const troupe::Tensor some = slice(flat, 0, 0, flat.count(), (flat.count() / 61) | 1);
    list(cast(some, troupe::DType::f64).download<double>().get(), [&](double value) {
      require(std::isfinite(value), workload);
      line << value;
    });
  });
  std::puts((line.str() + '}').c_str());
}

/// For each call. One goes before the first event, so that the device is never waiting for the
/// host.
template <class Work>
Samples device_samples(const troupe::Worker& worker, int rounds, int calls, const Work& work) {
  work();
  std::vector<troupe::Event> events{worker.stream().record()};
  for (int round = 0; round < rounds; ++round) {
    for (int i = 0; i < calls; ++i) work();
    events.push_back(worker.stream().record());
  }
  Samples seconds;
  for (int round = 0; round < rounds; ++round)
    seconds.add(seconds_between(events[round], events[round + 1]) / calls);
  return seconds;
}

}  // namespace bench
