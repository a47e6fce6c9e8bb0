// A rule only returns new values, so that the optimiser alone decides whether they count.
#include "train/optimizer/rule_call.hpp"

#include <set>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "api/programs/pure_call.hpp"

namespace troupe::detail {
namespace {

void check_result(const UpdateRule& rule, const Tensor& result, const Tensor& like,
                  const std::string& what) {
  require_of(rule.name.c_str(),
             result.defined() && !result.is_on_group() && result.worker() == like.worker() &&
                 result.dtype() == DType::f32 && result.shape() == like.shape(),
             "for {}, it must return f32{} on the same worker", what, to_string(like.shape()));
}

Digest rehearse_on(const UpdateRule& rule, const Worker& worker, const Shape& shape) {
  return rehearse([&] {
    const Tensor any = worker.empty(shape), number = worker.empty({});
    call_rule(rule, {any, any, Tensors(rule.state.size(), any), number, number, number});
  });
}

}  // namespace

Updated call_rule(const UpdateRule& rule, UpdateInputs inputs) {
  const char* given = "an update rule's input; return the new values";
  for (Tensor* each : {&inputs.weights, &inputs.gradient, &inputs.rate, &inputs.step})
    *each = read_only(*each, given);
  for (Tensor& each : inputs.state) each = read_only(each, given);
  Updated updated;
  call_pure(rule.name, rule.is_elementwise, [&] { updated = rule.update(inputs); });
  require_of(rule.name.c_str(), updated.state.size() == rule.state.size(),
             "it declares {} tensors of state, but has returned {}", rule.state.size(),
             updated.state.size());
  // An input that is returned in another's place may be overwritten before it is read.
  const auto settle = [&](Tensor& result, const std::string& what) {
    check_result(rule, result, inputs.weights, what);
    if (result.is_read_only()) result = clone(result);
  };
  settle(updated.weights, "the weights");
  for (std::size_t i = 0; i < rule.state.size(); ++i) settle(updated.state[i], rule.state[i]);
  return updated;
}

void rehearse_rules(const Settings& settings, const std::vector<Parameter>& parameters) {
  const Worker worker = parameters[0].initial.group().workers().at(0);
  std::set<std::pair<std::size_t, std::string>> tried;
  for (const auto& [name, initial] : parameters) {
    const Treatment treatment = settings.treatment_of(name);
    const UpdateRule& rule = settings.rules[treatment.rule];
    const std::string shape = to_string(initial.shape());
    if (treatment.frozen || initial.count() == 0 ||
        !tried.emplace(treatment.rule, rule.is_elementwise ? "" : shape).second)
      continue;
    if (rule.is_elementwise) {
      require_of(rule.name.c_str(),
                 rehearse_on(rule, worker, {3, 128}) == rehearse_on(rule, worker, {5}),
                 "its ops depend on the shape, or on how often it is called; without "
                 "is_elementwise, it gets whole parameters");
      continue;
    }
    try {
      rehearse_on(rule, worker, initial.shape());
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("{}: for {}, of the shape {}: {}", settings.who, name,
                                            shape, error.what()));
    }
  }
}

}  // namespace troupe::detail
