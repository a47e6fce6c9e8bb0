// Layers, losses and updates for neural networks, in the floating types.
#pragma once

#include <cstdint>
#include <optional>

#include <troupe/core/generator.hpp>
#include <troupe/ops/elementwise.hpp>
#include <troupe/tensor.hpp>

namespace troupe {

// These work along the last axis. For another, pass a `transpose` and transpose the result.

Tensor softmax(const Tensor& x, const Into& out = {});
Tensor log_softmax(const Tensor& x, const Into& out = {});

/// From the *output gradient*, which is the loss's gradient with respect to the output, and that
/// output, `y`.
Tensor softmax_grad(const Tensor& output_gradient, const Tensor& y, const Into& out = {});
Tensor log_softmax_grad(const Tensor& output_gradient, const Tensor& y, const Into& out = {});

/// (x - mean) / sqrt(variance + epsilon) * gain + bias. Each of `gain` and `bias` is as long as the
/// last axis, or undefined.
Tensor layer_norm(const Tensor& x, const Tensor& gain = {}, const Tensor& bias = {},
                  double epsilon = 1e-5, const Into& out = {});

struct LayerNormGrad {
  Tensor x, gain, bias;
};

/// The gradients of all three arguments of `layer_norm`, from its input. For a half type,
/// `gain_out` and `bias_out` may be f32.
LayerNormGrad layer_norm_grad(const Tensor& output_gradient, const Tensor& x,
                              const Tensor& gain = {}, double epsilon = 1e-5,
                              const Into& x_out = {}, const Into& gain_out = {},
                              const Into& bias_out = {});

/// x / sqrt(the mean of its squares + epsilon) * gain.
Tensor rms_norm(const Tensor& x, const Tensor& gain = {}, double epsilon = 1e-5,
                const Into& out = {});

struct RmsNormGrad {
  Tensor x, gain;
};

/// As `layer_norm_grad`.
RmsNormGrad rms_norm_grad(const Tensor& output_gradient, const Tensor& x, const Tensor& gain = {},
                          double epsilon = 1e-5, const Into& x_out = {}, const Into& gain_out = {});

// These two take [batch, channels, ...]. Their other tensors have an element for each channel, and
// any floating type, or are undefined.

/// Normalises each channel over all other axes, and then scales and shifts it. In `training` it
/// uses the batch's own mean and variance, and moves the running ones that share of the way towards
/// them, in place. Otherwise it uses the running ones. If `x` is split over a group, the batch is
/// all of it.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight = {}, const Tensor& bias = {}, bool training = false,
                  double momentum = 0.1, double epsilon = 1e-5, const Into& out = {});
/// Normalises each sample in so many groups of adjacent channels.
Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double epsilon = 1e-5, const Into& out = {});

struct Dropout {
  Tensor y;
  /// True where an element was kept.
  Tensor mask;
};

/// Zeroes each element with probability `p`, and divides the rest by 1 - p. See `random_` for
/// `generator`.
Dropout dropout(const Tensor& x, double p, Generator* generator = nullptr, const Into& y = {},
                const Into& mask = {});
Tensor dropout_grad(const Tensor& output_gradient, const Tensor& mask, double p,
                    const Into& out = {});

/// What becomes of the losses of the items.
enum class LossReduction : std::uint8_t { none, mean, sum };

struct CrossEntropyOptions {
  /// Multiplies the gradient. For the mean over a batch, 1 / its size.
  double scale = 1;
  /// Rows with this label have no loss and no gradient.
  std::optional<std::int64_t> ignore{};
  /// A floating vector that weighs each class. A mean, here or in a trainer, divides by the sum of
  /// the labels' weights.
  Tensor weight{};
  /// This share of each label is spread evenly over all classes.
  double label_smoothing = 0;
  LossReduction reduction = LossReduction::none;
};

struct CrossEntropy {
  /// Of each row, or their mean or sum. It is not scaled. f32 for the half types.
  Tensor loss;
  /// With respect to the logits.
  Tensor gradient;
};

/// Softmax cross-entropy, with its gradient. `labels` has an integer type and the shape of `logits`
/// without its last axis. A label out of range fails both results.
CrossEntropy cross_entropy(const Tensor& logits, const Tensor& labels,
                           const CrossEntropyOptions& options = {}, const Into& loss = {},
                           const Into& gradient = {});

struct LinearLossOptions {
  /// Rows with this label have no loss and no gradient.
  std::optional<std::int64_t> ignore{};
  /// It holds the logits of as many rows at a time as fit in this, and at least of one.
  std::size_t logits_bytes = std::size_t{512} << 20;
};
/// `cross_entropy(linear(x, weight), labels).loss`, which never holds all the logits.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                            const LinearLossOptions& options = {});

// These two give a loss for each element, which is f32 for the half types. `target` has the shape
// of `x`, and any floating type.

/// The squared difference.
Tensor mse_loss(const Tensor& x, const Tensor& target,
                LossReduction reduction = LossReduction::none);

struct BinaryLossOptions {
  /// These broadcast to the logits. The first multiplies each loss, and the second only its term
  /// for a target of 1.
  Tensor weight{}, pos_weight{};
  LossReduction reduction = LossReduction::none;
};
/// The cross-entropy of sigmoid(x), with targets from 0 to 1.
Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target,
                                        const BinaryLossOptions& options = {});

/// velocity = momentum velocity + gradient, then weights -= rate velocity, as in libtorch. For a
/// rate that changes between the runs of a recorded program, pass a parameter of rank 0.
void sgd_(const Tensor& weights, const Tensor& velocity, const Tensor& gradient, const Value& rate,
          double momentum = 0);

}  // namespace troupe
