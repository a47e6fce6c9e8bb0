// docs/files.md has the format. Every later version of troupe must read each earlier one.
#include <fmt/core.h>

#include <troupe/files.hpp>

#include "core/warning.hpp"

namespace troupe {

namespace {

constexpr const char* version_key = "troupe.checkpoint";
constexpr const char* checkpoint_version = "2";

std::pair<NamedArrays, Metadata> read_checkpoint(const std::string& path, const Loader* loader) {
  const auto fail = [&](const std::string& why) {
    throw Error(ErrorCode::file, fmt::format("{}: {}", path, why));
  };
  const SafetensorsFile file(path);
  Metadata metadata = file.metadata();
  if (!metadata.contains(version_key)) fail("it is not a checkpoint; read it as a SafetensorsFile");
  if (const std::string version = metadata.extract(version_key).mapped();
      version != "1" && version != checkpoint_version)
    fail(fmt::format("it has format version {}, and this troupe reads up to {}", version,
                     checkpoint_version));

  NamedArrays state = file.read_all();
  const HostArray place = state["loader"];
  if (loader != nullptr) {
    if (place.dtype() != DType::i64 || place.shape() != Shape{3})
      fail("it was saved without a loader");
    const std::span numbers = place.values<std::int64_t>();
    if (numbers[0] < 0 || numbers[0] > std::int64_t{1} << 62)
      fail(fmt::format("its position, {}, is out of range", numbers[0]));
    if (numbers[2] != loader->size())
      fail(fmt::format("it is of a set of {} samples, but the loader has {}", numbers[2],
                       loader->size()));
  }
  return {std::move(state), std::move(metadata)};
}

Metadata with_version(Metadata metadata) {
  if (!metadata.emplace(version_key, checkpoint_version).second)
    throw Error(ErrorCode::invalid_argument,
                fmt::format("save_checkpoint: the metadata key {} is reserved", version_key));
  return metadata;
}

NamedArrays with_loader(NamedArrays state, const Loader* loader) {
  if (loader == nullptr) return state;
  state["loader"] = {
      std::array{loader->position(), static_cast<std::int64_t>(loader->seed()), loader->size()},
      {3}};
  state["shuffle"] = {std::array{loader->shuffles()}, {}};
  return state;
}

void restore_loader(const std::string& path, const NamedArrays& state, Loader& loader) {
  const std::span numbers = state.at("loader").values<std::int64_t>();
  loader.seek(numbers[0], numbers[1]);
  const auto saved = state.find("shuffle");
  if (saved == state.end() || saved->second.bytes().size() != 1) return;
  const bool shuffled = saved->second.bytes()[0] != std::byte{0};
  if (shuffled != loader.shuffles())
    detail::print_warning(
        fmt::format("{}: shuffle was {} and is {}, so the samples will come in another order", path,
                    shuffled, !shuffled));
}

template <class Trainer>
Metadata load_into(const std::string& path, Trainer& trainer, Loader* loader) {
  std::exception_ptr failure;
  NamedArrays state;
  Metadata metadata;
  try {
    std::tie(state, metadata) = read_checkpoint(path, loader);
  } catch (...) {
    failure = std::current_exception();
  }
  // With no state this throws too, and so tells the other processes.
  try {
    trainer.restore(state);
  } catch (const Error& error) {
    if (failure) std::rethrow_exception(failure);
    if (error.code() != ErrorCode::invalid_argument) throw;
    throw Error(ErrorCode::file, fmt::format("{}: {}", path, error.what()));
  }
  if (loader != nullptr) restore_loader(path, state, *loader);
  return metadata;
}

}  // namespace

void save_checkpoint(const std::string& path, const DataParallel& trainer, const Loader* loader,
                     const Metadata& metadata) {
  const Metadata all = with_version(metadata);
  const NamedArrays state = with_loader(trainer.state(), loader);
  const Group& group = trainer.group();
  std::exception_ptr failure;
  try {
    if (group.rank_of(group.workers()[0]) == 0) save_safetensors(path, state, all);
  } catch (...) {
    failure = std::current_exception();
  }
  // The other processes wait for the file, and learn whether it is there.
  Tensors saved;
  for (const Worker& worker : group.workers())
    saved.push_back(worker.full({}, failure == nullptr, DType::boolean));
  group.broadcast(saved, 0);
  if (failure) std::rethrow_exception(failure);
  if (!saved[0].item<bool>().get())
    throw Error(ErrorCode::file, path + ": the process of rank 0 could not write it");
}

void save_checkpoint(const std::string& path, const Optimizer& optimizer, const Loader* loader,
                     const Metadata& metadata) {
  save_safetensors(path, with_loader(optimizer.state(), loader), with_version(metadata));
}

Metadata load_checkpoint(const std::string& path, DataParallel& trainer, Loader* loader) {
  return load_into(path, trainer, loader);
}
Metadata load_checkpoint(const std::string& path, Optimizer& optimizer, Loader* loader) {
  return load_into(path, optimizer, loader);
}

}  // namespace troupe
