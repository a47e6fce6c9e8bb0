// Pipelines of hand-written stages.
#include "callbacks.hpp"
#include "future.hpp"

namespace troupe::python {
namespace {

/// Python gets a copy, whose `saved` is a list that it can append to.
struct MicroBatchCopy {
  std::int64_t index;
  Tensors inputs, targets;
  nb::typed<nb::list, Tensor> saved;
};

template <class... More>
std::function<Tensors(MicroBatch&, const More&...)> stage_function(Held callable) {
  return [function = std::move(callable)](MicroBatch& batch, const More&... more) {
    const Locked locked;
    const nb::object copy = nb::cast(
        MicroBatchCopy{batch.index, batch.inputs, batch.targets, nb::list(nb::cast(batch.saved))});
    const nb::object result = call(function, nb::make_tuple(copy, more...));
    const std::optional<Tensors> saved = load_tensors(copy.attr("saved"));
    if (!saved) throw nb::type_error("a micro-batch's `saved` can hold only tensors");
    batch.saved = *saved;
    return result.is_none() ? Tensors{} : result_as<Tensors>(function, result);
  };
}

}  // namespace

void bind_pipeline(nb::module_& module) {
  nb::class_<MicroBatchCopy>(
      module, "MicroBatch",
      "What a stage knows of a micro-batch. Its forward pass may fill `saved`.")
      .def_ro("index", &MicroBatchCopy::index)
      .def_ro("inputs", &MicroBatchCopy::inputs)
      .def_ro("targets", &MicroBatchCopy::targets)
      .def_rw("saved", &MicroBatchCopy::saved);
  callback_class<Stage>(
      module, "Stage",
      "A worker or a group, with `forward(batch)`, and for training, `backward(batch, gradients)`.")
      .def(
          "__init__",
          [](nb::pointer_and_handle<Stage> self, const GroupOrWorker& place,
             const Callable& forward, const std::optional<Callable>& backward) {
            Callbacks callbacks;
            new (self.p)
                Stage{group_of(place), stage_function(callbacks.add(forward)),
                      backward ? stage_function<Tensors>(callbacks.add(*backward)) : nullptr};
            callbacks.give_to(self.h);
          },
          "place"_a, "forward"_a, "backward"_a = nb::none());
  record_class<PipelineReport>(module, "PipelineReport",
                               "Device times, and the share in which the stages were not busy.")
      .def_ro("seconds", &PipelineReport::seconds)
      .def_ro("busy_seconds", &PipelineReport::busy_seconds)
      .def_ro("bubble", &PipelineReport::bubble);
  callback_class<Pipeline>(module, "Pipeline",
                           "Stages that work on different micro-batches at the same time.")
      .def(nb::new_([](const std::vector<const Stage*>& stages, int capacity) {
             Callbacks callbacks;
             return callbacks.give_to(
                 make_unlocked<Pipeline>(callbacks.keep_all(stages), PipelineOptions{capacity}));
           }),
           "stages"_a, nb::kw_only(), "queue_capacity"_a = PipelineOptions{}.queue_capacity)
      .def(
          "submit", &Pipeline::submit, "inputs"_a, unlocked,
          "Sends a micro-batch through the forward passes. It waits while the first queue is full.")
      .def("train", &Pipeline::train, "inputs"_a, "targets"_a = nb::tuple(),
           enum_argument("schedule") = PipelineSchedule::one_forward_one_backward, unlocked,
           "Sends both passes of all the micro-batches, and returns a future for each.")
      .def(
          "take_report",
          [](const std::shared_ptr<Pipeline>& self) {
            return interruptibly([self] { return self->take_report(); });
          },
          "Waits for its work, and reports on what was sent since the last call.");
}

}  // namespace troupe::python
