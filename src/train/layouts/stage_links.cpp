// Between processes, a tensor goes as a broadcast between two ranks, which can be recorded.
#include "train/layouts/stage_links.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"

namespace troupe::detail {

Tensor carry(const Tensor& tensor, const Group& to, Direction direction) {
  if (!tensor.defined()) return tensor;
  Tensors parts = raw_parts(tensor);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Worker& worker = to.workers()[i];
    if (parts[i].worker() == worker) continue;
    const StreamGuard guard(worker.side_stream(static_cast<int>(direction)));
    parts[i] = parts[i].to(worker);
  }
  return tensor.is_on_group() ? join_parts(to, tensor, std::move(parts)) : parts[0];
}

TensorForm TensorForm::of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  require_of(trainer_name, !tensor.split_axis(),
             "a layer hands a split tensor on to another process; replicate it first");
  return {tensor.dtype(), std::vector(raw_parts(tensor).size(), tensor.shape())};
}

void TensorForm::encode(std::vector<std::int64_t>& numbers) const {
  const Shape shape = parts.empty() ? Shape() : parts[0];
  numbers.insert(numbers.end(), {static_cast<std::int64_t>(type), std::ssize(parts), shape.rank()});
  numbers.insert(numbers.end(), shape.begin(), shape.end());
}

TensorForm TensorForm::decode(std::span<const std::int64_t>& numbers) {
  const std::span<const std::int64_t> own = std::exchange(numbers, numbers.subspan(3 + numbers[2]));
  return {static_cast<DType>(own[0]), std::vector(own[1], Shape(own.subspan(3, own[2])))};
}

TensorForm StageLinks::form_of(const StagePlan::Use& use, bool of_gradient) const {
  const FlatIndex& index = *grid_.parts[use.owner].index;
  const FlatIndex::Entry& entry = index.entry_named(use.name);
  const DType seen = index.find_parameter(use.name) ? grid_.settings.compute : entry.type;
  TensorForm form{of_gradient ? DType::f32 : seen, {}, entry.like};
  for (std::size_t i = 0; i < grid_.plan.tensor_workers; ++i)
    form.parts.push_back(grid_.parts[use.owner + i].index->entry_named(use.name).shape);
  return form;
}

Tensor StageLinks::move(const Tensor& tensor, std::size_t from, std::size_t to,
                        const TensorForm& form) const {
  const Direction direction = from < to ? Direction::onward : Direction::back;
  if (is_here(from) == is_here(to))
    return is_here(to) ? carry(tensor, group_of(to), direction) : Tensor();
  if (form.parts.empty()) return {};
  Tensors parts = is_here(from) ? raw_parts(carry(tensor, group_of(from), direction)) : Tensors();
  for (std::size_t i = 0; i < form.parts.size(); ++i) {
    if (is_here(to)) parts.push_back(group_of(to).workers()[i].empty(form.parts[i], form.type));
    const int sender = grid_.rank_of(member_, first_part(from) + i),
              receiver = grid_.rank_of(member_, first_part(to) + i);
    grid_.everyone.subgroup({std::min(sender, receiver), std::max(sender, receiver)})
        .broadcast({parts[i]}, sender < receiver ? 0 : 1);
  }
  if (is_here(from)) return {};
  return parts.size() == 1 ? parts[0] : join_parts(group_of(to), form.like, std::move(parts));
}

}  // namespace troupe::detail
