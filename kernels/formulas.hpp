// The scalar formula of every element-wise op, shared by both back ends.
//
// To add an op, write its struct and list it in `Formulas`. `apply` works in the wide type: float,
// double or int64. Both compilers have contraction turned off, so a formula gives the same bits in
// whichever kernel it runs. NVRTC reads this file too, with only the part of the standard library
// that generated/basics.cuh gives it.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/arithmetic.hpp"

namespace troupe::detail::kernels {

/// The element types that a formula accepts.
enum class Domain : std::uint8_t { floating, number, any, boolean };

template <int Arity, Domain Accepts>
struct Formula {
  static constexpr int arity = Arity;
  static constexpr Domain domain = Accepts;
  /// The result is bool, whatever the arguments are.
  static constexpr bool compares = false;
  /// The first argument is bool, whatever the others are.
  static constexpr bool selects = false;
};

struct Comparison : Formula<2, Domain::any> {
  static constexpr bool compares = true;
};

template <Domain Accepts>
struct Selection : Formula<3, Accepts> {
  static constexpr bool selects = true;
};

namespace formula {

// The tables read better with one line for each formula than with six.
// clang-format off
#define TROUPE_APPLY template <class W> static TROUPE_SHARED W apply

struct Identity : Formula<1, Domain::any> { TROUPE_APPLY(W x) { return x; } };
struct Add : Formula<2, Domain::number> { TROUPE_APPLY(W a, W b) { return plus(a, b); } };
struct Sub : Formula<2, Domain::number> { TROUPE_APPLY(W a, W b) { return plus(a, times(b, W{-1})); } };
struct Mul : Formula<2, Domain::number> { TROUPE_APPLY(W a, W b) { return times(a, b); } };
struct Div : Formula<2, Domain::floating> { TROUPE_APPLY(W a, W b) { return a / b; } };
struct Maximum : Formula<2, Domain::number> { TROUPE_APPLY(W a, W b) { return greater_of(a, b); } };
struct Minimum : Formula<2, Domain::number> { TROUPE_APPLY(W a, W b) { return lesser_of(a, b); } };
struct Axpby : Formula<4, Domain::number> { TROUPE_APPLY(W a, W x, W b, W y) { return plus(times(a, x), times(b, y)); } };
struct Descend : Formula<3, Domain::floating> { TROUPE_APPLY(W slope, W rate, W x) { return x - (rate * slope); } };

struct Neg : Formula<1, Domain::number> { TROUPE_APPLY(W x) { return times(x, W{-1}); } };
struct Abs : Formula<1, Domain::number> { TROUPE_APPLY(W x) { return x <= 0 ? Sub::apply(W{0}, x) : x; } };
struct Clamp : Formula<3, Domain::number> { TROUPE_APPLY(W x, W low, W high) { return lesser_of(greater_of(x, low), high); } };

struct Exp : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::exp(x); } };
struct Log : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::log(x); } };
struct LogFloored : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::log(greater_of(x, W{0x1p-126F})); } };
struct Sqrt : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::sqrt(x); } };
struct Pow : Formula<2, Domain::floating> { TROUPE_APPLY(W a, W b) { return b == 2 ? a * a : b == 1 ? a : b == 3 ? a * a * a : std::pow(a, b); } };

struct Equal : Comparison { TROUPE_APPLY(W a, W b) { return a == b; } };
struct NotEqual : Comparison { TROUPE_APPLY(W a, W b) { return a != b; } };
struct Less : Comparison { TROUPE_APPLY(W a, W b) { return a < b; } };
struct LessEqual : Comparison { TROUPE_APPLY(W a, W b) { return a <= b; } };
struct Greater : Comparison { TROUPE_APPLY(W a, W b) { return a > b; } };
struct GreaterEqual : Comparison { TROUPE_APPLY(W a, W b) { return a >= b; } };
struct And : Formula<2, Domain::boolean> { TROUPE_APPLY(W a, W b) { return a != 0 && b != 0; } };
struct Or : Formula<2, Domain::boolean> { TROUPE_APPLY(W a, W b) { return a != 0 || b != 0; } };
struct Not : Formula<1, Domain::boolean> { TROUPE_APPLY(W x) { return x == 0; } };
struct Where : Selection<Domain::any> { TROUPE_APPLY(W condition, W a, W b) { return condition != 0 ? a : b; } };
struct Mask : Selection<Domain::floating> { TROUPE_APPLY(W kept, W x, W scale) { return kept != 0 ? x * scale : 0; } };

