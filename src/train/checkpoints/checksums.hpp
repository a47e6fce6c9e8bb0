// The array `checksums`, which shows whether a checkpoint is as it was saved.
#pragma once

#include <mutex>

#include "io/safetensors_writer.hpp"

namespace troupe::detail {

inline constexpr const char* checksums_name = "checksums";

/// What a file's `checksums` holds for one array.
std::int64_t checksum_in_blocks(const HostArray& array);
/// One for each array, in the order of their names, and then one for those names, the arrays' types
/// and shapes, and the metadata.
HostArray checksums_of(const std::map<std::string, std::int64_t>& sums, const ArrayForms& forms,
                       const Metadata& metadata);

/// Checks every array each time that it is read: against the file's checksums, or if it has none,
/// against the first reading.
class CheckedFile {
 public:
  /// Throws if the header does not match its checksum.
  CheckedFile(std::string path, SafetensorsFile opened, bool needs_checksums);

  HostArray read(const std::string& name);
  /// Reads them all, a few at a time.
  void check_all();

  const SafetensorsFile file;

 private:
  [[noreturn]] void refuse(const std::string& what) const;

  std::string path_;
  bool was_whole_ = false;
  std::mutex mutex_;
  std::map<std::string, std::int64_t> sums_;
};

}  // namespace troupe::detail
