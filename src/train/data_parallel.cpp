// The public face of a trainer, and saving and restoring its state.
#include <algorithm>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "train/trainer.hpp"

namespace troupe {

namespace {

const HostArray& stored(const NamedArrays& state, const std::string& name, DType type,
                        const Shape* shape) {
  const auto found = state.find(name);
  if (found == state.end()) {
    throw Error(
        ErrorCode::invalid_argument,
        fmt::format("restore: {} is missing; the state is of another model or optimiser", name));
  }
  const HostArray& array = found->second;
  const Shape wanted =
      shape != nullptr ? *shape : Shape{std::max<std::int64_t>(array.shape()[0], 1), 3};
  if (array.dtype() != type || array.shape() != wanted) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("restore: {} is {}{}, but must be {}{}", name, to_string(array.dtype()),
                            to_string(array.shape()), to_string(type), to_string(wanted)));
  }
  return array;
}

struct Restoration {
  std::int64_t steps = 0;
  std::span<const std::int64_t> generators;
  std::vector<std::pair<Tensor, HostArray>> loads;
};

Restoration take_apart(const NamedArrays& state, const detail::Trainer& own) {
  const Shape scalar;
  const std::int64_t steps = stored(state, "steps", DType::i64, &scalar).values<std::int64_t>()[0];
  if (steps < 0)
    throw Error(ErrorCode::invalid_argument, fmt::format("restore: steps is {}", steps));
  const std::span generators =
      stored(state, "generators", DType::i64, nullptr).values<std::int64_t>();
  std::vector<std::pair<Tensor, HostArray>> loads;
  for (const auto& [kind, flat] : own.copies[0].persistent()) {
    const Tensors views = own.layout.views(flat);
    for (std::size_t i = 0; i < views.size(); ++i)
      loads.emplace_back(
          views[i], stored(state, kind + '.' + own.layout.names[i], DType::f32, &views[i].shape()));
  }
  const auto weights = std::ranges::count_if(
      state, [](const auto& entry) { return entry.first.starts_with("weights."); });
  if (weights != std::ssize(own.layout.names)) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("restore: the state has {} parameters, but the model has {}", weights,
                            own.layout.names.size()));
  }

  return {steps, generators, std::move(loads)};
}

}  // namespace

const Worker& Replica::worker() const { return trainer_->copies[member_].worker; }

const Tensor& Replica::weight(std::size_t parameter) const {
  trainer_->check_parameter(parameter);
  return trainer_->copies[member_].weight_views[parameter];
}

const Tensor& Replica::gradient(std::size_t parameter) const {
  trainer_->note_gradient(member_, parameter);
  return trainer_->copies[member_].gradient_views[parameter];
}

void Replica::ready(std::size_t parameter) const { trainer_->note_ready(member_, parameter); }

DataParallel::DataParallel(const Group& group, const std::vector<Parameter>& parameters,
                           Model model, const DataParallelOptions& options)
    : trainer_(std::make_unique<detail::Trainer>(group, parameters, std::move(model), options)) {}
DataParallel::DataParallel(DataParallel&& other) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&& other) noexcept = default;
DataParallel::~DataParallel() = default;

detail::Trainer& DataParallel::trainer() const {
  if (!trainer_) throw Error(ErrorCode::invalid_argument, "DataParallel: it has been moved from");
  return *trainer_;
}

const Group& DataParallel::group() const { return trainer().group; }
void DataParallel::accumulate(const Batch& batch) { trainer().run(batch, std::nullopt); }
void DataParallel::step(const Batch& batch, double rate) { trainer().run(batch, rate); }

Tensors DataParallel::weights(std::size_t member) const {
  if (member >= trainer().copies.size()) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("weights: there is no member {} in this process; use 0 to {}", member,
                            trainer_->copies.size() - 1));
  }
  return trainer_->layout.views(trainer_->copies[member].master);
}

Future<double> DataParallel::take_loss() {
  const Tensor& totals = trainer().totals;
  Future<double> mean = (select(totals, 0, 0) / select(totals, 0, 1)).item<double>();
  fill_(totals, 0);
  return mean;
}

