// The zip file that holds an exported program.
#pragma once

#include <map>
#include <vector>

#include "io/file.hpp"

namespace troupe::detail {

/// Entries go by their names within the archive's one folder. A name is never used as a path.
class Archive {
 public:
  /// It reads only the list of entries, and unpacks those that are compressed.
  explicit Archive(const std::string& path);

  const InputFile& file() const { return file_; }
  bool has(const std::string& name) const { return entries_.contains(name); }
  std::vector<std::string> names() const;
  std::uint64_t size_of(const std::string& name) const { return entry(name).size; }

  /// A view of the file for `bytes`, whose changes nobody else sees.
  std::shared_ptr<std::byte> map() const { return file_.map(); }
  /// Throws unless they have their checksum.
  std::shared_ptr<std::byte> bytes(const std::string& name,
                                   const std::shared_ptr<std::byte>& mapped) const;
  std::string text(const std::string& name) const;

 private:
  struct Entry {
    std::uint64_t offset = 0, size = 0;
    std::uint32_t checksum = 0;
    bool is_compressed = false;
    std::vector<std::byte> unpacked{};
  };
  const Entry& entry(const std::string& name) const;

  InputFile file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace troupe::detail
