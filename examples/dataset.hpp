// A labelled image set in a folder of four IDX files.
#pragma once

#include <troupe/host_array.hpp>

#include "idx.hpp"

namespace example {

struct Samples {
  /// [count, pixels], of u8 or f32.
  troupe::HostArray images;
  /// [count], of i32.
  troupe::HostArray labels;
};

struct Dataset {
  Samples train;
  Samples test;
  std::int64_t pixels = 0;
  std::int64_t classes = 0;
  /// Brings the pixels into [-1, 1].
  double scale = 1;
};

/// Finds the files by the words in their names: "train", or "t10k" or "test"; and "images" or
/// "labels". Throws `DataError`, which names the file and the cause.
Dataset load_dataset(const std::filesystem::path& folder);

}  // namespace example
