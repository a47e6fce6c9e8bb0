// The public face of a trainer.
#include <troupe/troupe.hpp>

#include "train/trainer.hpp"

namespace troupe {
namespace {

std::size_t checked_member(const detail::Trainer& trainer, std::size_t member) {
  const std::size_t members = trainer.grid.members();
  detail::require_of("weights", member < members,
                     "there is no member {} in this process; use 0 to {}", member, members - 1);
  return member;
}

// Host arrays are shared out over this process's workers, so none has to hold the whole model.
std::vector<Parameter> uploaded(const Group& group, std::vector<Parameter> all) {
  for (Parameter& each : all) {
    const HostArray* array = each.initial.on_host();
    if (array == nullptr || group.workers().empty()) continue;
    each.initial = array->shape().rank() == 0 ? group.workers()[0].upload(*array)
                                              : distribute(*array, group.workers(), 0);
  }
  return all;
}

std::unique_ptr<detail::Trainer> make_trainer(const Group& group,
                                              const std::vector<Parameter>& parameters,
                                              detail::Trainer::Model model,
                                              DataParallelOptions options) {
  options.buffers = uploaded(group, std::move(options.buffers));
  return std::make_unique<detail::Trainer>(group, uploaded(group, parameters), std::move(model),
                                           options);
}

}  // namespace

const Worker& Replica::worker() const { return trainer_->grid.at(member_, 0).worker; }

const Tensor& Replica::weight(std::size_t parameter) const {
  trainer_->check_parameter(parameter);
  return trainer_->grid.at(member_, 0).read_only_views[parameter];
}

const Tensor& Replica::gradient(std::size_t parameter) const {
  trainer_->note_gradient(member_, parameter);
  return trainer_->grid.at(member_, 0).gradient_views[parameter];
}

void Replica::ready(std::size_t parameter) const { trainer_->note_ready(member_, parameter); }

std::size_t Replica::find(std::string_view name) const {
  const std::optional<std::size_t> number = trainer_->grid.parts[0].index->find_parameter(name);
  detail::require_of("DataParallel", number.has_value(), "there is no parameter named {}", name);
  return number.value_or(0);
}

const Tensor& Replica::buffer(std::string_view name) const {
  const NamedTensors& views = trainer_->grid.views(member_);
  const auto found = views.find(std::string(name));
  if (found != views.end() && !found->second.is_read_only()) return found->second;
  const bool is_elsewhere = found == views.end() && trainer_->grid.spans_processes &&
                            trainer_->grid.plan.owners.contains(std::string(name));
  throw Error(ErrorCode::invalid_argument,
              fmt::format("DataParallel: there is no buffer named {}{}", name,
                          is_elsewhere ? " in this process; read it from named_weights()" : ""));
}

void Replica::set_count(const Value& items) const { trainer_->set_count(member_, items); }

void Replica::add_metric(const std::string& name, const Metric& metric) const {
  trainer_->add_metric(member_, name, metric);
}

DataParallel::DataParallel(const Group& group, const std::vector<Parameter>& parameters,
                           Model model, const DataParallelOptions& options)
    : trainer_(make_trainer(group, parameters, std::move(model), options)) {}
DataParallel::DataParallel(ForwardModel model, const Group& group,
                           const std::vector<Parameter>& parameters,
                           const DataParallelOptions& options)
    : trainer_(make_trainer(group, parameters, detail::LayeredModel(std::move(model)), options)) {}
DataParallel::DataParallel(const Group& group, const std::vector<Parameter>& parameters,
                           std::vector<Layer> layers, const DataParallelOptions& options)
    : trainer_(make_trainer(group, parameters, detail::LayeredModel(std::move(layers)), options)) {}
DataParallel::DataParallel(DataParallel&& other) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&& other) noexcept = default;
DataParallel::~DataParallel() = default;

detail::Trainer& DataParallel::trainer() const {
  detail::require_of("DataParallel", trainer_ != nullptr, "it has been moved from");
  return *trainer_;
}

const Group& DataParallel::group() const { return trainer().grid.heads(); }

void DataParallel::accumulate(const Batch& batch) {
  const auto turn = trainer().take_turn();
  trainer_->run(batch, std::nullopt);
}

void DataParallel::step(const Batch& batch, double rate) {
  const auto turn = trainer().take_turn();
  trainer_->run(batch, rate);
}

Future<MetricMeans> DataParallel::evaluate(const Batch& batch) {
  const auto turn = trainer().take_turn();
  std::optional<Batch> left = batch;
  return trainer_->evaluate([&] { return std::exchange(left, std::nullopt); });
}

