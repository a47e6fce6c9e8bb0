// The public face of a trainer.
#include <troupe/troupe.hpp>

#include "train/saved_state.hpp"
#include "train/traced_pass.hpp"
#include "train/trainer.hpp"

namespace troupe {
namespace {

const detail::ModelState& copy_of(const detail::Trainer& trainer, std::size_t member) {
  const std::size_t members = trainer.copies.size();
  detail::require_of("weights", member < members,
                     "there is no member {} in this process; use 0 to {}", member, members - 1);
  return trainer.copies[member];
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

std::size_t Replica::find(std::string_view name) const {
  const std::optional<std::size_t> number = trainer_->layout->find_parameter(name);
  detail::require_of("DataParallel", number.has_value(), "there is no parameter named {}", name);
  return number.value_or(0);
}

const Tensor& Replica::buffer(std::string_view name) const {
  const std::optional<std::size_t> number = trainer_->layout->find_buffer(name);
  detail::require_of("DataParallel", number.has_value(), "there is no buffer named {}", name);
  return trainer_->copies[member_].buffer_views[number.value_or(0)];
}

void Replica::set_count(const Value& items) const { trainer_->set_count(member_, items); }

DataParallel::DataParallel(const Group& group, const std::vector<Parameter>& parameters,
                           Model model, const DataParallelOptions& options)
    : trainer_(std::make_unique<detail::Trainer>(group, parameters, std::move(model), options)) {}
DataParallel::DataParallel(ForwardModel model, const Group& group,
                           const std::vector<Parameter>& parameters,
                           const DataParallelOptions& options)
    : trainer_(std::make_unique<detail::Trainer>(group, parameters, std::move(model), options)) {}
DataParallel::DataParallel(DataParallel&& other) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&& other) noexcept = default;
DataParallel::~DataParallel() = default;

detail::Trainer& DataParallel::trainer() const {
  detail::require_of("DataParallel", trainer_ != nullptr, "it has been moved from");
  return *trainer_;
}

const Group& DataParallel::group() const { return trainer().group; }
void DataParallel::accumulate(const Batch& batch) { trainer().run(batch, std::nullopt); }
void DataParallel::step(const Batch& batch, double rate) { trainer().run(batch, rate); }

Tensors DataParallel::weights(std::size_t member) const {
  return copy_of(trainer(), member).master_views();
}

Weights DataParallel::named_weights(std::size_t member) const {
  return detail::name_tensors({&copy_of(trainer(), member), 1});
}

const Tensor& DataParallel::buffer(std::string_view name) const {
  return Replica(trainer(), 0).buffer(name);
}

Future<double> DataParallel::take_loss() {
  trainer().warnings.look();
  const Tensor& totals = trainer_->copies[0].loss_sums;
  Future<double> mean = (select(totals, 0, 0) / select(totals, 0, 1)).item<double>();
  fill_(totals, 0);
  return mean;
}

Future<OptimizerStats> DataParallel::stats() const {
  trainer().warnings.look();
  return trainer_->copies[0].stats();
}

ClearedError DataParallel::clear_error() {
  trainer().refuse_in_pass();
  return trainer_->clear_error();
}

NamedArrays DataParallel::state() const {
  const detail::Trainer& own = trainer();
  own.refuse_in_pass();
  detail::require_of("state", !own.has_accumulated,
                     "gradients have been accumulated; take the step first");
  own.warnings.look();
  Tensors generators;
  for (const detail::ModelState& copy : own.copies)
    generators.push_back(copy.worker.upload(detail::generator_rows({copy.worker.generator()})));
  const HostArray rows = own.group.all_gather(generators)[0].download().get();
  NamedArrays state = detail::save_state(std::span(own.copies).first(1));
  state["generators"] = rows;
  return state;
}

void DataParallel::restore(const NamedArrays& state) {
  detail::Trainer& own = trainer();
  own.refuse_in_pass();
  std::optional<detail::Restoration> saved;
  std::exception_ptr failure;
  try {
    saved.emplace(state, std::span(own.copies).first(1));
  } catch (...) {
    failure = std::current_exception();
  }
  // Otherwise the processes would be out of step from here on.
  Tensors fits;
  for (const Worker& worker : own.group.workers())
    fits.push_back(worker.full({}, saved.has_value(), DType::boolean));
  own.group.all_reduce(fits, ReduceOp::min);
  if (!saved) std::rethrow_exception(failure);
  detail::require_of("restore", fits[0].item<bool>().get(),
                     "another process has no state that fits");

  own.warnings.look();
  clear_error();
  saved->load();
  own.broadcast_state();
  own.warnings.restart_from(saved->skipped_steps());
  own.has_accumulated = false;
  for (const detail::ModelState& copy : own.copies)
    copy.worker.set_generator(saved->generator_of(own.group.rank_of(copy.worker)));
}

}  // namespace troupe
