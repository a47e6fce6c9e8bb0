// A model's state as arrays by name, which say nothing of where it was. docs/files.md lists them.
#pragma once

#include "io/safetensors_writer.hpp"
#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

std::int64_t bits_of(DType type);
/// Each part's share of a buffer, in its first copy. Undefined if there is none here.
Tensors kept_buffer(std::span<const ModelPart> stage, std::size_t buffer);
/// Of each frozen weight in f32, by name. `everyone` is as for a `StateReader`.
std::map<std::string, std::int64_t> frozen_checksums(std::span<const ModelPart> parts,
                                                     const std::optional<Group>& everyone);
/// One row for each generator.
HostArray generator_rows(const std::vector<Generator>& generators);

/// Its caller keeps steps from being taken while it reads, and every process makes the same calls.
class StateReader {
 public:
  using Use = std::function<void(const std::string& name, const HostArray& array)>;

  /// `everyone` is set if a process may lack some of the parts. It blocks for the counts.
  StateReader(std::span<const ModelPart> parts, std::optional<Group> everyone,
              const CheckpointOptions& options);

  ArrayForms forms() const;
  /// Shows each array, and holds only a few at a time. If `use` is empty or throws, it still takes
  /// part in the other processes' reading.
  void read(const Use& use) const;
  NamedArrays all() const;

  /// All but the weights, the rules' state and the buffers. The caller adds the generators.
  NamedArrays small;

 private:
  void add_counts(std::span<const ModelPart> stage, std::int64_t steps);
  bool saves(const FlatIndex::Entry& entry) const {
    return with_frozen_ || !entry.treatment.frozen;
  }

  std::span<const ModelPart> parts_;
  std::optional<Group> everyone_;
  bool with_frozen_;
  Tensor tallies_;
};

}  // namespace troupe::detail
