// It learns from a recording of the model how each weight is used.
#include "generate/weight_storage.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"
#include "api/ops/narrowed.hpp"
#include "api/programs/batch_trace.hpp"

namespace troupe::detail {
namespace {

void move_together(Tensors& parts, const std::vector<std::size_t>& lot) {
  Tensors flat;
  for (const std::size_t number : lot) {
    if (!parts[number].is_contiguous() || parts[number].dtype() != parts[lot[0]].dtype()) return;
    flat.push_back(reshape(parts[number], {-1}));
  }
  const Tensor whole = concatenate(flat, 0);
  when_ready({whole}).get();
  for (std::int64_t begin = 0; const std::size_t number : lot) {
    Tensor& part = parts[number];
    part = reshape(slice(whole, 0, begin, begin + part.count()), part.shape());
    begin += part.count();
  }
}

// `find` gets the weights' parts while the model is recorded, and `change` each lot that it
// returns.
template <class Find, class Change>
void change_lots(PlacedModel& model, const Find& find, const Change& change) {
  const PrivateFailures thrown_here;
  NamedTensors all = model.weights.all();
  Tensors parts;
  std::vector<Tensor*> owners;
  for (auto& [name, weight] : all) {
    std::ranges::copy(raw_parts(weight), std::back_inserter(parts));
    owners.resize(parts.size(), &weight);
  }
  std::vector<std::vector<std::size_t>> lots;
  const Tensor zero = model.group.workers()[0].zeros({1}, DType::i32);
  record([&] {
    ModelOutline unused;
    logits_of_rows(model, zero, zero, unused);
    lots = find(parts);
  });

  // Or the old ones would stay until the end.
  model.weights = NamedTensors();
  for (const std::vector<std::size_t>& lot : lots) {
    change(parts, lot);
    for (const std::size_t number : lot) {
      Tensor& weight = *owners[number];
      const auto first = parts.begin() + (std::ranges::find(owners, &weight) - owners.begin());
      weight = join_parts(weight.group(), weight, {first, first + std::ssize(raw_parts(weight))});
    }
  }
  model.weights = std::move(all);
}

}  // namespace

void put_side_by_side(PlacedModel& model) {
  change_lots(model, BatchTrace::siblings_among, move_together);
}

bool try_narrowing_weights(PlacedModel& model) {
  bool has_any = false;
  change_lots(model, BatchTrace::only_multiplied_among,
              [&](Tensors& parts, const std::vector<std::size_t>& lot) {
                std::vector<Tensor*> sharers;
                sharers.reserve(lot.size());
                for (const std::size_t number : lot) sharers.push_back(&parts[number]);
                if (parts[lot[0]].dtype() != DType::f64 && try_narrowing(sharers)) has_any = true;
              });
  return has_any;
}

}  // namespace troupe::detail
