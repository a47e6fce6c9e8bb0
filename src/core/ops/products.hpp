// Matrix products.
#pragma once

#include <array>

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

enum class Epilogue : std::uint8_t { none, relu, gelu };

/// out is [batch, m, n], a [batch, m, k], b [batch, k, n], and a bias [n] and contiguous.
/// Each matrix has adjacent columns or adjacent rows; out has adjacent columns. k is not 0.
/// b has the type of a, or is e4m3.
struct Matmul {
  double alpha = 1;
  double beta = 0;
  bool tf32 = false;
  Epilogue epilogue = Epilogue::none;

  Outputs outputs() const { return {.count = 1, .read = beta != 0}; }

  template <class T>
  struct Operands {
    T &out, &a, &b, *bias;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(next.is_left())};
  }
};

/// A product and an op next to it, which a recorded program has merged. It has one batch. Its views
/// are the product's, with one more: the first if that is written, and otherwise the last.
struct MergedMatmul {
  enum class Kind : std::uint8_t {
    /// Only the product.
    none,
    // These two read a tensor like out.
    /// The product's epilogue, which can only be ReLU, comes after the sum.
    adds,
    /// out is the gradient of GELU at that tensor, with the product as the output gradient.
    gelu_grad,
    /// The product's epilogue is GELU, whose input it writes to a tensor like out.
    keeps_gelu_input,
  };
  /// Its beta is 0.
  Matmul product{};
  Kind kind = Kind::none;

  bool writes_another() const { return kind == Kind::keeps_gelu_input; }
  Outputs outputs() const { return {.count = writes_another() ? 2 : 1}; }

  template <class T>
  std::span<T> of_product(std::span<T> views) const {
    return views.subspan(writes_another() ? 1 : 0, views.size() - (kind == Kind::none ? 0 : 1));
  }
  template <class T>
  T& other(std::span<T> views) const {
    return writes_another() ? views.front() : views.back();
  }
};

/// Products of a half type that share their a, which has few rows, and the ops next to them. Each
/// has the operands of a `Matmul` with one batch and no beta. So few rows leave the
/// time of a launch beside that of reading b, and a recorded program makes one launch of them all.
struct ThinProducts {
  static constexpr int most = 3;
  /// Whether a block of any GPU can keep all of a in its shared memory.
  static constexpr bool keeps_whole(Index rows, Index length) {
    return rows <= 16 && rows * length <= 1 << 16;
  }
  /// Another kernel takes any a with up to so many, if each b has its type.
  static constexpr int most_rows_on_hopper = 64;

  enum class Ending : std::uint8_t {
    /// Each has an output.
    apart,
    /// There is one, to which a tensor like its output is added.
    adds,
    /// There are two. The only output is SiLU of the first, times the second.
    gates,
  };

  int count = 1;
  /// A bit for each that has one.
  unsigned biases = 0;
  Epilogue epilogue = Epilogue::none;
  Ending ending = Ending::apart;
  /// An RMS norm with a gain comes first, in bf16. Its input takes the place of a.
  bool normalises = false;
  double epsilon = 0;
  /// The program writes no b, so those can be read before its earlier ops have ended.
  bool has_constant_weights = false;
  /// Of all. Every b has one type.
  double alpha = 1;

  Outputs outputs() const { return {.count = ending == Ending::gates ? 1 : count}; }

  template <class T>
  struct Operands {
    std::array<T*, most> outs{}, bs{}, biases{};
    T *a = nullptr, *gain = nullptr, *added = nullptr;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    Operands<T> all;
    for (int i = 0; i < outputs().count; ++i) all.outs.at(i) = &next();
    all.a = &next();
    for (int i = 0; i < count; ++i) {
      all.bs.at(i) = &next();
      all.biases.at(i) = next((biases >> i & 1) != 0);
    }
    all.gain = next(normalises);
    all.added = next(ending == Ending::adds);
    return all;
  }
};

}  // namespace troupe::detail::op
