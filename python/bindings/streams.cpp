// Streams, events, barriers, and guards for `with`.
#include <thread>

#include "future.hpp"

namespace troupe::python {
namespace {

/// A C++ guard that lives from `__enter__` to `__exit__`.
template <class Guard>
class Scope {
 public:
  template <class... Arguments>
  explicit Scope(const Arguments&... arguments)
      : make_([arguments...] { return new Guard(arguments...); }) {}

  void enter() { open_.emplace_back(std::this_thread::get_id(), make()); }
  void exit() {
    const auto own =
        std::ranges::find(open_.rbegin(), open_.rend(), std::this_thread::get_id(), &Entry::first);
    if (own == open_.rend())
      throw Error(ErrorCode::wrong_thread, "a guard must end on the thread that began it");
    Guard* const guard = own->second;
    open_.erase(std::next(own).base());
    const Unlocked while_sending;
    delete guard;
  }

 private:
  /// A guard that is never left must not end on whichever thread collects this.
  using Entry = std::pair<std::thread::id, Guard*>;

  Guard* make() const {
    const Unlocked while_sending;
    return make_();
  }

  std::function<Guard*()> make_;
  std::vector<Entry> open_;
};

template <class Guard>
nb::class_<Scope<Guard>> guard_class(nb::module_& module, const char* name, const char* about) {
  return nb::class_<Scope<Guard>>(module, name, about)
      .def("__enter__", &Scope<Guard>::enter)
      .def("__exit__", [](Scope<Guard>& self, const nb::args& /*exception*/) { self.exit(); });
}

bool wait_for_event(const Event& event, double seconds) {
  return poll([&](Seconds moment) { return event.wait_for(moment); }, Seconds(seconds));
}

void wait_for_good(const Event& event) {
  wait_for_event(event, Seconds::max().count());
  const Unlocked while_waiting;
  event.wait();
}

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<Event>(module, "Event", "A point in a stream.")
      .def("ready", &Event::ready, unlocked, "Whether the stream has passed it.")
      .def("wait", wait_for_good, "Waits until it has.")
      .def("wait_for", wait_for_event, "seconds"_a,
           "Waits at most so long, and returns `ready()`.");
  module.def(
      "seconds_between",
      [](const Event& start, const Event& end) {
        wait_for_good(start);
        wait_for_good(end);
        const Unlocked while_waiting;
        return seconds_between(start, end);
      },
      "start"_a, "end"_a,
      "Waits for two events of one worker, and returns the device time between them.");

  nb::class_<Stream>(module, "Stream",
                     "One of a worker's streams. Results never depend on which is used.")
      .def_prop_ro("worker", &Stream::worker, nb::rv_policy::copy)
      .def_prop_ro("index", &Stream::index, "Negative for a side stream.")
      .def("record", &Stream::record, unlocked, "Marks the end of the work sent to it so far.")
      .def("wait", nb::overload_cast<const Event&>(&Stream::wait, nb::const_), "event"_a, unlocked,
           "Its later work follows the event.")
      .def("wait", nb::overload_cast<const std::vector<Stream>&>(&Stream::wait, nb::const_),
           "streams"_a, unlocked, "Its later work follows the work so far on these.")
      .def(
          "synchronize",
          [](const Stream& self) { send_and_await([&] { return self.when_done(); }); },
          "Waits for its work so far.")
      .def("when_done", &Stream::when_done, unlocked, "The same as a future.")
      .def(
          "__eq__", [](const Stream& a, const Stream& b) { return a == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", &Stream::index);
  module.def("barrier", nb::overload_cast<const std::vector<Stream>&>(barrier), "streams"_a,
             unlocked,
             "Later work on each follows the work so far on all. The caller does not wait.");
  module.def("barrier", nb::overload_cast<const std::vector<Worker>&>(barrier), "workers"_a,
             unlocked, "The same for all streams of these workers.");

  guard_class<StreamGuard>(module, "StreamGuard",
                           "In its `with`, this thread's ops go to the stream with this index.")
      .def(nb::init<Stream>(), "stream"_a);
  guard_class<BlasGuard>(module, "BlasGuard",
                         "In its `with`, this thread's products use this BLAS handle.")
      .def(nb::init<Worker, int>(), "worker"_a, "handle"_a);
  guard_class<WorkerGuard>(module, "WorkerGuard",
                           "In its `with`, this is the thread's `Runtime.current_worker`.")
      .def(nb::init<Worker>(), "worker"_a);
  guard_class<Region>(module, "Region", "Names the work of its `with`, in a trace and in Nsight.")
      .def(nb::init<Worker, std::string>(), "worker"_a, "name"_a);
  module.def("current_stream", current_stream, "The index of this thread's stream.");
  module.def("current_blas_handle", current_blas_handle, "The index of this thread's BLAS handle.");
}

}  // namespace troupe::python
