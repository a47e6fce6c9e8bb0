// The next arrays come down from the workers while one is being used.
#include "train/checkpoints/state_reader.hpp"

#include <deque>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "train/checkpoints/checksums.hpp"
#include "train/optimizer/columns.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_bytes_ahead = std::size_t{32} << 20;

/// Arrays on their way to the host.
class Downloads {
 public:
  explicit Downloads(StateReader::Use use) : use_(std::move(use)) {}

  /// `values` are by tensor rank.
  void add(std::string name, const FlatIndex::Entry& entry, const Tensors& values) {
    if (!use_) return;
    Pending& added = pending_.emplace_back(Pending{std::move(name), &entry, {}});
    for (const Tensor& part : std::span(values).first(entry.is_split() ? values.size() : 1))
      added.parts.push_back(part.download());
    bytes_ += added.bytes();
    while (use_ && bytes_ - pending_.front().bytes() > most_bytes_ahead) use_first();
  }

  void finish() {
    while (use_ && !pending_.empty()) use_first();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Pending {
    std::size_t bytes() const { return entry->whole_shape().count() * size_of(entry->type); }
    HostArray whole() const {
      if (!entry->is_split()) return parts[0].get();
      HostArray array(entry->whole_shape(), parts[0].get().dtype());
      for (std::size_t i = 0; i < parts.size(); ++i)
        put_part(array, parts[i].get(), entry->like, i);
      return array;
    }

    std::string name;
    const FlatIndex::Entry* entry;
    std::vector<Future<HostArray>> parts;
  };

  void use_first() {
    try {
      use_(pending_.front().name, pending_.front().whole());
    } catch (...) {
      failure_ = std::current_exception();
      use_ = nullptr;
    }
    bytes_ -= pending_.front().bytes();
    pending_.pop_front();
  }

  StateReader::Use use_;
  std::deque<Pending> pending_;
  std::size_t bytes_ = 0;
  std::exception_ptr failure_;
};

HostArray as_letters(const std::string& text) {
  return {std::vector<std::uint8_t>(text.begin(), text.end()), {std::ssize(text)}};
}

Tensors in_this_process(const std::optional<Group>& everyone, std::span<const ModelPart> stage,
                        std::vector<FlatIndex::Entry> FlatIndex::* list, std::size_t number,
                        Tensors values) {
  for (std::size_t i = 0; everyone && i < stage.size(); ++i) {
    const FlatIndex::Entry& entry = ((*stage[i].index).*list)[number];
    values[i] = fetch_to_all(*everyone, stage[i], entry.shape, entry.type, values[i])[0];
  }
  return values;
}

}  // namespace

std::map<std::string, std::int64_t> frozen_checksums(std::span<const ModelPart> parts,
                                                     const std::optional<Group>& everyone) {
  std::map<std::string, std::int64_t> sums;
  Downloads downloads([&](const std::string& name, const HostArray& array) {
    sums[name] = checksum_in_blocks(array);
  });
  for (const std::span<const ModelPart> stage : stages_of(parts)) {
    for (const std::size_t column : {FlatIndex::master_column, FlatIndex::frozen_column}) {
      read_column(stage, column, 0, [&](std::size_t parameter, const Tensors& values) {
        const FlatIndex::Entry& entry = stage[0].index->parameters[parameter];
        if (!entry.treatment.frozen) return;
        Tensors wide = in_this_process(everyone, stage, &FlatIndex::parameters, parameter, values);
        for (Tensor& part : wide) part = cast(part, DType::f32);
        downloads.add(entry.name, entry, wide);
      });
    }
  }
  downloads.finish();
  return sums;
}

std::int64_t bits_of(DType type) { return 8 * static_cast<std::int64_t>(size_of(type)); }

Tensors kept_buffer(std::span<const ModelPart> stage, std::size_t buffer) {
  Tensors views;
  for (const ModelPart& part : stage) {
    const FlatIndex::Entry& entry = part.index->buffers[buffer];
    views.push_back(part.copies.empty() ? Tensor()
                                        : entry.view(part.copies[0].buffers.at(entry.type).kept));
  }
  return views;
}

HostArray generator_rows(const std::vector<Generator>& generators) {
  std::vector<std::int64_t> values;
  for (const auto& [seed, subsequence, offset] : generators) {
    for (const std::uint64_t value : {seed, subsequence, offset})
      values.push_back(static_cast<std::int64_t>(value));
  }
  return {values, {std::ssize(generators), 3}};
}

