// safetensors and NumPy files, and checkpoints.
//
// What is wrong with a file is thrown as `ErrorCode::file`, with its name. A save is atomic: if it
// fails or is killed, the previous file stays whole. Tensors pass through the host in small pieces.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <troupe/data_parallel.hpp>

namespace troupe {

using Metadata = std::map<std::string, std::string>;

/// A cheap, thread-safe handle. It keeps the file open, so a later save does not disturb it.
class SafetensorsFile {
 public:
  /// Reads and checks only the header, which may have 16 MiB. `path` may also be an index, such as
  /// `model.safetensors.index.json`, and then it stands for all the files that this lists.
  explicit SafetensorsFile(const std::string& path);

  const Metadata& metadata() const;
  /// Sorted. Those of types that troupe lacks are listed too, and throw when they are read.
  std::vector<std::string> names() const;

  /// Of what `read` gives.
  Shape shape(const std::string& name) const;
  DType dtype(const std::string& name) const;

  HostArray read(const std::string& name) const;
  Tensor read(const std::string& name, const Worker& worker) const;
  /// Replicated, or split. Each worker gets only its part, and the host never holds the whole.
  Tensor read(const std::string& name, const Group& group,
              const std::optional<Split>& split = {}) const;
  NamedArrays read_all() const;

 private:
  struct State;
  const State& state() const;

  std::shared_ptr<const State> state_;
};

void save_safetensors(const std::string& path, const NamedArrays& arrays,
                      const Metadata& metadata = {});
void save_safetensors(const std::string& path, const NamedTensors& tensors,
                      const Metadata& metadata = {});

/// Takes every version of the format, both byte orders and Fortran order.
/// The header may have 1 MiB. Here and in safetensors, u16 becomes i32, and u32 and u64 become i64.
HostArray load_npy(const std::string& path);
Tensor load_npy(const std::string& path, const Worker& worker);
/// For an array that is larger than memory: the system reads the parts that are used. It takes
/// files as `save_npy` writes them. Writing to the array leaves the file alone, and troupe's saves
/// leave the array alone. If another program shortens the file, reading past its end raises SIGBUS.
HostArray map_npy(const std::string& path);
/// The format has no bf16.
void save_npy(const std::string& path, const HostArray& array);
void save_npy(const std::string& path, const Tensor& tensor);

/// Of the ids in a raw file. The low byte comes first.
enum class TokenType : std::uint8_t { u8, u16, u32, u64, i8, i16, i32, i64 };

/// Token ids in a file of any size. A cheap, thread-safe handle, which holds none of them in
/// memory.
class TokenFile {
 public:
  /// An `.npy` file of integers in any shape, a file of llm.c's, or raw ids of this type. With no
  /// type, raw ids are u16, and it throws if the file looks like anything else.
  explicit TokenFile(const std::string& path, std::optional<TokenType> type = std::nullopt);

  std::int64_t size() const;
  /// As a vector of i32.
  HostArray read(std::int64_t first, std::int64_t count) const;

 private:
  struct State;
  const State& state() const;

  std::shared_ptr<const State> state_;
};

struct CheckpointOptions {
  /// Without them it has their checksums, and loads only where the frozen weights are the same.
  bool frozen_weights = true;
};

/// A safetensors file with the trainer's state, and the loader's seed and position if one is given.
/// Every process calls it, and that of rank 0 writes.
void save_checkpoint(const std::string& path, const DataParallel& trainer,
                     const Loader* loader = nullptr, const Metadata& metadata = {},
                     const CheckpointOptions& options = {});
/// Every process calls it, with a file that it can read. Returns the metadata that was saved. If
/// the file does not fit or is damaged, it throws and changes nothing. If it was saved with other
/// options, it warns.
Metadata load_checkpoint(const std::string& path, DataParallel& trainer, Loader* loader = nullptr);

/// The same for a plain loop. Either kind of trainer loads the other's checkpoints.
void save_checkpoint(const std::string& path, const Optimizer& optimizer,
                     const Loader* loader = nullptr, const Metadata& metadata = {},
                     const CheckpointOptions& options = {});
Metadata load_checkpoint(const std::string& path, Optimizer& optimizer, Loader* loader = nullptr);

}  // namespace troupe
