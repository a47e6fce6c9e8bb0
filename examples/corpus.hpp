// The tokens that a language model learns from: the bytes of any file, or a token file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <troupe/troupe.hpp>

namespace example {

/// The last tenth is for validation, and the rest for training.
class Corpus {
 public:
  /// Each byte of a text becomes the token that GPT-2 has for it, which is one of its first 256.
  Corpus(const std::string& path, bool is_text);

  std::int64_t size() const { return file_ ? file_->size() : std::ssize(text_); }
  std::int64_t training_size() const { return size() - std::max<std::int64_t>(size() / 10, 2); }
  /// It is more than any token.
  std::int64_t vocabulary() const { return vocabulary_; }

  /// As a vector of i32.
  troupe::HostArray read(std::int64_t first, std::int64_t count) const;
  /// At most so many rows of so many tokens, from all over the validation part. A row's first token
  /// is the last of the row before, unless some are left out between them.
  troupe::HostArray validation_rows(std::int64_t most_rows, std::int64_t most_tokens) const;
  /// As text that is safe to print, or as numbers.
  std::string show(const std::vector<std::int32_t>& tokens) const;

 private:
  std::optional<troupe::TokenFile> file_;
  std::string text_;
  std::int64_t vocabulary_ = 256;
};

}  // namespace example
