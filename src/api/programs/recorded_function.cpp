// Finding a call's recording by the form of its arguments.
#include <troupe/ops/copy.hpp>

#include "api/programs/program_state.hpp"
#include "core/lru_cache.hpp"

namespace troupe {
namespace detail {

class Recordings {
 public:
  Recordings(std::function<Tensors(const Tensors&)> function, RecordOptions options)
      : function_(std::move(function)), options_(std::move(options)) {
    if (!function_)
      throw Error(ErrorCode::invalid_argument, "RecordedFunction: the function is empty");
  }

  Tensors call(const Tensors& arguments) {
    if (thread_choices().recorder != nullptr || thread_choices().observer != nullptr)
      return function_(arguments);
    refuse_on_worker(options_.name.c_str());
    const std::vector<Index> form = form_of(arguments);
    // Until the results are copied, no other run may write them.
    const std::lock_guard lock(mutex_);
    const Entry& entry = entries_.find_or_insert(form, [&] { return make_entry(arguments); });
    if (entry.program) entry.program->run({arguments.begin(), arguments.end()});
    Tensors results;
    for (const Tensor& result : entry.results) results.push_back(clone(result));
    return results;
  }

 private:
  struct Entry {
    /// Null if the function sent no ops.
    std::unique_ptr<const ProgramState> program;
    Tensors results;
  };

  std::vector<Index> form_of(const Tensors& arguments) const {
    std::vector<Index> form;
    for (const Tensor& argument : arguments) {
      const TensorState& state = Handles::of(argument, options_.name.c_str());
      form.insert(form.end(),
                  {reinterpret_cast<Index>(state.storage->runtime.get()), state.worker(),
                   static_cast<Index>(state.type), argument.is_pinned() ? 1 : 0, argument.rank()});
      for (int axis = 0; axis < argument.rank(); ++axis) {
        const Index size = state.layout.shape[axis];
        form.insert(form.end(), {size, size > 1 ? state.layout.strides[axis] : 0});
      }
    }
    return form;
  }

  // It never gets memory, so a recording keeps no argument alive.
  Tensor parameter_like(const Tensor& argument) const {
    Layout layout = layout_of(argument);
    layout.offset = 0;
    const Tensor whole = Call(options_.name.c_str(), {&argument})
                             .make({static_cast<Index>(layout.range(DType::u8).end)},
                                   argument.dtype(), Handles::of(argument).storage->spec.memory);
    return view_of(whole, layout);
  }

  Entry make_entry(const Tensors& arguments) const {
    Tensors parameters;
    for (const Tensor& argument : arguments) parameters.push_back(parameter_like(argument));
    Recorder recorder;
    Entry entry{nullptr, function_(parameters)};
    for (Tensor& result : entry.results) {
      Handles::of(result, options_.name.c_str());
      if (std::ranges::any_of(parameters,
                              [&](const Tensor& own) { return may_overlap(own, result); }))
        result = clone(result);
    }
    if (recorder.runtime)
      entry.program = std::make_unique<const ProgramState>(recorder, parameters, options_);
    return entry;
  }

  std::function<Tensors(const Tensors&)> function_;
  RecordOptions options_;
  std::mutex mutex_;
  LruCache<std::vector<Index>, Entry> entries_{256};
};

}  // namespace detail

RecordedFunction::RecordedFunction(std::function<Tensors(const Tensors&)> function,
                                   const RecordOptions& options)
    : recordings_(std::make_shared<detail::Recordings>(std::move(function), options)) {}

Tensors RecordedFunction::operator()(const Tensors& arguments) const {
  if (!recordings_)
    throw Error(ErrorCode::invalid_argument, "RecordedFunction: it has been moved from");
  return recordings_->call(arguments);
}

}  // namespace troupe
