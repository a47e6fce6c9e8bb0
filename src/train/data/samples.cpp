// Checking the samples, and copying one.
#include "train/data/samples.hpp"

#include <algorithm>
#include <fstream>

#include "core/digest.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_copied_from_a_file = std::size_t{64} << 20;

bool is_mapped_file(const void* address) {
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  std::uintptr_t begin = 0, end = 0;
  char dash = 0;
  for (std::string rest; maps >> std::hex >> begin >> dash >> end && std::getline(maps, rest);) {
    if (begin <= wanted && wanted < end) return rest.find('/') != std::string::npos;
  }
  return false;
}

// Of some stretches, evenly spread.
std::uint64_t fingerprint_of(const std::vector<HostArray>& arrays) {
  constexpr std::size_t stretches = 64, length = 256;
  std::vector<std::uint64_t> hashes;
  for (const HostArray& array : arrays) {
    for (std::size_t i = 0; i < stretches; ++i) {
      const std::span rest = array.bytes().subspan(array.bytes().size() / stretches * i);
      hashes.push_back(checksum_of(rest.first(std::min(length, rest.size()))));
    }
  }
  return checksum_of(std::as_bytes(std::span(hashes)));
}

}  // namespace

std::string describe_sample(const std::vector<HostArray>& arrays) {
  std::string text;
  for (const HostArray& array : arrays)
    text += fmt::format("{}{}{}", text.empty() ? "" : ", ", to_string(array.dtype()),
                        to_string(array.shape()));
  return text.empty() ? "nothing" : text;
}

Samples samples_in(std::vector<HostArray> arrays) {
  const std::int64_t count = common_rows("Loader", arrays);
  std::vector<HostArray> mapped;
  for (HostArray& array : arrays) {
    if (array.bytes().size() > most_copied_from_a_file && is_mapped_file(array.bytes().data())) {
      mapped.push_back(array);
      continue;
    }
    const HostArray given = std::exchange(array, HostArray(array.shape(), array.dtype()));
    std::ranges::copy(given.bytes(), array.bytes().begin());
  }
  const auto check = [mapped, before = fingerprint_of(mapped)] {
    require_of("Loader", fingerprint_of(mapped) == before,
               "a mapped array has been changed; make a new Loader for it");
  };
  const std::uint64_t fingerprint = fingerprint_of(arrays);
  std::vector<Samples::Form> forms;
  forms.reserve(arrays.size());
  for (const HostArray& array : arrays) forms.push_back({array.shape(), array.dtype()});
  std::vector<std::span<const std::byte>> first_rows;
  first_rows.reserve(arrays.size());
  for (const HostArray& array : arrays)
    first_rows.emplace_back(
        array.bytes().first(array.bytes().size() / std::max<std::int64_t>(count, 1)));
  const auto copy = [kept = std::move(arrays), first_rows](
                        std::int64_t sample, std::span<std::byte* const> to, std::int64_t row) {
    for (std::size_t i = 0; i < to.size(); ++i) {
      const std::size_t bytes = first_rows[i].size();
      std::copy_n(first_rows[i].data() + (sample * bytes), bytes, to[i] + (row * bytes));
    }
  };
  return {count, std::move(forms), copy, /*lists_order=*/true, fingerprint, check};
}

Samples samples_from(std::int64_t count, Loader::Source source) {
  require_of("Loader", source != nullptr, "the source is empty");
  require_of("Loader", count > 0 && count <= most_samples, "the size is {}; use 1 to 2^62", count);
  const std::vector<HostArray> first = source(0);
  require_of("Loader", !first.empty(), "the source must give at least one array");
  std::vector<Samples::Form> forms;
  for (const HostArray& array : first) {
    require_of("Loader", array.shape().rank() < Shape::max_rank,
               "a sample has {} axes, which leaves none for the rows", array.shape().rank());
    Shape& shape = forms.emplace_back(Samples::Form{{count}, array.dtype()}).shape;
    for (const std::int64_t size : array.shape()) shape.push_back(size);
  }
  const auto copy = [first, source = std::move(source)](
                        std::int64_t sample, std::span<std::byte* const> to, std::int64_t row) {
    const std::vector<HostArray> arrays = source(sample);
    const auto is_alike = [](const HostArray& a, const HostArray& b) {
      return a.shape() == b.shape() && a.dtype() == b.dtype();
    };
    if (!std::ranges::equal(arrays, first, is_alike)) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("Loader: sample {} has {}, but sample 0 has {}; for sequences, set "
                              "the option `length`",
                              sample, describe_sample(arrays), describe_sample(first)));
    }
    for (std::size_t i = 0; i < to.size(); ++i)
      std::ranges::copy(arrays[i].bytes(), to[i] + (row * arrays[i].bytes().size()));
  };
  return {count, std::move(forms), copy, count <= most_listed_samples};
}

}  // namespace troupe::detail