StateReader::StateReader(std::span<const ModelPart> parts, std::optional<Group> everyone,
                         const CheckpointOptions& options)
    : parts_(parts),
      everyone_(std::move(everyone)),
      with_frozen_(options.frozen_weights),
      tallies_(copies_of(parts)[0]->tallies) {
  const Settings& settings = parts[0].index->settings;
  std::vector<double> numbers;
  for (const auto& [name, value] : settings.numbers()) numbers.push_back(value);
  small["optimizer"] = {numbers, {std::ssize(numbers)}};
  small["rule"] = as_letters(settings.description());
  small["compute_bits"] = {std::array{bits_of(settings.compute)}, {}};
  const std::vector<std::int64_t> tallies = tallies_.download<std::int64_t>().get();
  small["steps"] = {std::array{tallies[0]}, {}};
  small["skipped_steps"] = {std::array{tallies[1]}, {}};
  for (const std::span<const ModelPart> stage : stages_of(parts)) add_counts(stage, tallies[0]);
  if (with_frozen_) return;
  for (const auto& [name, sum] : frozen_checksums(parts, everyone_))
    small["frozen." + name] = {std::array{sum}, {}};
}

void StateReader::add_counts(std::span<const ModelPart> stage, std::int64_t steps) {
  const FlatIndex& index = *stage[0].index;
  Tensor counts = stage[0].copies.empty() ? Tensor() : stage[0].copies[0].missed_steps;
  if (everyone_)
    counts =
        fetch_to_all(*everyone_, stage[0], {std::ssize(index.parameters)}, DType::i64, counts)[0];
  const std::vector<std::int64_t> missed = counts.download<std::int64_t>().get();
  for (std::size_t i = 0; i < missed.size(); ++i) {
    const FlatIndex::Entry& entry = index.parameters[i];
    const auto [weight_decay, rate_factor, frozen, rule] = entry.treatment;
    if (entry.treatment != index.settings.usual())
      small["group." + entry.name] = {std::array{weight_decay, rate_factor, frozen ? 1.0 : 0.0},
                                      {3}};
    if (frozen) continue;
    small["steps." + entry.name] = {std::array{steps - missed[i]}, {}};
    if (rule != 0)
      small["rule." + entry.name] = as_letters(describe_rule(index.settings.rules[rule]));
  }
}

ArrayForms StateReader::forms() const {
  ArrayForms all = forms_of(small);
  for (const ModelPart& part : parts_) {
    part.index->for_each_array([&](const std::string& name, const FlatIndex::Entry& entry) {
      if (saves(entry)) all[name] = {entry.type, entry.whole_shape()};
    });
    for (const FlatIndex::Entry& entry : part.index->buffers)
      all["buffers." + entry.name] = {entry.type, entry.whole_shape()};
  }
  return all;
}

void StateReader::read(const Use& use) const {
  Downloads downloads(use);
  for (const std::span<const ModelPart> stage : stages_of(parts_)) {
    const FlatIndex& index = *stage[0].index;
    for (std::size_t column = 0; column < index.columns.size(); ++column) {
      read_column(stage, column, 0, [&](std::size_t parameter, const Tensors& values) {
        const FlatIndex::Entry& entry = index.parameters[parameter];
        if (saves(entry))
          downloads.add(
              index.columns[column].name + '.' + entry.name, entry,
              in_this_process(everyone_, stage, &FlatIndex::parameters, parameter, values));
      });
    }
    for (std::size_t i = 0; i < index.buffers.size(); ++i) {
      downloads.add(
          "buffers." + index.buffers[i].name, index.buffers[i],
          in_this_process(everyone_, stage, &FlatIndex::buffers, i, kept_buffer(stage, i)));
    }
  }
  const Future<std::int64_t> steps_afterwards = select(tallies_, 0, 0).item<std::int64_t>();
  downloads.finish();
  require_of("state", steps_afterwards.get() == small.at("steps").values<std::int64_t>()[0],
             "a recorded step has run on another thread meanwhile; save between its runs");
  for (const auto& [name, array] : use ? small : NamedArrays{}) use(name, array);
}

NamedArrays StateReader::all() const {
  NamedArrays state;
  read([&](const std::string& name, const HostArray& array) { state[name] = array; });
  return state;
}

}  // namespace troupe::detail
