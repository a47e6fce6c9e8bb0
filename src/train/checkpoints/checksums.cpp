// An array is hashed in blocks, as the format has it.
#include "train/checkpoints/checksums.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include <fmt/core.h>

#include "core/digest.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t checksum_block = std::size_t{4} << 20;

std::int64_t checksum_of_header(const ArrayForms& forms, const Metadata& metadata) {
  std::string header;
  for (const auto& [name, form] : forms)
    header += fmt::format("{}\n{}{}\n", name, to_string(form.first), to_string(form.second));
  for (const auto& [key, value] : metadata) header += fmt::format("{}\n{}\n", key, value);
  return static_cast<std::int64_t>(checksum_of(std::as_bytes(std::span(header))));
}

}  // namespace

std::int64_t checksum_in_blocks(const HostArray& array) {
  const std::span<const std::byte> bytes = array.bytes();
  std::vector<std::uint64_t> hashes;
  for (std::size_t at = 0; at < bytes.size(); at += checksum_block)
    hashes.push_back(checksum_of(bytes.subspan(at, std::min(checksum_block, bytes.size() - at))));
  return static_cast<std::int64_t>(checksum_of(std::as_bytes(std::span(hashes))));
}

HostArray checksums_of(const std::map<std::string, std::int64_t>& sums, const ArrayForms& forms,
                       const Metadata& metadata) {
  std::vector<std::int64_t> all;
  all.reserve(sums.size() + 1);
  for (const auto& [name, sum] : sums) all.push_back(sum);
  all.push_back(checksum_of_header(forms, metadata));
  return {all, {std::ssize(all)}};
}

CheckedFile::CheckedFile(std::string path, SafetensorsFile opened, bool needs_checksums)
    : file(std::move(opened)), path_(std::move(path)) {
  ArrayForms forms;
  for (const std::string& name : file.names()) forms[name] = {file.dtype(name), file.shape(name)};
  const auto own = forms.extract(checksums_name);
  if (own.empty() && !needs_checksums) return;
  if (own.empty() || own.mapped() != std::pair(DType::i64, Shape{std::ssize(forms) + 1}))
    refuse("its header");
  const std::vector<std::int64_t> saved = file.read(checksums_name).to_vector<std::int64_t>();
  if (saved.back() != checksum_of_header(forms, file.metadata())) refuse("its header");
  for (std::size_t i = 0; const auto& [name, form] : forms) sums_[name] = saved[i++];
}

HostArray CheckedFile::read(const std::string& name) {
  HostArray array = file.read(name);
  const std::int64_t sum = checksum_in_blocks(array);
  const std::lock_guard lock(mutex_);
  if (sums_.emplace(name, sum).first->second != sum) refuse(name);
  return array;
}

void CheckedFile::check_all() {
  const std::vector<std::string> names = file.names();
  std::atomic<std::size_t> next{0};
  const auto work = [&] {
    for (std::size_t i = next++; i < names.size(); i = next++) read(names[i]);
  };
  const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  std::vector<std::future<void>> helpers(threads - 1);
  for (std::future<void>& helper : helpers) helper = std::async(work);
  work();
  for (std::future<void>& helper : helpers) helper.get();
  was_whole_ = true;
}

void CheckedFile::refuse(const std::string& what) const {
  throw Error(
      ErrorCode::file,
      was_whole_
          ? fmt::format("{}: {} has changed while it was being loaded; load it again", path_, what)
          : fmt::format("{}: it is damaged: {} does not match its checksum; use "
                        "another copy",
                        path_, what));
}

}  // namespace troupe::detail
