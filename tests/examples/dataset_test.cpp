// Reading IDX sets, good and bad.
#include "dataset.hpp"

#include <fstream>

#include <gmock/gmock.h>
#include <zlib.h>

#include "support/fixture.hpp"

namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::string idx(char type, const std::vector<std::uint32_t>& sizes, const std::string& values) {
  std::string bytes{0, 0, type, static_cast<char>(sizes.size())};
  for (const std::uint32_t size : sizes) {
    for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(size >> shift);
  }
  return bytes + values;
}

class Dataset : public testing::Test {
 protected:
  Dataset() {
    write(train_images, idx(8, {2, 1, 2}, "\1\2\3\4"));
    write(train_labels, idx(8, {2}, "\2\1"));
    write("t10k-images-idx3-ubyte", idx(8, {1, 1, 2}, "\5\6"));
    write(test_labels, idx(8, {1}, "\1"));
  }

  void write(const std::string& name, const std::string& bytes) const {
    if (name.ends_with(".gz")) {
      gzFile file = gzopen((folder / name).c_str(), "wb");
      gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
      gzclose(file);
    } else {
      troupe::test::write_file(folder / name, bytes);
    }
  }

  void expect_error(const std::string& file, const std::string& cause) const {
    EXPECT_THAT(
        [&] { example::load_dataset(folder); },
        testing::ThrowsMessage<example::DataError>(AllOf(HasSubstr(file), HasSubstr(cause))));
  }

  const troupe::test::Scratch scratch;
  const fs::path folder = scratch / "";
  const std::string train_images = "train-images-idx3-ubyte.gz";
  const std::string train_labels = "train-labels-idx1-ubyte";
  const std::string test_labels = "t10k-labels-idx1-ubyte";
};

TEST_F(Dataset, LoadsPlainAndGzippedFiles) {
  const example::Dataset set = example::load_dataset(folder);
  EXPECT_THAT(set.train.images.to_vector<std::uint8_t>(), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(set.train.labels.to_vector<int>(), ElementsAre(2, 1));
  EXPECT_EQ(set.pixels, 2);
  EXPECT_EQ(set.classes, 3);
  EXPECT_EQ(set.scale, 1.0 / 255);
}

TEST_F(Dataset, LoadsOtherNamesAndTypes) {
  fs::remove(folder / train_images);
  write("digits-train-images.idx3", idx(0x0B, {2, 2}, "\1\1\xff\xfe\1\2\2\1"));
  const example::Dataset set = example::load_dataset(folder);
  EXPECT_THAT(set.train.images.to_vector<float>(), ElementsAre(257, -2, 258, 513));
  EXPECT_EQ(set.scale, 1.0 / 513);
  write("letters-train-images.idx3", "");
  expect_error("digits-train-images.idx3", "letters-train-images.idx3 could be meant too");
}

TEST_F(Dataset, AMissingFileOrFolderIsNamed) {
  fs::remove(folder / test_labels);
  expect_error(test_labels, "missing");
  fs::remove_all(folder);
  expect_error(folder, "cannot open this folder");
}

TEST_F(Dataset, AFileCutOffAnywhereIsNamed) {
  for (const std::string& name : {train_labels, train_images}) {
    for (std::uintmax_t size = fs::file_size(folder / name); size-- > 0;) {
      fs::resize_file(folder / name, size);
      expect_error(name, "cut off");
    }
  }
}

TEST_F(Dataset, ADamagedOrForeignFileIsNamed) {
  write(train_labels, "<html>Not found</html>");
  expect_error(train_labels, "not an IDX file");
  write(train_labels, idx(7, {2}, "\1\1"));
  expect_error(train_labels, "0x07 is not one of IDX's types");
  write(train_labels, idx(8, {2}, "\1\1\1"));
  expect_error(train_labels, "more data than its header says");
  write(train_labels, idx(8, {~0U, 4096}, "\1\1"));
  expect_error(train_labels, "cut off");
  write(train_labels, idx(8, {~0U, ~0U, ~0U}, "\1\1"));
  expect_error(train_labels, "too large");
  std::fstream(folder / train_images, std::ios::in | std::ios::out).seekp(-6, std::ios::end)
      << "xx";
  expect_error(train_images, "damaged");
}

TEST_F(Dataset, AMislabelledFileIsNamed) {
  write(test_labels, idx(8, {1}, "\7"));
  expect_error(test_labels, "label 7, but those for training end at 2");
  write(train_labels, idx(8, {2}, "\1\xc8"));
  expect_error(train_labels, "label 200, but only 2 classes");
  write(train_labels, idx(9, {2}, "\1\xff"));
  expect_error(train_labels, "label 1 is -1");
  write(train_labels, idx(8, {3}, "\1\1\1"));
  expect_error(train_labels, "3 labels, but " + train_images + " has 2 images");
  write(train_labels, idx(8, {2, 1, 2}, "\1\2\3\4"));
  expect_error(train_labels, "should hold labels");
  write(train_images, idx(8, {2}, "\1\1"));
  expect_error(train_images, "should hold images");
}

}  // namespace
