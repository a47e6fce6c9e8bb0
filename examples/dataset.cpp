// Finds a data set's files, and checks that they are what their names say and belong together.
#include "dataset.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/core.h>

namespace example {
namespace {

namespace fs = std::filesystem;

fs::path find_file(const fs::path& folder, bool train, const std::string& role) {
  std::error_code error;
  std::set<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    const auto has = [&](const std::string& word) { return name.find(word) != std::string::npos; };
    if (has(role) && (train ? has("train") : has("t10k") || has("test")) && name[0] != '.' &&
        !entry.is_directory()) {
      found.insert(entry.path());
    }
  }
  if (error) throw DataError(folder, "cannot open this folder: " + error.message());
  const std::string usual =
      fmt::format("{}-{}-idx{}-ubyte", train ? "train" : "t10k", role, role == "images" ? 3 : 1);
  for (const fs::path& file : {folder / usual, folder / (usual + ".gz")}) {
    if (found.contains(file)) return file;
  }
  if (found.empty()) throw DataError(folder / usual, "it is missing, with or without .gz");
  for (const fs::path& other : found) {
    if (other != *found.begin() && other != found.begin()->string() + ".gz") {
      throw DataError(*found.begin(),
                      fmt::format("{} could be meant too; keep one set in the folder",
                                  other.filename().string()));
    }
  }
  return *found.begin();
}

std::vector<std::int32_t> read_labels(const fs::path& file) {
  const IdxFile idx = read_idx(file);
  if (std::any_of(idx.sizes.begin() + 1, idx.sizes.end(), [](auto size) { return size != 1; })) {
    throw DataError(file, fmt::format("it should hold labels, but it has {} axes, as images do",
                                      idx.sizes.size()));
  }
  std::vector<std::int32_t> labels;
  std::visit(
      [&](const auto& values) {
        for (const double value : values) {
          if (value != std::floor(value) || value < 0 || value >= 1e6) {
            throw DataError(file, fmt::format("label {} is {}, which is not the number of a class",
                                              labels.size(), value));
          }
          labels.push_back(static_cast<std::int32_t>(value));
        }
      },
      idx.values);
  return labels;
}

struct Part {
  fs::path images_file, labels_file;
  Samples samples;
  std::int64_t pixels = 1;
  /// The largest magnitude that a pixel has, or for bytes, can have.
  double range = 255;
};

Part read_part(const fs::path& folder, bool train) {
  Part part{find_file(folder, train, "images"), find_file(folder, train, "labels"), {}};
  IdxFile images = read_idx(part.images_file);
  if (images.sizes.size() < 2) {
    throw DataError(part.images_file, "it should hold images, but it has one axis, as labels do");
  }
  if (std::ranges::count(images.sizes, 0) != 0) throw DataError(part.images_file, "it is empty");
  for (std::size_t axis = 1; axis < images.sizes.size(); ++axis) part.pixels *= images.sizes[axis];
  if (const auto* floats = std::get_if<std::vector<float>>(&images.values)) {
    part.range = 0;
    for (const float pixel : *floats) {
      if (!std::isfinite(pixel))
        throw DataError(part.images_file, fmt::format("a pixel is {}", pixel));
      part.range = std::max<double>(part.range, std::abs(pixel));
    }
  }

  const std::vector<std::int32_t> labels = read_labels(part.labels_file);
  if (std::ssize(labels) != images.sizes[0]) {
    throw DataError(part.labels_file,
                    fmt::format("it has {} labels, but {} has {} images", labels.size(),
                                part.images_file.filename().string(), images.sizes[0]));
  }
  part.samples.labels = {labels, {images.sizes[0]}};
  std::visit(
      [&](const auto& pixels) { part.samples.images = {pixels, {images.sizes[0], part.pixels}}; },
      images.values);
  return part;
}

}  // namespace

Dataset load_dataset(const fs::path& folder) {
  Part train = read_part(folder, true);
  Part test = read_part(folder, false);
  if (test.pixels != train.pixels) {
    throw DataError(test.images_file,
                    fmt::format("its images have {} pixels, but those for training have {}",
                                test.pixels, train.pixels));
  }

  const std::span labels = train.samples.labels.values<std::int32_t>();
  const std::set<std::int32_t> seen(labels.begin(), labels.end());
  const std::int32_t last = *seen.rbegin();
  if (last >= (2 * std::ssize(seen)) + 10) {
    throw DataError(train.labels_file,
                    fmt::format("it has the label {}, but only {} classes", last, seen.size()));
  }
  if (const std::int32_t label = std::ranges::max(test.samples.labels.values<std::int32_t>());
      label > last) {
    throw DataError(
        test.labels_file,
        fmt::format("it has the label {}, but those for training end at {}", label, last));
  }
  return {std::move(train.samples), std::move(test.samples), train.pixels, last + 1,
          train.range > 0 ? 1 / train.range : 1};
}

}  // namespace example
