// Reading a corpus, and cutting rows from it.
#include "corpus.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <numeric>

#include <fmt/core.h>

namespace example {

using namespace troupe;

namespace {

struct ByteTokens {
  // GPT-2 numbers the bytes that are visible in Latin-1 first.
  ByteTokens() {
    std::iota(byte_of.begin(), byte_of.end(), 0);
    std::ranges::sort(byte_of, {}, [](std::uint8_t byte) {
      const bool is_visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      return std::pair(!is_visible, byte);
    });
    for (int token = 0; token < 256; ++token) token_of[byte_of[token]] = token;
  }

  std::array<std::uint8_t, 256> byte_of{};
  std::array<std::int32_t, 256> token_of{};
};

const ByteTokens& byte_tokens() {
  static const ByteTokens table;
  return table;
}

std::string read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category(), path + ": cannot open it");
  try {
    return {std::istreambuf_iterator<char>(file), {}};
  } catch (const std::ios::failure& error) {
    throw std::system_error(error.code(), path + ": cannot read it");
  }
}

}  // namespace

Corpus::Corpus(const std::string& path, bool is_text) {
  if (is_text) {
    text_ = read_bytes(path);
  } else {
    file_.emplace(path);
  }
  if (size() < 4)
    throw std::runtime_error(
        fmt::format("{}: it has {} tokens, and at least 4 are needed", path, size()));

  constexpr std::int64_t piece = 1 << 22;
  for (std::int64_t first = 0; file_ && first < size(); first += piece) {
    const HostArray tokens = read(first, std::min(piece, size() - first));
    const auto [least, most] = std::ranges::minmax(tokens.values<std::int32_t>());
    if (least < 0) throw std::runtime_error(fmt::format("{}: it has the token {}", path, least));
    vocabulary_ = std::max(vocabulary_, std::int64_t{most} + 1);
  }
}

HostArray Corpus::read(std::int64_t first, std::int64_t count) const {
  if (file_) return file_->read(first, count);
  HostArray tokens({count}, DType::i32);
  std::ranges::transform(std::string_view(text_).substr(first, count),
                         tokens.values<std::int32_t>().begin(),
                         [](std::uint8_t byte) { return byte_tokens().token_of[byte]; });
  return tokens;
}

HostArray Corpus::validation_rows(std::int64_t most_rows, std::int64_t most_tokens) const {
  const std::int64_t available = size() - training_size();
  const std::int64_t length = std::min(most_tokens, available);
  const std::int64_t places = (available - 1) / (length - 1), count = std::min(places, most_rows);
  HostArray rows({count, length}, DType::i32);
  for (std::int64_t row = 0; row < count; ++row) {
    const HostArray tokens = read(training_size() + (row * places / count * (length - 1)), length);
    std::ranges::copy(tokens.values<std::int32_t>(), &rows.values<std::int32_t>()[row * length]);
  }
  return rows;
}

std::string Corpus::show(const std::vector<std::int32_t>& tokens) const {
  std::string shown;
  for (const std::int32_t token : tokens) {
    if (file_) {
      shown += fmt::format("{} ", token);
      continue;
    }
    const std::uint8_t byte = byte_tokens().byte_of.at(token);
    shown +=
        std::iscntrl(byte) != 0 && byte != '\n' && byte != '\t' ? '?' : static_cast<char>(byte);
  }
  return shown;
}

}  // namespace example
