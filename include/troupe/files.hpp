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
using NamedTensors = std::map<std::string, Tensor>;

/// A cheap, thread-safe handle. It keeps the file open, so a later save does not disturb it.
class SafetensorsFile {
 public:
  /// Reads and checks only the header, which may have 16 MiB.
  explicit SafetensorsFile(const std::string& path);

  const Metadata& metadata() const;
  /// Sorted. Those of types that troupe lacks are listed too, and throw when they are read.
  std::vector<std::string> names() const;

  HostArray read(const std::string& name) const;
  Tensor read(const std::string& name, const Worker& worker) const;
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
/// The header may have 1 MiB.
HostArray load_npy(const std::string& path);
Tensor load_npy(const std::string& path, const Worker& worker);
/// The format has no bf16.
void save_npy(const std::string& path, const HostArray& array);
void save_npy(const std::string& path, const Tensor& tensor);

/// A safetensors file with the trainer's state, and the loader's seed and position if one is given.
/// Every process calls it, and that of rank 0 writes.
void save_checkpoint(const std::string& path, const DataParallel& trainer,
                     const Loader* loader = nullptr, const Metadata& metadata = {});
/// Every process calls it, with a file that it can read. Returns the metadata that was saved. If
/// the file does not fit, it throws and changes nothing.
Metadata load_checkpoint(const std::string& path, DataParallel& trainer, Loader* loader = nullptr);

}  // namespace troupe
