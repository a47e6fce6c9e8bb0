// An IDX file is two zero bytes, a type, a number of axes, their sizes, and the values. All numbers
// are big-endian.
#include "idx.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <memory>
#include <system_error>

#include <fmt/core.h>
#include <zlib.h>

namespace example {
namespace {

using Bytes = std::vector<std::uint8_t>;

class Reader {
 public:
  explicit Reader(const std::filesystem::path& file)
      : file_(file), stream_(gzopen(file.c_str(), "rb")) {
    if (!stream_)
      throw DataError(file, "cannot open it: " + std::generic_category().message(errno));
  }

  /// Up to `count` bytes. It grows as they arrive, so a header that lies cannot exhaust memory.
  Bytes read(std::size_t count) {
    Bytes bytes;
    while (bytes.size() < count) {
      const std::size_t before = bytes.size();
      const auto wanted = static_cast<unsigned>(std::min<std::size_t>(count - before, 1 << 22));
      bytes.resize(before + wanted);
      const int got = gzread(stream_.get(), bytes.data() + before, wanted);
      if (got < 0 && status() == Z_ERRNO) {
        throw DataError(file_, "cannot read it: " + std::generic_category().message(errno));
      }
      if (got < 0) throw DataError(file_, "its gzip data is damaged");
      // Newer versions of zlib forget this at the next read.
      if (status() == Z_BUF_ERROR) cut_off_ = true;
      bytes.resize(before + got);
      if (static_cast<unsigned>(got) < wanted) break;
    }
    return bytes;
  }

  Bytes read_exactly(std::size_t count, const char* what) {
    Bytes bytes = read(count);
    if (bytes.size() < count) {
      throw DataError(
          file_, fmt::format("it is cut off: {} should be {} bytes, but only {} are there", what,
                             count, bytes.size()));
    }
    return bytes;
  }

  void expect_end() {
    if (!read(1).empty()) throw DataError(file_, "it holds more data than its header says");
    if (cut_off_) throw DataError(file_, "it is cut off before its gzip checksum");
  }

 private:
  struct Close {
    void operator()(gzFile stream) const { gzclose(stream); }
  };

  int status() {
    int code = Z_OK;
    gzerror(stream_.get(), &code);
    return code;
  }

  std::filesystem::path file_;
  std::unique_ptr<gzFile_s, Close> stream_;
  bool cut_off_ = false;
};

template <class T>
T from_big_endian(const std::uint8_t* bytes) {
  std::array<std::uint8_t, sizeof(T)> native{};
  std::copy_n(bytes, sizeof(T), native.begin());
  if constexpr (std::endian::native == std::endian::little) std::ranges::reverse(native);
  return std::bit_cast<T>(native);
}

template <class T>
std::vector<float> read_floats(Reader& reader, std::size_t count) {
  const Bytes bytes = reader.read_exactly(count * sizeof(T), "the values");
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(from_big_endian<T>(&bytes[i * sizeof(T)]));
  }
  return values;
}

}  // namespace

IdxFile read_idx(const std::filesystem::path& file) {
  Reader reader(file);
  const Bytes magic = reader.read_exactly(4, "the header");
  if (magic[0] != 0 || magic[1] != 0 || magic[3] == 0) {
    throw DataError(file, fmt::format("it is not an IDX file: it starts with {:#010x}",
                                      from_big_endian<std::uint32_t>(magic.data())));
  }

  IdxFile result;
  const Bytes sizes = reader.read_exactly(std::size_t{4} * magic[3], "the list of sizes");
  std::size_t count = 1;
  for (std::size_t at = 0; at < sizes.size(); at += 4) {
    const auto size = from_big_endian<std::uint32_t>(&sizes[at]);
    result.sizes.push_back(size);
    if (__builtin_mul_overflow(count, size, &count) || count > std::size_t{1} << 48) {
      throw DataError(file, "its header gives sizes too large for any file");
    }
  }

  switch (magic[2]) {
      // clang-format off
    case 0x08: result.values = reader.read_exactly(count, "the values"); break;
    case 0x09: result.values = read_floats<std::int8_t>(reader, count); break;
    case 0x0B: result.values = read_floats<std::int16_t>(reader, count); break;
    case 0x0C: result.values = read_floats<std::int32_t>(reader, count); break;
    case 0x0D: result.values = read_floats<float>(reader, count); break;
    case 0x0E: result.values = read_floats<double>(reader, count); break;
    // clang-format on
    default:
      throw DataError(file, fmt::format("{:#04x} is not one of IDX's types", magic[2]));
  }
  reader.expect_end();
  return result;
}

}  // namespace example
