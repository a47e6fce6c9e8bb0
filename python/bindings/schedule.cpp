// The schedules of pipelines.
#include "bindings.hpp"

namespace troupe::python {

void bind_schedule(nb::module_& module) {
  nb::enum_<PipelineSchedule>(module, "PipelineSchedule", "Stands for one of troupe's schedules.")
      .value("gpipe", PipelineSchedule::gpipe)
      .value("one_forward_one_backward", PipelineSchedule::one_forward_one_backward)
      .value("zero_bubble", PipelineSchedule::zero_bubble);
  nb::enum_<PassKind>(module, "PassKind", "The last two are the halves of a backward pass.")
      .value("forward", PassKind::forward)
      .value("backward", PassKind::backward)
      .value("input_gradients", PassKind::input_gradients)
      .value("weight_gradients", PassKind::weight_gradients);
  record_class<StagePass>(module, "StagePass", "A schedule has a list of these for each stage.")
      .def(nb::init<PassKind, int, int>(), enum_argument("kind"), "micro_batch"_a, "chunk"_a = 0)
      .def_ro("kind", &StagePass::kind, nb::rv_policy::copy)
      .def_ro("micro_batch", &StagePass::micro_batch)
      .def_ro("chunk", &StagePass::chunk)
      .def("__eq__", &StagePass::operator==, nb::is_operator(),
           nb::sig("def __eq__(self, other: object, /) -> bool"));
  record_class<ScheduleDrawing>(module, "ScheduleDrawing", "Printing it shows the drawing.")
      .def_ro("text", &ScheduleDrawing::text)
      .def_ro("length", &ScheduleDrawing::length)
      .def_ro("idle_share", &ScheduleDrawing::idle_share)
      .def_ro("peak_micro_batches", &ScheduleDrawing::peak_micro_batches)
      .def_ro("peak_bytes", &ScheduleDrawing::peak_bytes)
      .def("__str__", [](const ScheduleDrawing& self) { return self.text; });
  module
      .def("gpipe_schedule", gpipe_schedule, "stages"_a, "micro_batches"_a,
           "All forward passes, and then all backward passes.")
      .def("one_forward_one_backward_schedule", one_forward_one_backward_schedule, "stages"_a,
           "micro_batches"_a, "Backward passes start as soon as they can.")
      .def("interleaved_schedule", interleaved_schedule, "stages"_a, "micro_batches"_a,
           "chunks"_a = 2, "The same, with several chunks of the layers on each stage.")
      .def("zero_bubble_schedule", zero_bubble_schedule, "stages"_a, "micro_batches"_a,
           "Stages put off the weights' gradients until they would be idle.")
      .def("draw_schedule", draw_schedule, "schedule"_a, unlocked,
           "As planned, with its idle share and what each stage holds.");
}

}  // namespace troupe::python
