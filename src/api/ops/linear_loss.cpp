// The output layer and its loss, a piece of the rows at a time. Each piece's gradients are made
// while its logits are there, so no product is repeated.
#include <bit>

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/losses.hpp"
#include "api/ops/map.hpp"
#include "api/send/model_watch.hpp"
#include "core/scope_exit.hpp"

namespace troupe {
namespace detail {
namespace {

struct LossInPieces {
  /// `visit` gets a function that takes a piece's rows of any tensor.
  template <class Visit>
  void for_each(Index rows, const Visit& visit) const {
    for (Index first = 0; first < rows; first += rows_at_once)
      visit(
          [&](const Tensor& x) { return slice(x, 0, first, std::min(first + rows_at_once, rows)); },
          first == 0);
  }

  /// Fills those of `losses`, `dx` and `dw` that are defined. The gradients are of the losses' sum,
  /// or with `factors`, of each times its own.
  void send(const Tensor& x, const Tensor& weight, const Tensor& labels, const Tensor& factors,
            const Tensor& losses, const Tensor& dx, const Tensor& dw) const {
    for_each(x.size(0), [&](const auto& piece, bool is_first) {
      const Tensor slopes =
          plain_cross_entropy(linear(piece(x), weight), piece(labels), {.ignore = ignore},
                              losses.defined() ? into(piece(losses)) : Into(), {})
              .gradient;
      if (factors.defined()) mul_(slopes, unsqueeze(cast(piece(factors), slopes.dtype()), 1));
      if (dx.defined()) matmul(slopes, weight, into(piece(dx)));
      if (dw.defined())
        matmul(transpose(slopes), piece(x), {.beta = is_first ? 0.0 : 1.0}, into(dw));
    });
  }

  // The ops' own rules combine the parts, and the backward pass makes the logits again.
  Tensor on_group(const Tensor& x, const Tensor& weight, const Tensor& labels) const {
    Tensors losses;
    for_each(x.size(0), [&](const auto& piece, bool /*is_first*/) {
      losses.push_back(recompute([&] {
        return plain_cross_entropy(linear(piece(x), weight), piece(labels), {.ignore = ignore}, {},
                                   {})
            .loss;
      }));
    });
    return concatenate(losses);
  }

  // The weight's gradient from the forward pass serves only if all losses count alike.
  void backward(Backward& back) const {
    const Tensor &x = back.saved(0), &weight = back.saved(1);
    const std::optional<double> constant = back.constant();
    for (std::size_t input = 0; constant && input < 2; ++input) {
      if (back.wants(input))
        back.give(input,
                  *constant == 1 ? back.saved(3 + input) : back.saved(3 + input) * *constant);
    }
    if (constant) return;
    const Tensor& factors = back.output_gradient();
    if (back.wants(0)) mul(back.saved(3), unsqueeze(cast(factors, x.dtype()), 1), back.into(0));
    if (!back.wants(1)) return;
    const Tensor dw = x.worker().empty(weight.shape(), wide_type(x));
    send(x, weight, back.saved(2), factors, {}, {}, dw);
    back.give(1, dw);
  }

  Tensor on_worker(const Tensor& x, const Tensor& weight, const Tensor& labels) const {
    const bool wants_x = is_tracing() && is_traced(x),
               wants_weight = is_tracing() && is_traced(weight);
    std::optional<TracedOp> op;
    if (is_tracing())
      op.emplace("linear_cross_entropy", Tensors{x, weight}, Tensors{}, Tensors{x, weight, labels});
    const Worker worker = x.worker();
    Tensor losses = worker.empty(labels.shape(), wide_type(x));
    const Tensor dx = wants_x ? worker.empty(x.shape(), x.dtype()) : Tensor(),
                 dw = wants_weight ? worker.empty(weight.shape(), wide_type(x)) : Tensor();
    send(x, weight, labels, {}, losses, dx, dw);
    if (op) op->finish({losses}, {dx, dw}, [own = *this](Backward& back) { own.backward(back); });
    return losses;
  }

  std::optional<std::int64_t> ignore;
  Index rows_at_once;
};

}  // namespace
}  // namespace detail

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                            const LinearLossOptions& options) {
  const detail::Call call("linear_cross_entropy", {&x, &weight, &labels}, detail::or_on_group);
  call.require_floating(x);
  call.require_same_type(x, weight);
  call.require_indices(labels);
  if (weight.rank() != 2 || x.rank() == 0 || x.size(-1) != weight.size(1))
    call.reject("the weight must be [classes, inputs], where inputs is the size of x's last axis");
  call.require_shape(labels, detail::axes_of(x.shape(), 0, x.rank() - 1), "the labels");
  // Its pieces are never in 8 bits, and how many there are should not decide the precision.
  detail::ModelWatch* model = detail::thread_choices().model;
  const auto least_size =
      model != nullptr ? std::exchange(model->float8_least_size, {}) : std::nullopt;
  const detail::ScopeExit afterwards([&] {
    if (least_size) model->float8_least_size = least_size;
  });
  if (least_size)
    model->products.insert(
        {weight.size(1), weight.size(0), false, "it is in linear_cross_entropy"});
  const std::size_t fitting =
      options.logits_bytes / std::max<std::size_t>(weight.size(0) * size_of(x.dtype()), 1);
  // Rows that are split over a group are in pieces already.
  if (std::cmp_less_equal(labels.count(), fitting) || labels.split_axis())
    return cross_entropy(linear(x, weight), labels, {.ignore = options.ignore}).loss;

  const detail::LossInPieces pieces{
      options.ignore,
      static_cast<detail::Index>(std::bit_floor(std::max<std::size_t>(fitting, 1)))};
  const Tensor rows = reshape_or_copy(x, {labels.count(), x.size(-1)}),
               flat = reshape_or_copy(labels, {labels.count()});
  Tensor losses =
      reshape(detail::any_on_group(x, weight, labels) ? pieces.on_group(rows, weight, flat)
                                                      : pieces.on_worker(rows, weight, flat),
              labels.shape());
  detail::note_uneven_loss(losses, labels, {.ignore = options.ignore});
  return losses;
}

}  // namespace troupe
