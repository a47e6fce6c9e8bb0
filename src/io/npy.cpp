// NumPy's format: a magic string, a version, a header that is a Python dictionary, and the values.
#include "io/npy.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include <fmt/core.h>

#include <troupe/files.hpp>

#include "io/identify.hpp"

namespace troupe {

namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";
constexpr std::size_t max_npy_header = std::size_t{1} << 20;
/// By `DType`.
constexpr std::array<std::string_view, 12> npy_codes{"b1", "u1", "i1", "i2", "i4", "i8",
                                                     "f2", "",   "f4", "f8", "",   ""};

class NpyHeader {
 public:
  NpyHeader(const detail::InputFile& file, std::string_view text) : file_(file), rest_(text) {}

  detail::StoredArray parse() {
    std::set<std::string_view> seen;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        parse_type();
      } else if (key == "shape") {
        parse_shape();
      } else if (key != "fortran_order") {
        file_.fail("its header has a key that the format does not know");
      } else {
        stored_.fortran_order = accept("True");
        if (!stored_.fortran_order) expect("False");
      }
      if (!seen.insert(key).second) file_.fail(fmt::format("its header has {} twice", key));
      if (!accept(",") && !rest_.starts_with('}')) expect("}");
    }
    if (seen.size() != 3) file_.fail("its header lacks one of descr, fortran_order and shape");
    return stored_;
  }

 private:
  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) file_.fail(fmt::format("its header is damaged: {} is missing", token));
  }

  std::string_view quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(text.size());
    expect(quote);
    return text;
  }

  void parse_type() {
    if (accept("[")) file_.fail("it holds records, which troupe has no type for");
    const std::string_view whole = quoted();
    const std::string_view code =
        whole.substr(std::min(whole.size(), whole.find_first_not_of("<>|=")));
    const auto* known = std::ranges::find(npy_codes, code);
    stored_.big_endian = whole.starts_with('>');
    if (code == "u2" || code == "u4" || code == "u8") return stored_.widen_from(code[1] - '0');
    if (code.empty() || known == npy_codes.end())
      file_.fail(fmt::format("its type, {}, is not one of troupe's", whole.substr(0, 32)));
    stored_.type = static_cast<DType>(known - npy_codes.begin());
  }

  void parse_shape() {
    expect("(");
    while (!accept(")")) {
      std::int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc{} || size < 0)
        file_.fail("its shape has a size that is not a number, negative or too large");
      if (stored_.shape.rank() == Shape::max_rank)
        file_.fail(fmt::format("it has more than {} axes", Shape::max_rank));
      stored_.shape.push_back(size);
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 wrote its long integers so.
      if (!accept(",") && !rest_.starts_with(')')) expect(")");
    }
  }

  const detail::InputFile& file_;
  std::string_view rest_;
  detail::StoredArray stored_;
};

template <class Values>
void write_npy(const std::string& path, const Values& values) {
  const std::string_view code = npy_codes[static_cast<int>(values.dtype())];
  if (code.empty())
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: .npy has no {}; cast to f32, or use safetensors", path,
                            to_string(values.dtype())));
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': (",
                                   code[1] == '1' ? '|' : '<', code);
  for (const std::int64_t size : values.shape()) header += fmt::format("{}, ", size);
  header += "), }";
  // The values start on a multiple of 64 bytes.
  header.append(63 - ((10 + header.size()) % 64), ' ') += '\n';
  detail::OutputFile file(path);
  file.write(std::as_bytes(std::span(npy_magic)));
  file.write_number(1, 2);
  file.write_number(header.size(), 2);
  file.write(std::as_bytes(std::span(header)));
  write_values(file, values);
  file.commit();
}

}  // namespace

bool detail::starts_as_npy(const InputFile& file) {
  return file.size() >= npy_magic.size() && file.read_text(0, npy_magic.size()) == npy_magic;
}

detail::StoredArray detail::open_npy(const detail::InputFile& file) {
  if (!starts_as_npy(file)) {
    refuse_known_kind(file);
    if (file.size() > 9 && file.read_text(8, 2) == "{\"")
      file.fail("it is a safetensors file; read it as a SafetensorsFile");
    if (file.size() >= npy_magic.size() || !npy_magic.starts_with(file.read_text(0, file.size())))
      file.fail("it is not an .npy file");
  }
  const std::uint64_t version = file.read_number(npy_magic.size(), 1);
  if (version < 1 || version > 3)
    file.fail(fmt::format("it has version {} of the format, and troupe knows 1 to 3", version));
  const std::size_t width = version == 1 ? 2 : 4;
  const std::uint64_t length = file.read_number(8, width);
  if (length > max_npy_header)
    file.fail(
        fmt::format("its header claims {} bytes, and the limit is {}", length, max_npy_header));

  detail::StoredArray stored = NpyHeader(file, file.read_text(8 + width, length)).parse();
  stored.offset = 8 + width + length;
  const std::optional<std::uint64_t> bytes = stored.bytes();
  if (!bytes) file.fail(fmt::format("its shape {} is too large", to_string(stored.shape)));
  // NumPy can append more arrays to a file, and reads the first.
  if (*bytes > file.size() - stored.offset)
    file.fail(fmt::format("it is cut off: its shape {} needs {} bytes, but {} follow the header",
                          to_string(stored.shape), *bytes, file.size() - stored.offset));
  return stored;
}

HostArray map_npy(const std::string& path) {
  const detail::InputFile file(path);
  const detail::StoredArray stored = open_npy(file);
  if (stored.unsigned_bytes != 0)
    file.fail(
        "troupe has no type for its unsigned integers, so it cannot be mapped; use a TokenFile or "
        "load_npy");
  const bool is_wide = size_of(stored.type) > 1;
  if ((stored.big_endian && is_wide) || (stored.fortran_order && stored.shape.rank() > 1) ||
      stored.offset % size_of(stored.type) != 0)
    file.fail(
        "it is big-endian, in Fortran order or not aligned, so it cannot be mapped; use load_npy");
  const std::shared_ptr<std::byte> all = file.map();
  return {std::shared_ptr<void>(all, all.get() + stored.offset), stored.shape, stored.type};
}

HostArray load_npy(const std::string& path) {
  const detail::InputFile file(path);
  return open_npy(file).read(file);
}

Tensor load_npy(const std::string& path, const Worker& worker) {
  const detail::InputFile file(path);
  return open_npy(file).read(file, worker);
}

void save_npy(const std::string& path, const HostArray& array) { write_npy(path, array); }
void save_npy(const std::string& path, const Tensor& tensor) { write_npy(path, tensor); }

}  // namespace troupe
