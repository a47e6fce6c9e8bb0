// libzip lists the entries. PyTorch stores them as they are, so their bytes are used where they
// lie.
#include "import/archive.hpp"

#include <algorithm>

#include <fmt/core.h>
#include <zip.h>
#include <zlib.h>

#include "io/identify.hpp"

namespace troupe::detail {
namespace {

// Of what is unpacked, in all, beside the file's size.
constexpr std::uint64_t most_growth = 64;
constexpr std::uint64_t most_text_bytes = std::uint64_t{256} << 20;
constexpr const char* damaged_archive = "copy or export it again";

}  // namespace

Archive::Archive(const std::string& path) : file_(path) {
  if (file_.size() < 4 || file_.read_text(0, 2) != "PK") {
    refuse_placeholder(file_);
    file_.fail("it is no .pt2 archive; write one with torch.export.save");
  }
  const std::shared_ptr<std::byte> mapped = file_.map();
  const std::unique_ptr<zip_source_t, decltype(&zip_source_free)> source(
      zip_source_buffer_create(mapped.get(), file_.size(), 0, nullptr), zip_source_free);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> zip(
      source ? zip_open_from_source(source.get(), ZIP_RDONLY, nullptr) : nullptr, zip_discard);
  if (!zip) file_.fail(fmt::format("it is cut off or damaged; {}", damaged_archive));
  zip_source_keep(source.get());

  std::uint64_t room = most_growth * file_.size();
  for (zip_int64_t number = 0; number < zip_get_num_entries(zip.get(), 0); ++number) {
    zip_stat_t status{};
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> opened(
        zip_stat_index(zip.get(), number, 0, &status) == 0 ? zip_fopen_index(zip.get(), number, 0)
                                                           : nullptr,
        zip_fclose);
    Entry own{0, status.size, status.crc, status.comp_method != ZIP_CM_STORE};
    if (own.is_compressed && own.size > room)
      file_.fail(fmt::format("it would unpack to over {} times its size", most_growth));
    room -= own.is_compressed ? own.size : 0;
    // libzip does not say where an entry starts, but after one byte its source is just past that.
    own.unpacked.resize(own.is_compressed ? own.size : std::min<std::uint64_t>(own.size, 1));
    const bool is_read = opened && zip_fread(opened.get(), own.unpacked.data(),
                                             own.unpacked.size()) == std::ssize(own.unpacked);
    if (!own.is_compressed && own.size != 0) own.offset = zip_source_tell(source.get()) - 1;
    if (!is_read || own.offset > file_.size() ||
        (!own.is_compressed && own.size > file_.size() - own.offset))
      file_.fail(fmt::format("its entry {} is damaged; {}", number, damaged_archive));
    const std::string_view name = status.name;
    entries_.emplace(name.substr(name.find('/') + 1), std::move(own));
  }
}

std::vector<std::string> Archive::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const auto& [name, own] : entries_) all.push_back(name);
  return all;
}

const Archive::Entry& Archive::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) file_.fail(fmt::format("it lacks {}; {}", name, damaged_archive));
  return found->second;
}

std::shared_ptr<std::byte> Archive::bytes(const std::string& name,
                                          const std::shared_ptr<std::byte>& mapped) const {
  const Entry& own = entry(name);
  std::shared_ptr<std::byte> data(mapped, mapped.get() + own.offset);
  if (own.is_compressed) {
    const auto copy = std::make_shared<std::vector<std::byte>>(own.unpacked);
    data = {copy, copy->data()};
  } else if (own.size != 0) {
    // If the file has been written again and is shorter, this throws where the mapping would crash.
    file_.read_number(own.offset + own.size - 1, 1);
  }
  // PyTorch can be told to leave the checksums out.
  if (own.checksum != 0 &&
      crc32_z(0, reinterpret_cast<const Bytef*>(data.get()), own.size) != own.checksum)
    file_.fail(fmt::format("{} is damaged, or the file has changed since the import; {}", name,
                           damaged_archive));
  return data;
}

std::string Archive::text(const std::string& name) const {
  if (size_of(name) > most_text_bytes)
    file_.fail(fmt::format("{} has more than {} MiB", name, most_text_bytes >> 20));
  const std::shared_ptr<std::byte> data = bytes(name, map());
  return {reinterpret_cast<const char*>(data.get()), size_of(name)};
}

}  // namespace troupe::detail