Future<MetricMeans> DataParallel::evaluate(Loader& loader, std::optional<std::int64_t> batches) {
  detail::require_of("evaluate", batches.value_or(1) >= 1, "batches is {}; use 1 or more",
                     batches.value_or(0));
  const auto turn = trainer().take_turn();
  const std::int64_t epoch = loader.position() / loader.size();
  return trainer_->evaluate([&, taken = std::int64_t{0}]() mutable {
    const bool is_over = batches ? taken++ == *batches : loader.position() / loader.size() != epoch;
    return is_over ? std::nullopt : std::optional(loader.next());
  });
}

ScheduleDrawing DataParallel::draw_schedule(const Batch& batch) {
  const auto turn = trainer().take_turn();
  return trainer_->draw_schedule(batch);
}

Tensors DataParallel::weights(std::size_t member) const {
  const std::lock_guard lock(trainer().optimizer.turns.mutex);
  trainer_->optimizer.monitor->look();
  return trainer_->grid.master_weights(checked_member(*trainer_, member));
}

Weights DataParallel::named_weights(std::size_t member) const {
  std::unique_lock lock(trainer().optimizer.turns.mutex, std::defer_lock);
  if (trainer_->grid.shards_weights() || trainer_->grid.spans_processes) lock.lock();
  NamedTensors all = trainer_->grid.named_weights(checked_member(*trainer_, member));
  trainer_->optimizer.monitor->look();
  for (auto& [name, tensor] : all) {
    if (member != 0 && !tensor.is_read_only())
      tensor = detail::read_only(
          tensor, "one replica's buffer; write the trainer's `buffer`, which reaches all");
  }
  return all;
}

Weights DataParallel::averaged_weights() const {
  const std::lock_guard lock(trainer().optimizer.turns.mutex);
  NamedTensors all = trainer_->grid.joined(trainer_->optimizer.averages());
  all.merge(named_weights().all());
  return all;
}

void DataParallel::set_weight(std::string_view name, const Tensor& values) {
  const auto turn = trainer().take_turn();
  set_weight_in(trainer_->grid.parts, name, values);
}

const Tensor& DataParallel::buffer(std::string_view name) const {
  return Replica(trainer(), 0).buffer(name);
}

Future<double> DataParallel::take_loss() {
  const std::lock_guard lock(trainer().optimizer.turns.mutex);
  trainer_->optimizer.monitor->look();
  const Tensor totals = slice(trainer_->grid.states[0]->header_sums, 0, 0, 2);
  Future<double> mean = (select(totals, 0, 0) / select(totals, 0, 1)).item<double>();
  fill_(totals, 0);
  return mean;
}

Future<MetricMeans> DataParallel::take_metrics() {
  const std::lock_guard lock(trainer().optimizer.turns.mutex);
  const Tensor& totals = trainer_->grid.states[0]->header_sums;
  Future<MetricMeans> means = trainer_->metrics.means(totals, /*with_loss=*/false);
  fill_(slice(totals, 0, 2, totals.count()), 0);
  return means;
}

Future<OptimizerStats> DataParallel::stats() const {
  const std::lock_guard lock(trainer().optimizer.turns.mutex);
  return trainer_->optimizer.stats();
}

RecordingStats DataParallel::recording_stats() const { return trainer().recordings.stats(); }

std::vector<ProductChoice> DataParallel::fp8_products() const {
  const auto turn = trainer().take_turn();
  return {trainer_->products().begin(), trainer_->products().end()};
}

std::string DataParallel::dump() const { return trainer().recordings.dump(); }

ClearedError DataParallel::clear_error() {
  const auto turn = trainer().take_turn();
  return trainer_->clear_error();
}

NamedArrays DataParallel::state() const {
  const auto turn = trainer().take_turn();
  return trainer_->state({}).all();
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the trainer.
void DataParallel::restore(const NamedArrays& state) {
  detail::Checkpoints::of(*this).restore(state,
                                         [&](const std::string& name) { return state.at(name); });
}

detail::Checkpoints::Subject detail::Checkpoints::of(const DataParallel& trainer) {
  Trainer& own = trainer.trainer();
  return {own.optimizer,
          [&own](const CheckpointOptions& options) {
            const auto turn = own.take_turn();
            return own.state(options);
          },
          [&own](const NamedArrays& outline, const ArraySource& source) {
            const auto turn = own.take_turn();
            own.restore(outline, source);
          }};
}

}  // namespace troupe
