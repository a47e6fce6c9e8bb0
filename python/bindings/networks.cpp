// Layers, losses and attention. A gradient op takes the output gradient first.
#include "bindings.hpp"

namespace troupe::python {
namespace {

LossReduction reduction_of(const char* op, const std::string& name) {
  return named<LossReduction>(op, name, {"none", "mean", "sum"});
}

void bind_norms(nb::module_& module) {
  tuple_class<LayerNormGrad>(module, "LayerNormGrad", "The gradients of `layer_norm`'s arguments.")
      .def_ro("x", &LayerNormGrad::x, copied)
      .def_ro("gain", &LayerNormGrad::gain, copied)
      .def_ro("bias", &LayerNormGrad::bias, copied);
  tuple_class<RmsNormGrad>(module, "RmsNormGrad", "The gradients of `rms_norm`'s arguments.")
      .def_ro("x", &RmsNormGrad::x, copied)
      .def_ro("gain", &RmsNormGrad::gain, copied);
  const auto epsilon = "epsilon"_a = 1e-5;
  const auto gain = optional_argument("gain"), out = optional_argument("out"),
             x_out = optional_argument("x_out"), gain_out = optional_argument("gain_out");
  module
      .def(
          "layer_norm",
          [](const Tensor& x, const MaybeTensor& gain, const MaybeTensor& bias, double epsilon,
             const Into& out) {
            return layer_norm(x, or_undefined(gain), or_undefined(bias), epsilon, out);
          },
          "x"_a, gain, optional_argument("bias"), epsilon, nb::kw_only(), out, unlocked,
          "Along the last axis.")
      .def(
          "layer_norm_grad",
          [](const Tensor& error, const Tensor& x, const MaybeTensor& gain, double epsilon,
             const Into& x_out, const Into& gain_out, const Into& bias_out) {
            return layer_norm_grad(error, x, or_undefined(gain), epsilon, x_out, gain_out,
                                   bias_out);
          },
          "error"_a, "x"_a, gain, epsilon, nb::kw_only(), x_out, gain_out,
          optional_argument("bias_out"), unlocked, "From the input.")
      .def(
          "rms_norm",
          [](const Tensor& x, const MaybeTensor& gain, double epsilon, const Into& out) {
            return rms_norm(x, or_undefined(gain), epsilon, out);
          },
          "x"_a, gain, epsilon, nb::kw_only(), out, unlocked, "Along the last axis.")
      .def(
          "rms_norm_grad",
          [](const Tensor& error, const Tensor& x, const MaybeTensor& gain, double epsilon,
             const Into& x_out, const Into& gain_out) {
            return rms_norm_grad(error, x, or_undefined(gain), epsilon, x_out, gain_out);
          },
          "error"_a, "x"_a, gain, epsilon, nb::kw_only(), x_out, gain_out, unlocked,
          "From the input.")
      .def(
          "batch_norm",
          [](const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
             const MaybeTensor& weight, const MaybeTensor& bias, bool training, double momentum,
             double epsilon, const Into& out) {
            return batch_norm(x, or_undefined(running_mean), or_undefined(running_var),
                              or_undefined(weight), or_undefined(bias), training, momentum, epsilon,
                              out);
          },
          "x"_a, "running_mean"_a.none(), "running_var"_a.none(), optional_argument("weight"),
          optional_argument("bias"), "training"_a = false, "momentum"_a = 0.1, epsilon,
          nb::kw_only(), out, unlocked,
          "Of each channel, along axis 1. In training it updates the running statistics in place.")
      .def(
          "group_norm",
          [](const Tensor& x, std::int64_t num_groups, const MaybeTensor& weight,
             const MaybeTensor& bias, double epsilon, const Into& out) {
            return group_norm(x, num_groups, or_undefined(weight), or_undefined(bias), epsilon,
                              out);
          },
          "x"_a, "num_groups"_a, optional_argument("weight"), optional_argument("bias"), epsilon,
          nb::kw_only(), out, unlocked, "Of each sample, in groups of adjacent channels.");
}

/// Binds an op whose arguments are `Inputs`, then the members of `AttentionOptions`, and then its
/// outputs.
template <class... Inputs, class Op, class... Names, class... OutputNames>
void bind_attention_op(nb::module_& module, const char* name, Op op,
                       std::type_identity<void(Inputs...)> /*inputs*/, std::tuple<Names...> names,
                       std::tuple<OutputNames...> outputs, const char* about) {
  const auto with_keywords = [op](const Inputs&... inputs, bool causal, std::optional<double> scale,
                                  const MaybeTensor& key_lengths, const MaybeTensor& query_lengths,
                                  const MaybeTensor& starts, std::optional<std::int64_t> window,
                                  std::optional<double> soft_cap, const MaybeTensor& bias,
                                  const MaybeTensor& mask, double dropout, Generator* generator,
                                  const std::conditional_t<true, Into, OutputNames>&... outs) {
    return op(inputs...,
              {causal, scale, or_undefined(key_lengths), or_undefined(query_lengths),
               or_undefined(starts), window, soft_cap, or_undefined(bias), or_undefined(mask),
               dropout, generator},
              outs...);
  };
  std::apply(
      [&](const auto&... arguments) {
        module.def(name, with_keywords, arguments..., unlocked, about);
      },
      std::tuple_cat(
          names,
          std::tuple(nb::kw_only(), "causal"_a = false, optional_argument("scale"),
                     optional_argument("key_lengths"), optional_argument("query_lengths"),
                     optional_argument("starts"), optional_argument("window"),
                     optional_argument("soft_cap"), optional_argument("bias"),
                     optional_argument("mask"), "dropout"_a = 0.0, optional_argument("generator")),
          outputs));
}

void bind_attention(nb::module_& module) {
  tuple_class<Attended>(module, "Attended", "An attention's result, and what its gradient needs.")
      .def_ro("y", &Attended::y, copied)
      .def_ro("log_sums", &Attended::log_sums, copied);
  tuple_class<AttentionGrad>(module, "AttentionGrad", "The gradients of an attention's arguments.")
      .def_ro("q", &AttentionGrad::q, copied)
      .def_ro("k", &AttentionGrad::k, copied)
      .def_ro("v", &AttentionGrad::v, copied);
  const std::type_identity<void(Tensor, Tensor, Tensor)> three;
  const std::tuple qkv("q"_a, "k"_a, "v"_a);
  bind_attention_op(module, "attention", attention, three, qkv,
                    std::tuple(optional_argument("out")),
                    "Of [batch, tokens, heads, size], or with `starts`, of sequences packed as "
                    "[tokens, heads, size].");
  bind_attention_op(module, "attention_with_log_sums", attention_with_log_sums, three, qkv,
                    std::tuple(optional_argument("y"), optional_argument("log_sums")),
                    "`attention`, with what its gradient needs.");
  bind_attention_op(module, "attention_grad", attention_grad,
                    std::type_identity<void(Tensor, Tensor, Tensor, Tensor, Attended)>(),
                    std::tuple("error"_a, "q"_a, "k"_a, "v"_a, "forward"_a),
                    std::tuple(optional_argument("q_out"), optional_argument("k_out"),
                               optional_argument("v_out")),
                    "From the forward pass's arguments and results.");
  for (const auto& [name, first, op] :
       {std::tuple{"rotary", "x", &rotary}, {"rotary_grad", "error", rotary_grad}}) {
    module.def(
        name,
        [op](const Tensor& x, const Tensor& positions, double base, bool interleaved,
             const MaybeTensor& frequencies, const Into& out) {
          return op(x, positions, {base, interleaved, or_undefined(frequencies)}, out);
        },
        nb::arg(first), "positions"_a, nb::kw_only(), "base"_a = RotaryOptions{}.base,
        "interleaved"_a = false, optional_argument("frequencies"), optional_argument("out"),
        unlocked, "Turns each head by its token's position. The gradient turns it back.");
  }
}

void bind_elementwise_losses(nb::module_& module) {
  const auto reduction = "reduction"_a = "none";
  module
      .def(
          "mse_loss",
          [](const Tensor& x, const Tensor& target, const std::string& reduction) {
            return mse_loss(x, target, reduction_of("mse_loss", reduction));
          },
          "x"_a, "target"_a, nb::kw_only(), reduction, unlocked,
          "The squared difference of each element, or their mean or sum.")
      .def(
          "binary_cross_entropy_with_logits",
          [](const Tensor& x, const Tensor& target, const MaybeTensor& weight,
             const std::string& reduction, const MaybeTensor& pos_weight) {
            const LossReduction how = reduction_of("binary_cross_entropy_with_logits", reduction);
            return binary_cross_entropy_with_logits(
                x, target, {or_undefined(weight), or_undefined(pos_weight), how});
          },
          "x"_a, "target"_a, optional_argument("weight"), nb::kw_only(), reduction,
          optional_argument("pos_weight"), unlocked,
          "The cross-entropy of each element's sigmoid, or their mean or sum.");
}

}  // namespace

void bind_networks(nb::module_& module) {
  bind_elementwise_losses(module);
  bind_norms(module);
  bind_attention(module);
  nb::enum_<Activation>(module, "Activation", "What follows the product in `linear`.")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("sigmoid", Activation::sigmoid);
  tuple_class<Dropout>(module, "Dropout", "The result, and True where an element was kept.")
      .def_ro("y", &Dropout::y, copied)
      .def_ro("mask", &Dropout::mask, copied);
  tuple_class<CrossEntropy>(module, "CrossEntropy",
                            "Each row's loss, and the gradient of the logits.")
      .def_ro("loss", &CrossEntropy::loss, copied)
      .def_ro("gradient", &CrossEntropy::gradient, copied);
  const auto out = optional_argument("out");
  module
      .def(
          "linear",
          [](const Tensor& x, const Tensor& weight, const MaybeTensor& bias, Activation activation,
             const Into& out) { return linear(x, weight, or_undefined(bias), activation, out); },
          "x"_a, "weight"_a, optional_argument("bias"),
          enum_argument("activation") = Activation::none, nb::kw_only(), out, unlocked,
          "activation(x @ weight.T + bias).")
      .def("dropout", dropout, "x"_a, "p"_a, optional_argument("generator"), nb::kw_only(),
           optional_argument("y"), optional_argument("mask"), unlocked,
           "Zeroes each element with probability p, and divides the rest by 1 - p.")
      .def("dropout_grad", dropout_grad, "error"_a, "mask"_a, "p"_a, nb::kw_only(), out, unlocked,
           "From the mask.")
      .def(
          "cross_entropy",
          [](const Tensor& logits, const Tensor& labels, double scale,
             std::optional<std::int64_t> ignore, const MaybeTensor& weight, double label_smoothing,
             const std::string& reduction, const Into& loss, const Into& gradient) {
            return cross_entropy(logits, labels,
                                 {scale, ignore, or_undefined(weight), label_smoothing,
                                  reduction_of("cross_entropy", reduction)},
                                 loss, gradient);
          },
          "logits"_a, "labels"_a, nb::kw_only(), "scale"_a = 1.0, optional_argument("ignore"),
          optional_argument("weight"), "label_smoothing"_a = 0.0, "reduction"_a = "none",
          optional_argument("loss"), optional_argument("gradient"), unlocked,
          "Softmax cross-entropy. `scale` multiplies the gradient, and `ignore` is a label.")
      .def(
          "linear_cross_entropy",
          [](const Tensor& x, const Tensor& weight, const Tensor& labels,
             std::optional<std::int64_t> ignore, std::size_t logits_bytes) {
            return linear_cross_entropy(x, weight, labels, {ignore, logits_bytes});
          },
          "x"_a, "weight"_a, "labels"_a, nb::kw_only(), optional_argument("ignore"),
          "logits_bytes"_a = LinearLossOptions().logits_bytes, unlocked,
          "Each row's loss, for the logits `linear(x, weight)`, of which it holds only some at a "
          "time.")
      .def("sgd_", sgd_, "weights"_a, "velocity"_a, "gradient"_a, "rate"_a, "momentum"_a = 0.0,
           unlocked, "velocity = momentum velocity + gradient, then weights -= rate velocity.");
}

}  // namespace troupe::python
