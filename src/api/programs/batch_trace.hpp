// What a server must know of the ops that its model has sent for one size of batch.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <troupe/tensor.hpp>

#include "core/digest.hpp"

namespace troupe::detail {

/// A copy of the ops that the calling thread has recorded, from number `first` on. The strings are
/// ops' names.
class BatchTrace {
 public:
  static std::size_t count_so_far();
  /// The lots of these plain tensors that the products so far multiply by one input, or add to
  /// those products, by their numbers. It leaves out tensors that share a storage.
  static std::vector<std::vector<std::size_t>> siblings_among(const Tensors& weights);
  /// The lots of these plain tensors that share a storage which the ops so far read only as the
  /// right side of products.
  static std::vector<std::vector<std::size_t>> only_multiplied_among(const Tensors& weights);
  /// `inputs` and `outputs` have a row for each row or token of the batch, or an output has one for
  /// each sequence. `starts` and `positions` are undefined for a model of rows.
  BatchTrace(std::size_t first, const Tensors& inputs, const Tensor& starts,
             const Tensor& positions, const Tensors& outputs);

  /// The first op that writes a tensor which was made before the recording.
  const char* outside_writer() const;
  /// The first op that drops elements at random.
  const char* dropout() const;
  bool draws() const;
  /// Whether any op has a half type or uses TF32.
  bool rounds_coarsely() const;
  bool reads(const Tensor& tensor) const;
  /// Whether it reads a storage of this many elements that it has not made, and that `known` lacks.
  bool reads_another_of(std::int64_t count, const Tensors& known) const;
  /// Equal for the same kinds of ops in the same order, whatever their sizes.
  std::size_t outline() const;
  /// Equal for two sizes of batch if they also use the same numbers, `arange`s and parts of
  /// weights.
  Digest constants() const;

  struct Mixing {
    /// Set if an answer has values of another request, or of the padding. Empty if no one op is to
    /// blame, as when rows only change places.
    std::optional<std::string> op{};
    /// False if it could not follow some op, such as a `launch`.
    bool is_certain = true;
  };
  /// Follows each element from the inputs to the outputs, in a batch of up to three requests of
  /// these lengths. It runs nothing, so the weights' values do not matter. `pooled` says which
  /// outputs have a row for each sequence.
  Mixing find_mixing(const std::vector<std::int64_t>& lengths,
                     const std::vector<bool>& pooled) const;

  struct Ops;

 private:
  std::shared_ptr<const Ops> ops_;
};

}  // namespace troupe::detail
