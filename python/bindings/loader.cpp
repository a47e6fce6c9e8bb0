// The class `Loader`, and `shard`.
#include "trainers.hpp"

namespace troupe::python {
namespace {

Batch next_batch(Loader& loader) {
  std::optional<Batch> batch;
  poll([&](Seconds moment) { return (batch = loader.next(moment)).has_value(); });
  return std::move(batch).value_or(Batch{});
}

// A source's StopIteration would end the user's loop in silence.
Batch next_of_iterator(Loader& loader) try {
  return next_batch(loader);
} catch (const PythonException& raised) {
  raised.restore();
  nb::python_error error;
  if (!error.matches(PyExc_StopIteration)) throw;
  nb::raise_from(error, PyExc_RuntimeError, "Loader: the source has raised StopIteration");
}

}  // namespace

void bind_loader(nb::module_& module) {
  const LoaderOptions usual;
  const auto batch = "batch"_a = usual.batch, shuffle = "shuffle"_a = usual.shuffle,
             seed = "seed"_a = usual.seed, prefetch = "prefetch"_a = usual.prefetch;
  callback_class<Loader>(module, "Loader",
                         "Batches without end, each a list with a shard for every worker.")
      .def(nb::new_([](const GroupOrWorker& group, const ArrayLike& arrays, std::int64_t batch,
                       bool shuffle, std::uint64_t seed, int prefetch) {
             HostArrays shared;
             for (const nb::handle array : as_list(arrays)) shared.push_back(to_host_array(array));
             return make_unlocked<Loader>(group_of(group), std::move(shared),
                                          LoaderOptions{batch, shuffle, seed, prefetch});
           }),
           "group"_a, "arrays"_a, nb::kw_only(), batch, shuffle, seed, prefetch,
           "Of a list of arrays, or one. Each has a row for each sample, and is copied.")
      .def(
          nb::new_([](const GroupOrWorker& group, std::int64_t size, const Callable& source,
                      std::int64_t batch, bool shuffle, std::uint64_t seed, int prefetch,
                      std::optional<std::int64_t> length, bool pack) {
            Callbacks callbacks;
            return callbacks.give_to(make_unlocked<Loader>(
                group_of(group), size, to_function<HostArrays, std::int64_t>(callbacks.add(source)),
                LoaderOptions{batch, shuffle, seed, prefetch, length, pack}));
          }),
          "group"_a, "size"_a, "source"_a, nb::kw_only(), batch, shuffle, seed, prefetch,
          optional_argument("length"), "pack"_a = false,
          "`source(i)` returns sample i's arrays, on the loader's thread. With `length` they are "
          "padded or packed, and a batch gains a mask.")
      .def("next", next_batch, "The next batch, in new tensors.")
      .def(
          "next",
          [](Loader& loader, double timeout) {
            std::optional<Batch> batch;
            poll([&](Seconds moment) { return (batch = loader.next(moment)).has_value(); },
                 Seconds(timeout));
            return batch;
          },
          "timeout"_a, "The same, or None if no batch is ready within so many seconds.")
      .def("__next__", next_of_iterator)
      .def("__iter__",
           [](nb::handle self) { return nb::borrow<nb::typed<nb::object, Loader>>(self); })
      .def_prop_ro("size", &Loader::size, "The samples in one epoch.")
      .def_prop_ro("position", &Loader::position,
                   "The samples given out so far, over all epochs and ranks.")
      .def_prop_ro("seed", &Loader::seed)
      .def_prop_ro("shuffles", &Loader::shuffles)
      .def("seek", &Loader::seek, "position"_a, "seed"_a = nb::none(), unlocked,
           "Goes on from there.");
  module.def(
      "shard",
      [](const GroupOrWorker& group, const Tensors& whole) {
        return shard(group_of(group), whole);
      },
      "group"_a, "whole"_a, unlocked,
      "Cuts the rows into a shard for each worker, and copies them there.");
}

}  // namespace troupe::python