struct Relu : Formula<1, Domain::number> { TROUPE_APPLY(W x) { return greater_of(x, W{0}); } };
struct ReluGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W y) { return y <= 0 ? W{0} : dy; } };
struct Sigmoid : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return quick_reciprocal(1 + std::exp(-x)); } };
struct SigmoidGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W y) { return dy * y * (1 - y); } };
struct Tanh : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::tanh(x); } };
struct TanhGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W y) { return dy * (1 - (y * y)); } };
struct Silu : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return x * Sigmoid::apply(x); } };

struct Rsqrt : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return 1 / std::sqrt(x); } };
struct RsqrtGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W y) { return dy * W(-0.5) * y * y * y; } };
struct Sin : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::sin(x); } };
struct SinGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W x) { return dy * std::cos(x); } };
struct Cos : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::cos(x); } };
struct CosGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W x) { return -dy * std::sin(x); } };
struct Erf : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::erf(x); } };
// NOLINTNEXTLINE(modernize-use-std-numbers): NVRTC has no <numbers>. It is 2 / sqrt(pi).
struct ErfGrad : Formula<2, Domain::floating> { TROUPE_APPLY(W dy, W x) { return dy * W(1.1283791670955126) * std::exp(-x * x); } };

struct Log1p : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::log1p(x); } };
struct Expm1 : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return std::expm1(x); } };
struct Sign : Formula<1, Domain::number> { TROUPE_APPLY(W x) { return x > 0 ? W{1} : x < 0 ? W{-1} : x; } };
struct LeakyRelu : Formula<2, Domain::floating> { TROUPE_APPLY(W x, W slope) { return x > 0 ? x : x * slope; } };
struct Elu : Formula<2, Domain::floating> { TROUPE_APPLY(W x, W alpha) { return x > 0 ? x : alpha * std::expm1(x); } };
struct Hardswish : Formula<1, Domain::floating> { TROUPE_APPLY(W x) { return x * Clamp::apply(x + 3, W{0}, W{6}) * W(1.0 / 6); } };
struct Softplus : Formula<3, Domain::floating> { TROUPE_APPLY(W x, W beta, W threshold) { return x * beta > threshold ? x : std::log1p(std::exp(x * beta)) / beta; } };
// clang-format on

/// Four ops share it, since each formula adds to the time of a build.
struct ToWhole : Formula<2, Domain::number> {
  static constexpr int down = 0, up = 1, to_even = 2, to_zero = 3;
  TROUPE_APPLY(W x, [[maybe_unused]] W way) {
    if constexpr (std::is_integral_v<W>) {
      return x;
    } else {
      if (way == down || way == up) return way == down ? std::floor(x) : std::ceil(x);
      return way == to_even ? std::rint(x) : std::trunc(x);
    }
  }
};

/// It has the divisor's sign.
struct Remainder : Formula<2, Domain::number> {
  TROUPE_APPLY(W a, W b) {
    const W rest = truncated(a, b);
    return overshoots(rest, b) ? rest + b : rest;
  }

  /// With the dividend's sign. The two integers that are left out could trap.
  template <class W>
  static TROUPE_SHARED W truncated(W a, W b) {
    if constexpr (std::is_integral_v<W>) {
      return b == 0 || b == -1 ? 0 : a % b;
    } else {
      return std::fmod(a, b);
    }
  }
  template <class W>
  static TROUPE_SHARED bool overshoots(W rest, W b) {
    return rest != 0 && (rest < 0) != (b < 0);
  }
};

/// floor(a / b) would be wrong where the division rounds up to a whole number, as 1 / 0.1 does.
struct FloorDivide : Formula<2, Domain::number> {
  TROUPE_APPLY(W a, W b) {
    const W rest = Remainder::truncated(a, b), step = Remainder::overshoots(rest, b) ? 1 : 0;
    if constexpr (std::is_integral_v<W>) {
      return b == 0 || b == -1 ? times(a, b) : (a / b) - step;
    } else {
      return b == 0 ? a / b : std::rint((a - rest) / b) - step;
    }
  }
};

struct SiluGrad : Formula<2, Domain::floating> {
  TROUPE_APPLY(W dy, W x) {
    const W gate = Sigmoid::apply(x);
    const W bell = gate * (1 - gate);
    return dy * (gate + (bell == 0 ? 0 : bell * x));
  }
};

struct ExactGelu : Formula<1, Domain::floating> {
  TROUPE_APPLY(W x) { return x * gate(x); }

  template <class W>
  static TROUPE_SHARED W bell(W x) {
    return exponential(W(-0.5) * x * x);
  }

