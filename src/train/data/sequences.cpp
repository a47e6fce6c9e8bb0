// The rows are fixed once, so that a position means the same in every run.
#include "train/data/sequences.hpp"

#include <algorithm>
#include <numeric>

#include "core/digest.hpp"

namespace troupe::detail {
namespace {

using Row = std::vector<std::int64_t>;

/// Gets samples, and checks them against the first.
class SequenceSource {
 public:
  SequenceSource(Loader::Source source, std::int64_t length)
      : length(length), source_(std::move(source)), first_(source_(0)) {
    require_of("Loader", !first_.empty() && first_[0].shape().rank() != 0,
               "with a length, a sample's first array is a sequence, and not a scalar; for ids "
               "alone, give a list of one array");
  }

  std::vector<HostArray> operator()(std::int64_t sample) const {
    std::vector<HostArray> arrays = source_(sample);
    const auto is_alike = [&](const HostArray& own, const HostArray& first) {
      Shape wanted = first.shape();
      if (wanted.rank() != 0 && arrays[0].shape().rank() != 0) wanted[0] = arrays[0].shape()[0];
      return own.shape() == wanted && own.dtype() == first.dtype();
    };
    if (!std::ranges::equal(arrays, first_, is_alike)) {
      require_of(
          "Loader", false,
          "sample {} has {}, and sample 0 has {}; they may differ only in their length, which "
          "is the first axis of all their arrays but scalars",
          sample, describe_sample(arrays), describe_sample(first_));
    }
    require_of("Loader", arrays[0].shape()[0] <= length,
               "sample {} has a length of {}, but the rows have {}; raise `length`, or cut it",
               sample, arrays[0].shape()[0], length);
    return arrays;
  }

  /// The samples' arrays end to end, and then the mask. `lengths` gets the length of each.
  std::vector<HostArray> join(const Row& samples, Row& lengths) const {
    std::vector<HostArray> joined;
    for (const HostArray& first : first_) {
      Shape shape = first.shape();
      if (shape.rank() != 0) shape[0] = length;
      std::ranges::fill(joined.emplace_back(shape, first.dtype()).bytes(), std::byte{0});
    }
    std::int64_t end = 0;
    for (const std::int64_t sample : samples) {
      const std::vector<HostArray> arrays = (*this)(sample);
      const std::int64_t begin =
          std::exchange(end, end + lengths.emplace_back(arrays[0].shape()[0]));
      require_of("Loader", end <= length,
                 "sample {} no longer fits its row; to be packed, each has to keep its length",
                 sample);
      for (std::size_t i = 0; i < arrays.size(); ++i)
        std::ranges::copy(
            arrays[i].bytes(),
            joined[i].bytes().subspan(joined[i].bytes().size() / length * begin).begin());
    }
    const std::span mask = joined.emplace_back(Shape{length}, DType::boolean).bytes();
    std::ranges::fill(mask, std::byte{0});
    std::ranges::fill(mask.first(end), std::byte{1});
    return joined;
  }

  bool has_scalar() const {
    return std::ranges::any_of(first_,
                               [](const HostArray& each) { return each.shape().rank() == 0; });
  }

  std::int64_t length;

 private:
  Loader::Source source_;
  std::vector<HostArray> first_;
};

// From the longest to the shortest, each goes into the fullest row that has room.
std::vector<Row> best_fit(const Row& lengths, std::int64_t length) {
  Row order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::int64_t sample) { return std::pair(-lengths[sample], sample); });
  std::vector<Row> rows;
  std::multimap<std::int64_t, std::size_t> by_room;
  for (const std::int64_t sample : order) {
    if (lengths[sample] == 0) break;
    auto found = by_room.lower_bound(lengths[sample]);
    if (found == by_room.end()) {
      found = by_room.emplace(length, rows.size());
      rows.emplace_back();
    }
    auto place = by_room.extract(found);
    rows[place.mapped()].push_back(sample);
    place.key() -= lengths[sample];
    by_room.insert(std::move(place));
  }
  return rows;
}

Samples packed_rows(std::int64_t count, const SequenceSource& source) {
  require_of("Loader", count <= most_listed_samples, "it packs at most 2^27 samples, and not {}",
             count);
  require_of(
      "Loader", !source.has_scalar(),
      "a packed row has several samples, so they can have no scalar; repeat it for each token");
  Row lengths(count);
  for (std::int64_t sample = 0; sample < count; ++sample)
    lengths[sample] = source(sample)[0].shape()[0];
  const auto rows = std::make_shared<const std::vector<Row>>(best_fit(lengths, source.length));
  require_of("Loader", !rows->empty(), "all samples are empty");
  const std::int64_t most = std::ssize(std::ranges::max(*rows, {}, &Row::size)) + 1;
  Samples samples = samples_from(std::ssize(*rows), [=](std::int64_t row) {
    Row own;
    std::vector<HostArray> arrays = source.join((*rows)[row], own);
    own.push_back(source.length - std::reduce(own.begin(), own.end()));
    own.resize(most);
    arrays.emplace_back(own, Shape{most});
    return arrays;
  });
  samples.fingerprint = checksum_of(std::as_bytes(std::span(lengths)));
  return samples;
}

}  // namespace

Samples sequences_from(std::int64_t count, Loader::Source source, const LoaderOptions& options) {
  require_of("Loader", options.length || !options.pack, "to pack samples, give the rows' length");
  if (!options.length || source == nullptr || count <= 0)
    return samples_from(count, std::move(source));
  require_of("Loader", *options.length >= 1 && *options.length <= 1 << 30,
             "the length is {}; use 1 to 2^30", *options.length);
  const SequenceSource sequences(std::move(source), *options.length);
  if (options.pack) return packed_rows(count, sequences);
  return samples_from(count, [sequences](std::int64_t sample) {
    Row lengths;
    return sequences.join({sample}, lengths);
  });
}

}  // namespace troupe::detail
