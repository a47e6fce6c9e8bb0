// What stands behind `Program` and `Arena`.
#pragma once

#include <troupe/program.hpp>

#include "actors/collectives/collective.hpp"
#include "api/send/recorder.hpp"

namespace troupe::detail {

class ArenaState {
 public:
  /// Makes it at least this large on each worker.
  void reserve(const RuntimePtr& runtime, std::span<const std::size_t> bytes);
  /// By worker, and undefined where nothing is needed.
  std::vector<Tensor> blocks() const;

  /// Held while a run is sent, so that no other comes between its parts.
  std::mutex sending;

 private:
  mutable std::mutex mutex_;
  RuntimePtr runtime_;
  std::vector<Tensor> blocks_;
};

class ProgramState {
 public:
  ProgramState(Recorder& recorder, const std::vector<Tensor>& parameters,
               const RecordOptions& options);

  void run(const std::vector<Value>& arguments) const;

 private:
  struct Parameter {
    Tensor tensor;
    bool written = false;
    /// It is small and only read, so each run copies it into the arena.
    bool copied = false;
  };
  /// A storage that is neither a temporary nor reached through a parameter.
  struct Fixed {
    std::shared_ptr<const TensorState> handle;
    std::vector<Range> read, written;
  };

  void take_parameter(Recording& recording, const Tensor& tensor);
  void take_storages(Recorder& recorder);
  void compile_program(Recorder& recorder);
  std::shared_ptr<const CompiledProgram> compile_form(Recording recording,
                                                      std::vector<UserWorkPtr> functions,
                                                      bool collectives_in_graphs);
  /// Whether the run writes what it only reads through argument `index`. Throws if it writes there.
  bool needs_snapshot(const Call& call, std::size_t index,
                      std::span<const Tensor* const> tensors) const;

  std::string name_;
  RuntimePtr runtime_;
  std::shared_ptr<ArenaState> arena_;
  std::vector<Parameter> parameters_;
  std::unordered_map<BufferId, Fixed> fixed_;
  std::vector<Tensor> tokens_;
  /// Names all of those.
  OperandList storages_;
  std::vector<DrawSource> draws_;
  /// Those that have work.
  std::vector<int> workers_;
  /// One of the two is set.
  std::shared_ptr<const CompiledProgram> program_;
  std::optional<CrossingProgram> crossing_;
  mutable std::atomic<std::uint64_t> runs_{0};
};

/// Adds a storage to a run's command, only so that it is kept.
void name_storage(OperandList& operands, const Storage& storage);

}  // namespace troupe::detail
