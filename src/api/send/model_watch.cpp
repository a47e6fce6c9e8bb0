// Finding a generator that starts again in each call of a model.
#include "api/send/model_watch.hpp"

#include <troupe/weights.hpp>

#include "api/send/state.hpp"

namespace troupe::detail {

ModelWatch::Scope::Scope(ModelWatch& watch)
    : watch_(watch), outer_(std::exchange(thread_choices().model, &watch)) {}

ModelWatch::Scope::~Scope() {
  watch_.uneven_losses.clear();
  thread_choices().model = outer_;
}

void ModelWatch::begin_call() {
  uneven_losses.clear();
  earlier_draws_ = std::exchange(draws_, {});
}

void ModelWatch::note_draw(const Generator& generator) {
  const std::array state{generator.seed, generator.subsequence, generator.offset};
  if (!earlier_draws_.contains(state) && draws_.insert(state).second) return;
  throw Error(ErrorCode::invalid_argument,
              "DataParallel: the model draws twice from one state of a Generator, but a step's "
              "draws never repeat; make the Generator outside the model, or for values that stay "
              "the same, draw them there");
}

void ModelWatch::forget_draws() {
  draws_.clear();
  earlier_draws_.clear();
}

}  // namespace troupe::detail

bool troupe::is_evaluating() {
  const detail::ModelWatch* model = detail::thread_choices().model;
  return model != nullptr && model->evaluates;
}
