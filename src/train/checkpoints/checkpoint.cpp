// docs/files.md has the format. Every later version of troupe must read each earlier one.
#include <fmt/core.h>

#include <troupe/files.hpp>

#include "api/groups/agreement.hpp"
#include "core/warning.hpp"
#include "train/checkpoints/checksums.hpp"
#include "train/data/loader_progress.hpp"
#include "train/optimizer/optimizer_core.hpp"

namespace troupe {

namespace {

constexpr const char* version_key = "troupe.checkpoint";
constexpr const char* checkpoint_version = "3";

using detail::Checkpoints;

[[noreturn]] void refuse_checkpoint(const std::string& path, const std::string& why) {
  throw Error(ErrorCode::file, fmt::format("{}: {}", path, why));
}

// The large arrays have their types and shapes, but no values.
NamedArrays outline_of(detail::CheckedFile& checked) {
  const SafetensorsFile& file = checked.file;
  NamedArrays outline;
  const auto nothing = std::make_shared<std::byte>();
  for (const std::string& name : file.names()) {
    const bool is_small = file.shape(name).count() <= 8 || name == "generators" ||
                          name == "optimizer" || name == "rule" || name.starts_with("rule.");
    outline[name] =
        is_small ? checked.read(name) : HostArray(nothing, file.shape(name), file.dtype(name));
  }
  return outline;
}

void check_loader(const std::string& path, const NamedArrays& state, const Loader& loader) {
  const auto saved = state.find("loader");
  if (saved == state.end() || saved->second.dtype() != DType::i64 ||
      saved->second.shape() != Shape{3})
    refuse_checkpoint(path, "it was saved without a loader");
  const std::span numbers = saved->second.values<std::int64_t>();
  if (numbers[0] < 0 || numbers[0] > std::int64_t{1} << 62)
    refuse_checkpoint(path, fmt::format("its position, {}, is out of range", numbers[0]));
  if (numbers[2] != loader.size())
    refuse_checkpoint(path, fmt::format("it is of a set of {} samples, but the loader has {}",
                                        numbers[2], loader.size()));
}

std::unique_ptr<detail::CheckedFile> open_checkpoint(const std::string& path) {
  SafetensorsFile file(path);
  if (!file.metadata().contains(version_key))
    refuse_checkpoint(path, "it is not a checkpoint; read it as a SafetensorsFile");
  const std::string version = file.metadata().at(version_key);
  if (version != "1" && version != "2" && version != checkpoint_version)
    refuse_checkpoint(path, fmt::format("it has format version {}, and this troupe reads up to {}",
                                        version, checkpoint_version));
  return std::make_unique<detail::CheckedFile>(path, std::move(file),
                                               version == checkpoint_version);
}

// Returns its outline.
NamedArrays check_checkpoint(const std::string& path, detail::CheckedFile& file,
                             std::span<const detail::ModelPart> parts, const Loader* loader) {
  NamedArrays outline = outline_of(file);
  if (loader != nullptr) check_loader(path, outline, *loader);
  try {
    const detail::Restoration fits(outline, parts);
  } catch (const Error& error) {
    refuse_checkpoint(path, error.what());
  }
  file.check_all();
  return outline;
}

Metadata with_version(Metadata metadata) {
  if (!metadata.emplace(version_key, checkpoint_version).second)
    throw Error(ErrorCode::invalid_argument,
                fmt::format("save_checkpoint: the metadata key {} is reserved", version_key));
  return metadata;
}

// The caller holds the trainer's mutex, so no step comes between the loader's position and its
// state.
detail::StateReader state_of(const Checkpoints::Subject& trainer, const Loader* loader,
                             const CheckpointOptions& options) {
  const detail::Turns& turns = trainer.core.turns;
  if (loader == nullptr) return trainer.state(options);
  const auto [position, batch, seed, last_batch] = detail::LoaderProgress::of(*loader);
  const bool steps_elsewhere = turns.stepping_thread != std::thread::id() &&
                               turns.stepping_thread != std::this_thread::get_id();
  detail::require_of(
      "save_checkpoint", !steps_elsewhere || last_batch <= turns.last_step,
      "another thread has taken a batch that it has not trained on yet, which a resumed "
      "run would miss; save on that thread, or between its steps");
  detail::StateReader state = trainer.state(options);
  state.small["loader"] = {std::array{position, static_cast<std::int64_t>(seed), loader->size()},
                           {3}};
  state.small["shuffle"] = {std::array{loader->shuffles()}, {}};
  state.small["batch"] = {std::array{batch}, {}};
  return state;
}

// Steps may go on while the file is flushed.
void write_checkpoint(const std::string& path, const detail::StateReader& state,
                      const Metadata& metadata, std::unique_lock<std::recursive_mutex> turn) {
  detail::ArrayForms forms = state.forms();
  forms.emplace(detail::checksums_name, std::pair(DType::i64, Shape{std::ssize(forms) + 1}));
  std::optional<detail::SafetensorsWriter> writer;
  try {
    writer.emplace(path, forms, metadata);
  } catch (...) {
    state.read(nullptr);
    throw;
  }
  std::map<std::string, std::int64_t> sums;
  state.read([&](const std::string& name, const HostArray& array) {
    sums[name] = detail::checksum_in_blocks(array);
    writer->put(name, array);
  });
  turn.unlock();
  forms.erase(detail::checksums_name);
  writer->put(detail::checksums_name, detail::checksums_of(sums, forms, metadata));
  writer->commit();
}

void restore_loader(const std::string& path, const NamedArrays& state, Loader& loader) {
  const std::span numbers = state.at("loader").values<std::int64_t>();
  loader.seek(numbers[0], numbers[1]);
  const std::int64_t batch = detail::LoaderProgress::of(loader).batch;
  if (const auto saved = state.find("batch");
      saved != state.end() && saved->second.dtype() == DType::i64) {
    for (const std::int64_t earlier : saved->second.values<std::int64_t>()) {
      if (earlier != batch)
        detail::print_warning(fmt::format("{}: batch was {} and is {}, so the run will differ",
                                          path, earlier, batch));
    }
  }
  const auto saved = state.find("shuffle");
  if (saved == state.end() || saved->second.bytes().size() != 1) return;
  const bool shuffled = saved->second.bytes()[0] != std::byte{0};
  if (shuffled != loader.shuffles())
    detail::print_warning(
        fmt::format("{}: shuffle was {} and is {}, so the samples will come in another order", path,
                    shuffled, !shuffled));
}

Metadata load_into(const std::string& path, const Checkpoints::Subject& trainer, Loader* loader) {
  std::exception_ptr failure;
  std::unique_ptr<detail::CheckedFile> file;
  NamedArrays state;
  try {
    file = open_checkpoint(path);
    state = check_checkpoint(path, *file, trainer.core.parts, loader);
  } catch (...) {
    failure = std::current_exception();
  }
  // With no state this throws too, and so tells the other processes.
  try {
    trainer.restore(state, [&](const std::string& name) { return file->read(name); });
  } catch (const Error& error) {
    if (failure) std::rethrow_exception(failure);
    if (error.code() != ErrorCode::invalid_argument) throw;
    throw Error(ErrorCode::file, fmt::format("{}: {}", path, error.what()));
  }
  if (loader != nullptr) restore_loader(path, state, *loader);
  if (loader == nullptr && state.contains("loader")) {
    detail::print_warning(
        fmt::format("{}: it has a loader's position, but load_checkpoint was given no loader, so "
                    "the data will start again",
                    path));
  }
  Metadata metadata = file->file.metadata();
  metadata.erase(version_key);
  return metadata;
}

void save_from(const std::string& path, const Checkpoints::Subject& subject, const Loader* loader,
               const Metadata& metadata, const CheckpointOptions& options) {
  const Metadata all = with_version(metadata);
  std::unique_lock turn(subject.core.turns.mutex);
  const detail::StateReader state = state_of(subject, loader, options);
  const Group& group = subject.core.everyone;
  std::exception_ptr failure;
  try {
    group.rank_of(group.workers()[0]) == 0 ? write_checkpoint(path, state, all, std::move(turn))
                                           : state.read(nullptr);
  } catch (...) {
    failure = std::current_exception();
  }
  // The other processes wait for the file, and learn whether it is there.
  const bool has_failed = detail::largest_in("save_checkpoint", group, {failure ? 1 : 0})[0] != 0;
  if (failure) std::rethrow_exception(failure);
  if (has_failed) throw Error(ErrorCode::file, path + ": the process of rank 0 could not write it");
}

}  // namespace

void save_checkpoint(const std::string& path, const DataParallel& trainer, const Loader* loader,
                     const Metadata& metadata, const CheckpointOptions& options) {
  save_from(path, Checkpoints::of(trainer), loader, metadata, options);
}
void save_checkpoint(const std::string& path, const Optimizer& optimizer, const Loader* loader,
                     const Metadata& metadata, const CheckpointOptions& options) {
  save_from(path, Checkpoints::of(optimizer), loader, metadata, options);
}

Metadata load_checkpoint(const std::string& path, DataParallel& trainer, Loader* loader) {
  return load_into(path, Checkpoints::of(trainer), loader);
}
Metadata load_checkpoint(const std::string& path, Optimizer& optimizer, Loader* loader) {
  return load_into(path, Checkpoints::of(optimizer), loader);
}

}  // namespace troupe