  /// The normal distribution's share below x. erf would take longer than the memory does. So in
  /// f32, the tail is the bell times a polynomial, which is fitted to within 5e-9.
  template <class W>
  static TROUPE_SHARED W gate(W x) {
    if constexpr (std::is_same_v<W, float>) {
      const W t = quick_reciprocal(multiply_add(0.275F, std::fabs(x), 1.0F));
      W sum = multiply_add(-0.11485834F, t, 0.451998762F);
      sum = multiply_add(sum, t, -0.330993504F);
      sum = multiply_add(sum, t, 0.333932391F);
      sum = multiply_add(sum, t, 0.0421114327F);
      const W tail = multiply_add(sum, t, 0.117809262F) * t * bell(x);
      return x < 0 ? tail : 1 - tail;
    } else {
      return W(0.5) * (1 + std::erf(x * W(0.7071067811865476)));
    }
  }
};

struct ExactGeluGrad : Formula<2, Domain::floating> {
  TROUPE_APPLY(W dy, W x) {
    const W density = W(0.3989422804014327) * ExactGelu::bell(x);
    return dy * (ExactGelu::gate(x) + (density == 0 ? 0 : density * x));
  }
};

/// The tanh form, which is what cuBLASLt's epilogue computes. (1 + tanh u) / 2 is sigmoid(2u).
struct Gelu : Formula<1, Domain::floating> {
  static constexpr double scale = 1.5957691216057308;  // 2 sqrt(2 / pi)
  static constexpr double cubic = 0.044715;
  TROUPE_APPLY(W x) { return x * gate(x); }

  template <class W>
  static TROUPE_SHARED W gate(W x) {
    return Sigmoid::apply(W(scale) * (x + (W(cubic) * x * x * x)));
  }
};

struct GeluGrad : Formula<2, Domain::floating> {
  TROUPE_APPLY(W dy, W x) {
    const W gate = Gelu::gate(x);
    const W bell = gate * (1 - gate);
    // Far out, the cubic could overflow, and infinity times 0 is NaN.
    const W slope = bell == 0 ? 0 : bell * W(Gelu::scale) * (x + (W(3 * Gelu::cubic) * x * x * x));
    return dy * (gate + slope);
  }
};

#undef TROUPE_APPLY

}  // namespace formula

template <class... F>
struct FormulaList {
  static constexpr int count = sizeof...(F);

  template <class Wanted>
  static constexpr std::uint8_t id() {
    static_assert((std::is_same_v<Wanted, F> || ...), "list the formula in Formulas");
    std::uint8_t index = 0;
    static_cast<void>(((!std::is_same_v<Wanted, F> && ++index != 0) && ...));
    return index;
  }

  /// Calls `visit` with the formula that has this id.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Visit>
  static TROUPE_SHARED void with(int id, const Visit& visit) {
    int index = 0;
    static_cast<void>(((index++ == id && (visit(F{}), true)) || ...));
  }

  /// The same for an id that is known when it is compiled.
  template <int Id, class Visit>
  static TROUPE_SHARED void at(const Visit& visit) {
    const auto offer = [&]<class One>(One formula) {
      if constexpr (id<One>() == Id) visit(formula);
    };
    (offer(F{}), ...);
  }
};

namespace formula {
using All =
    FormulaList<Identity, Add, Sub, Mul, Div, Maximum, Minimum, Axpby, Descend, Neg, Abs, Clamp,
                Exp, Log, LogFloored, Sqrt, Pow, Equal, NotEqual, Less, LessEqual, Greater,
                GreaterEqual, And, Or, Not, Where, Mask, Relu, ReluGrad, Sigmoid, SigmoidGrad, Tanh,
                TanhGrad, Gelu, GeluGrad, Silu, SiluGrad, ExactGelu, ExactGeluGrad, Erf, ErfGrad,
                Sin, SinGrad, Cos, CosGrad, Rsqrt, RsqrtGrad, Log1p, Expm1, Sign, LeakyRelu, Elu,
                Hardswish, Softplus, ToWhole, Remainder, FloorDivide>;
}
using Formulas = formula::All;

/// Whether F can be evaluated in the wide type W.
template <class F, class W>
inline constexpr bool defined_for = !std::is_integral_v<W> || F::domain != Domain::floating;

/// Applies F to as many of the arguments as it takes.
template <class F, class W>
TROUPE_SHARED W evaluate(W a, [[maybe_unused]] W b, [[maybe_unused]] W c, [[maybe_unused]] W d) {
  if constexpr (F::arity == 1) {
    return F::apply(a);
  } else if constexpr (F::arity == 2) {
    return F::apply(a, b);
  } else if constexpr (F::arity == 3) {
    return F::apply(a, b, c);
  } else {
    return F::apply(a, b, c, d);
  }
}

}  // namespace troupe::detail::kernels
