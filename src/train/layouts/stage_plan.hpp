// Which layers each stage has, and which worker of a replica holds each weight.
#pragma once

#include <set>

#include <troupe/data_parallel.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe::detail {

inline constexpr const char* trainer_name = "DataParallel";

/// A *part* is what one worker of a replica holds of one stage. As for a `Pass`, each chunk counts
/// as a stage here, so a worker may have several parts.
struct StagePlan {
  /// A parameter or a buffer that a stage needs.
  struct Use {
    std::string name;
    /// The first part of the stage that keeps it, and that of this one. They differ if an earlier
    /// stage uses it too.
    std::size_t owner, user;
  };

  struct Layer {
    std::size_t number;
    /// Among its stage's uses.
    std::vector<std::size_t> uses{};
  };

  struct Stage {
    /// Its parts: one for each of its `tensor_workers`.
    std::size_t first_part = 0, end_part = 0;
    std::vector<Layer> layers{};
    std::vector<Use> uses{};
  };

  /// `seen` has each layer's names and patterns. Throws unless the options fit them.
  StagePlan(const std::vector<std::vector<std::string>>& seen,
            const std::vector<Parameter>& parameters, const DataParallelOptions& options);

  std::size_t parts() const { return stages.back().end_part; }
  std::size_t stage_of(std::size_t part) const { return part / tensor_workers; }
  /// By stage, those that it keeps. The split ones come last.
  std::vector<std::vector<Parameter>> shares_of(const std::vector<Parameter>& all) const;

  std::size_t tensor_workers;
  /// Of a replica. Its parts go to them in turn.
  int workers = 0;
  std::vector<Stage> stages;
  /// By name, as in `Use`.
  std::map<std::string, std::size_t> owners;
  /// Of those that `distribute` names.
  std::map<std::string, Split> splits;
  /// Those that several stages use. No layer may write them, since the others have copies.
  std::set<std::string> shared_by_stages;
};

}  // namespace troupe::detail
