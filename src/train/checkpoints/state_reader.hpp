// A model's state as arrays by name, which say nothing of where it was. docs/files.md lists them.
#pragma once

#include "io/safetensors_writer.hpp"
#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// Of a parameter's array, for a `ModelState::column`.
std::string array_name(const Settings& settings, std::size_t column, const std::string& parameter);
std::int64_t bits_of(DType type);
/// Each part's share of a buffer, in the first replica.
Tensors kept_buffer(std::span<const ModelPart> stage, std::size_t buffer);
/// One row for each generator.
HostArray generator_rows(const std::vector<Generator>& generators);

/// Its caller keeps steps from being taken while it reads, and every process makes the same calls.
class StateReader {
 public:
  using Use = std::function<void(const std::string& name, const HostArray& array)>;

  /// `parts` are those of one replica. It blocks for the counts.
  explicit StateReader(std::span<const ModelPart> parts);

  ArrayForms forms() const;
  /// Shows each array, and holds only a few at a time. If `use` is empty or throws, it still takes
  /// part in the other processes' reading.
  void read(const Use& use) const;
  NamedArrays all() const;

  /// All but the weights, moments and buffers. The caller adds the generators.
  NamedArrays small;

 private:
  std::span<const ModelPart> parts_;
};

}  // namespace troupe::detail
