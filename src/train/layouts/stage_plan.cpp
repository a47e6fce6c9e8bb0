// Matching the layers' patterns to names, stage by stage.
#include "train/layouts/stage_plan.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "pipeline/order.hpp"
#include "train/names.hpp"

namespace troupe::detail {
namespace {

std::vector<int> layers_by_stage(int layers, const DataParallelOptions& options) {
  require_of(trainer_name, options.stages >= 1, "stages is {}; use 1 or more", options.stages);
  const int chunks = chunks_in(options.schedule);
  const std::string of_chunks = chunks > 1 ? fmt::format(" of {} chunks", chunks) : "";
  require_of(trainer_name, options.stages <= layers / chunks,
             "{} stages{} need as many layers, but the model has {}; give it as a list of layers",
             options.stages, of_chunks, layers);
  const int stages = options.stages * chunks;
  std::vector<int> counts = options.stage_layers;
  for (int stage = 0; options.stage_layers.empty() && stage < stages; ++stage)
    counts.push_back((layers + stages - 1 - stage) / stages);
  require_of(trainer_name, std::ssize(counts) == stages,
             "stage_layers has {} numbers, but stages is {}{}", counts.size(), options.stages,
             chunks > 1 ? ", each" + of_chunks : "");
  require_of(trainer_name, std::ranges::min(counts) >= 1,
             "stage_layers has {}; each stage needs a layer", std::ranges::min(counts));
  const std::int64_t total = std::reduce(counts.begin(), counts.end(), std::int64_t{0});
  require_of(trainer_name, total == layers, "stage_layers adds up to {}, but there are {} layers",
             total, layers);
  return counts;
}

// Positions in `names`. `who` has listed the patterns.
std::set<std::size_t> names_matching(const std::vector<std::string>& patterns,
                                     const NameIndex& names, const std::string& who) {
  std::set<std::size_t> found;
  for (const std::string& pattern : patterns) {
    const std::vector<std::size_t> matches = names.matching(pattern);
    found.insert(matches.begin(), matches.end());
    require_of(trainer_name, !matches.empty(), "{} names {}, which matches no parameter or buffer",
               who, pattern);
  }
  return found;
}

std::size_t checked_tensor_workers(int count) {
  require_of(trainer_name, count >= 1, "tensor_workers is {}; use 1 or more", count);
  return count;
}

}  // namespace

StagePlan::StagePlan(const std::vector<std::vector<std::string>>& seen,
                     const std::vector<Parameter>& parameters, const DataParallelOptions& options)
    : tensor_workers(checked_tensor_workers(options.tensor_workers)) {
  std::vector<std::string> listed;
  for (const std::vector<Parameter>* list : {&parameters, &options.buffers}) {
    for (const Parameter& each : *list) listed.push_back(each.name);
  }
  const NameIndex names(listed);
  for (const auto& [pattern, split] : options.distribute) {
    const std::size_t before = splits.size();
    for (const std::size_t name : names_matching({pattern}, names, "distribute"))
      splits.emplace(names[name], split);
    require_of(trainer_name, splits.size() > before,
               "distribute names {}, but earlier patterns match all that it does; list it first",
               pattern);
  }

  std::size_t next_layer = 0;
  for (const int count : layers_by_stage(static_cast<int>(seen.size()), options)) {
    Stage stage{.first_part = stages.empty() ? 0 : parts()};
    std::set<std::size_t> used;
    for (; std::ssize(stage.layers) < count; ++next_layer) {
      const std::set<std::size_t> own =
          names_matching(seen[next_layer], names, fmt::format("layer {}", next_layer));
      stage.layers.push_back({next_layer, {own.begin(), own.end()}});
      used.insert(own.begin(), own.end());
    }
    stage.end_part = stage.first_part + tensor_workers;

    std::map<std::size_t, std::size_t> use_of;
    for (const std::size_t name : used) {
      const std::size_t user = stage.first_part;
      const std::size_t owner = owners.emplace(names[name], user).first->second;
      if (owner != user) shared_by_stages.insert(names[name]);
      use_of[name] = stage.uses.size();
      stage.uses.push_back({names[name], owner, user});
    }
    for (Layer& layer : stage.layers) {
      for (std::size_t& use : layer.uses) use = use_of[use];
    }
    stages.push_back(std::move(stage));
  }
  workers = options.stages * options.tensor_workers;
  for (const std::string& name : listed)
    require_of(trainer_name, owners.contains(name), "no layer names {} among its weights", name);
}

std::vector<std::vector<Parameter>> StagePlan::shares_of(const std::vector<Parameter>& all) const {
  std::vector<std::vector<Parameter>> shares(stages.size());
  for (const bool splits_it : {false, true}) {
    for (const Parameter& each : all) {
      if ((tensor_workers > 1 && splits.contains(each.name)) == splits_it)
        shares[owners.at(each.name) / tensor_workers].push_back(each);
    }
  }
  return shares;
}

}  // namespace troupe::detail
