// The kinds of file that people mistake for a model's weights, by their first bytes.
#include "io/identify.hpp"

#include <algorithm>
#include <array>

namespace troupe::detail {
namespace {

std::string start_of(const InputFile& file) {
  return file.read_text(0, std::min<std::uint64_t>(file.size(), 128));
}

}  // namespace

void refuse_placeholder(const InputFile& file) {
  if (file.size() == 0) file.fail("it is empty");
  if (start_of(file).starts_with("version https://git-lfs"))
    file.fail("it is a Git LFS pointer, and not the data; fetch that with `git lfs pull`");
}

void refuse_known_kind(const InputFile& file) {
  constexpr const char* from_pytorch = "it is a PyTorch or pickle file; convert it to safetensors";
  constexpr const char* web_page = "it is a web page; the download may have failed";
  constexpr std::array<std::pair<std::string_view, const char*>, 9> kinds{{
      {"PK\3\4", "it is a zip archive, such as .npz; unpack it first"},
      {"\x80\2", from_pytorch},
      {"\x80\4", from_pytorch},
      {"\x1f\x8b", "it is compressed with gzip; unpack it first"},
      {"\x93NUMPY", "it is an .npy file; read it with load_npy"},
      {"GGUF", "it is a GGUF file; use the model's safetensors"},
      {"\x89HDF", "it is an HDF5 file; convert it to safetensors"},
      {"<!DOCTYPE", web_page},
      {"<html", web_page},
  }};
  refuse_placeholder(file);
  const std::string start = start_of(file);
  if (start.starts_with("PK") && start.find("data.pkl") != std::string::npos)
    file.fail(from_pytorch);
  for (const auto& [magic, what] : kinds) {
    if (start.starts_with(magic)) file.fail(what);
  }
}

}  // namespace troupe::detail