ClearedError DataParallel::clear_error() {
  ClearedError all;
  const auto clear = [&](const Tensor& tensor, bool lasts) {
    const ClearedError cleared = tensor.clear_error().get();
    if (!all.error) all.error = cleared.error;
    all.intact = all.intact && (cleared.intact || !lasts);
    if (cleared.error && !lasts) fill_(tensor, 0);
  };
  for (const detail::ModelState& copy : trainer().copies) {
    for (const auto& [name, flat] : copy.persistent()) clear(flat, true);
    clear(copy.compute, true);
    clear(copy.gradient, false);
    if (trainer_->has_accumulated) clear(copy.accumulated, false);
  }
  clear(trainer_->totals, false);
  bool latched = true;
  for (const detail::ModelState& copy : trainer_->copies) {
    copy.latch.clear_error().get();
    latched = latched && copy.latch.item<float>().get() != 0;
    fill_(copy.latch, 0);
  }
  // Updates have run since such a failure, but have changed nothing.
  if (latched && all.error &&
      (all.error->code() == ErrorCode::bad_index || all.error->code() == ErrorCode::user_function))
    all.intact = true;
  // An update may have failed on some workers only. If this fails too, it changes nothing.
  trainer_->broadcast_state();
  for (const detail::ModelState& copy : trainer_->copies) {
    for (const auto& [name, flat] : copy.persistent()) clear(flat, true);
    clear(copy.compute, true);
  }
  return all;
}

NamedArrays DataParallel::state() const {
  const detail::Trainer& own = trainer();
  if (own.has_accumulated)
    throw Error(ErrorCode::invalid_argument,
                "state: gradients have been accumulated; take the step first");
  Tensors generators;
  for (const detail::ModelState& copy : own.copies) {
    const auto [seed, subsequence, offset] = copy.worker.generator();
    generators.push_back(copy.worker.upload(
        std::array{static_cast<std::int64_t>(seed), static_cast<std::int64_t>(subsequence),
                   static_cast<std::int64_t>(offset)},
        {1, 3}));
  }
  NamedArrays state{{"steps", HostArray(std::array{own.steps}, {})},
                    {"generators", own.group.all_gather(generators)[0].download().get()}};
  for (const auto& [kind, flat] : own.copies[0].persistent()) {
    const Tensors views = own.layout.views(flat);
    for (std::size_t i = 0; i < views.size(); ++i)
      state[kind + '.' + own.layout.names[i]] = views[i].download().get();
  }
  return state;
}

void DataParallel::restore(const NamedArrays& state) {
  detail::Trainer& own = trainer();
  Restoration parts;
  std::exception_ptr failure;
  try {
    parts = take_apart(state, own);
  } catch (...) {
    failure = std::current_exception();
  }
  // Otherwise the processes would be out of step from here on.
  Tensors fits;
  for (const Worker& worker : own.group.workers())
    fits.push_back(worker.full({}, failure == nullptr, DType::boolean));
  own.group.all_reduce(fits, ReduceOp::min);
  if (failure) std::rethrow_exception(failure);
  if (!fits[0].item<bool>().get())
    throw Error(ErrorCode::invalid_argument, "restore: another process has no state that fits");
  const auto& [steps, generators, loads] = parts;

  clear_error();
  for (const auto& [view, values] : loads) copy_(view, view.worker().upload(values));
  own.broadcast_state();
  own.steps = steps;
  own.has_accumulated = false;
  for (const detail::ModelState& copy : own.copies) {
    // A rank that is new draws what no other does.
    const std::size_t rank = own.group.rank_of(copy.worker);
    const bool known = 3 * rank < generators.size();
    const std::int64_t* row = &generators[known ? 3 * rank : 0];
    copy.worker.set_generator({static_cast<std::uint64_t>(row[0]), row[1] + (known ? 0 : rank),
                               static_cast<std::uint64_t>(row[2])});
  }
}

}  // namespace troupe
