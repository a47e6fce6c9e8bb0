// Shards are gathered a bucket at a time, and a split parameter is then joined on its stage.
#include "train/optimizer/whole_parameters.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "train/optimizer/columns.hpp"

namespace troupe::detail {
namespace {

// Onto the weights, the gradient and the state, as `Update::call_for` takes them.
std::vector<BucketWindow> windows_for(const ModelPart& part, const FlatIndex::Section& section,
                                      std::span<const Update* const> updates) {
  Tensors gradients;
  for (std::size_t i = 0; i < part.copies.size(); ++i)
    gradients.push_back(updates.empty() ? part.copies[i].master : updates[i]->gradient);
  std::vector<BucketWindow> windows{
      {part, FlatIndex::master_column},
      {part, part.index->columns[FlatIndex::master_column], std::move(gradients)}};
  for (std::size_t i = 0; i < part.index->settings.rules[section.rule].state.size(); ++i)
    windows.emplace_back(part, section.first_column + i);
  return windows;
}

// `values` go by part, and then by window.
void join_on_stage(std::vector<Tensors>& values, const Tensor& like) {
  std::vector<Worker> workers;
  workers.reserve(values.size());
  for (const Tensors& own : values) workers.push_back(own[0].worker());
  const Group group(workers);
  for (std::size_t window = 0; window < values[0].size(); ++window) {
    Tensors parts;
    for (const Tensors& own : values) parts.push_back(own[window]);
    parts = raw_parts(replicate(join_parts(group, like, std::move(parts)), group));
    for (std::size_t part = 0; part < parts.size(); ++part) values[part][window] = parts[part];
  }
}

void update_piece(const Update& update, std::size_t section, std::size_t parameter,
                  const Tensors& whole) {
  const FlatIndex& index = *update.model->index;
  const FlatIndex::Entry& entry = index.parameters[parameter];
  if (index.share_of(parameter, index.columns[FlatIndex::master_column], update.model->shard)
          .in_column.size() == 0)
    return;
  Updated updated = update.call_for(parameter, whole);
  const auto cut = [&](Tensor& result) {
    if (!entry.is_split()) return;
    const Tensor all = std::exchange(result, result.worker().empty(entry.shape));
    copy_part(result, all, entry.like, index.tensor_rank);
  };
  cut(updated.weights);
  for (Tensor& each : updated.state) cut(each);
  update.keep(index.sections[section], parameter, updated);
}

}  // namespace

void update_whole_parameters(std::span<const ModelPart> stage, std::size_t section,
                             const std::vector<std::vector<const Update*>>& updates) {
  std::vector<std::vector<BucketWindow>> windows;
  windows.reserve(stage.size());
  for (std::size_t part = 0; part < stage.size(); ++part) {
    windows.push_back(windows_for(stage[part], stage[part].index->sections[section],
                                  updates.empty() ? std::vector<const Update*>() : updates[part]));
  }
  const FlatIndex& index = *stage[0].index;
  for (const FlatIndex::Bucket& bucket : index.buckets_of(index.sections[section])) {
    for (const std::size_t parameter : bucket.parameters) {
      for (std::size_t copy = 0; copy < stage[0].copies.size(); ++copy) {
        std::vector<Tensors> values(stage.size());
        for (std::size_t part = 0; part < stage.size(); ++part) {
          for (BucketWindow& window : windows[part])
            values[part].push_back(window.read(parameter, copy));
        }
        if (updates.empty()) continue;
        if (index.parameters[parameter].is_split())
          join_on_stage(values, index.parameters[parameter].like);
        for (std::size_t part = 0; part < stage.size(); ++part)
          update_piece(*updates[part][copy], section, parameter, values[part]);
      }
    }
  }
}

}  // namespace troupe::detail
