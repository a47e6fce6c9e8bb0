// The text is only parsed: it can name nothing but these operators.
#include "import/arithmetic.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <utility>

namespace troupe::detail {
namespace {

/// It holds every 64-bit integer.
using Exact = long double;

struct Operator {
  /// Whether the result is an integer: always, only if both numbers are, or never.
  enum class Whole : std::uint8_t { always, as_given, never } whole;
  Exact (*apply)(Exact, Exact);
};

const std::map<std::string_view, Operator>& python_operators() {
  using enum Operator::Whole;
  // clang-format off
#define AS(expression) [](Exact a, [[maybe_unused]] Exact b) -> Exact { return expression; }
  static const std::map<std::string_view, Operator> all{
      {"add", {as_given, AS(a + b)}}, {"sub", {as_given, AS(a - b)}}, {"mul", {as_given, AS(a * b)}},
      {"neg", {as_given, AS(-a)}}, {"pos", {as_given, AS(a)}}, {"abs", {as_given, AS(std::abs(a))}},
      {"floordiv", {as_given, AS(std::floor(a / b))}}, {"mod", {as_given, AS(a - (std::floor(a / b) * b))}},
      {"pow", {as_given, AS(std::pow(a, b))}},
      {"max", {as_given, AS(std::max(a, b))}}, {"min", {as_given, AS(std::min(a, b))}},
      {"truediv", {never, AS(a / b)}}, {"sqrt", {never, AS(std::sqrt(a))}}, {"float", {never, AS(a)}},
      {"floor", {always, AS(std::floor(a))}}, {"ceil", {always, AS(std::ceil(a))}},
      {"trunc", {always, AS(std::trunc(a))}}, {"round", {always, AS(std::nearbyint(a))}},
      {"eq", {always, AS(a == b)}}, {"ne", {always, AS(a != b)}}, {"lt", {always, AS(a < b)}},
      {"le", {always, AS(a <= b)}}, {"gt", {always, AS(a > b)}}, {"ge", {always, AS(a >= b)}},
      {"and", {always, AS(a != 0 && b != 0)}}, {"or", {always, AS(a != 0 || b != 0)}},
      {"not", {always, AS(a == 0)}}};
#undef AS
  // clang-format on
  return all;
}

class ExpressionParser {
 public:
  ExpressionParser(std::string_view text, const std::function<Scalar(std::string_view)>& value_of)
      : rest_(text), value_of_(value_of) {}

  Scalar whole() {
    const Scalar value = binary(0);
    if (!rest_.empty()) fail();
    return value;
  }

 private:
  struct Sign {
    std::string_view text, op;
    int binding;
  };
  static constexpr int binding_of_not = 2, binding_of_minus = 6, deepest = 200;

  [[noreturn]] void fail() const { refuse_exported("cannot read \"{}\"", rest_.substr(0, 40)); }

  bool take(std::string_view text) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }
  std::string_view take_through(char last) {
    const std::size_t end = rest_.find(last);
    if (end == std::string_view::npos) fail();
    return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
  }

  // With the operators that bind at least so tightly.
  Scalar binary(int least) {
    static constexpr std::array<Sign, 15> signs{{{"**", "pow", 6},
                                                 {"//", "floordiv", 5},
                                                 {"*", "mul", 5},
                                                 {"/", "truediv", 5},
                                                 {"%", "mod", 5},
                                                 {"+", "add", 4},
                                                 {"-", "sub", 4},
                                                 {"==", "eq", 3},
                                                 {"!=", "ne", 3},
                                                 {"<=", "le", 3},
                                                 {">=", "ge", 3},
                                                 {"<", "lt", 3},
                                                 {">", "gt", 3},
                                                 {"and", "and", 1},
                                                 {"or", "or", 0}}};
    if (++depth_ > deepest) fail();
    Scalar value = operand();
    std::optional<Scalar> compared;
    for (;;) {
      const auto* sign = std::ranges::find_if(
          signs, [&](const Sign& each) { return each.binding >= least && take(each.text); });
      if (sign == signs.end()) break;
      const Scalar right = binary(sign->binding + (sign->op == "pow" ? 0 : 1));
      // As in 2 <= n <= 8.
      value = compared && sign->binding == 3
                  ? python_arithmetic("and", value, python_arithmetic(sign->op, *compared, right))
                  : python_arithmetic(sign->op, value, right);
      compared = sign->binding == 3 ? std::optional(right) : std::nullopt;
    }
    --depth_;
    return value;
  }

  Scalar operand() {
    if (take("not ")) return python_arithmetic("not", binary(binding_of_not));
    if (take("-")) return python_arithmetic("neg", binary(binding_of_minus));
    if (take("True")) return 1;
    if (take("False")) return 0;
    if (take("Symbol('")) {
      const std::string_view name = take_through('\'');
      take_through(')');
      return value_of_(name);
    }
    if (rest_.starts_with("L[")) {
      const std::string_view start = rest_;
      take_through(')');
      if (!take("[")) fail();
      take_through(']');
      return value_of_(start.substr(0, start.size() - rest_.size()));
    }
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number,
                                              std::chars_format::fixed);
    if (error != std::errc() || std::isdigit(static_cast<unsigned char>(rest_[0])) == 0)
      return call();
    const std::string_view digits = rest_.substr(0, end - rest_.data());
    rest_.remove_prefix(digits.size());
    return digits.find('.') == std::string_view::npos ? python_arithmetic("trunc", number) : number;
  }

  // Or just brackets.
  Scalar call() {
    static const std::map<std::string_view, std::string_view> functions{
        {"", "pos"},
        {"Integer", "pos"},
        {"Add", "add"},
        {"Mul", "mul"},
        {"FloorDiv", "floordiv"},
        {"Mod", "mod"},
        {"PythonMod", "mod"},
        {"Max", "max"},
        {"Min", "min"},
        {"max", "max"},
        {"min", "min"},
        {"abs", "abs"},
        {"round", "round"},
        {"math.floor", "floor"},
        {"math.ceil", "ceil"},
        {"math.trunc", "trunc"},
        {"math.sqrt", "sqrt"},
        {"torch._sym_sqrt", "sqrt"},
        {"float", "float"},
        {"torch.sym_float", "float"}};
    const auto found = functions.find(take_through('('));
    if (found == functions.end()) fail();
    Scalar value = binary(0);
    if (take(")")) return python_arithmetic(found->second, value);
    while (take(",")) value = python_arithmetic(found->second, value, binary(0));
    if (!take(")")) fail();
    return value;
  }

  std::string_view rest_;
  const std::function<Scalar(std::string_view)>& value_of_;
  int depth_ = 0;
};

}  // namespace

Scalar python_arithmetic(std::string_view op, Scalar a, Scalar b) {
  const auto exact = [](Scalar x) {
    return x.has_integer_type() ? static_cast<Exact>(x.integer()) : static_cast<Exact>(x.real());
  };
  const Operator& own = python_operators().at(op);
  const Exact result = own.apply(exact(a), exact(b));
  const bool is_whole = own.whole == Operator::Whole::always ||
                        (own.whole == Operator::Whole::as_given && a.has_integer_type() &&
                         b.has_integer_type() && (op != "pow" || b.integer() >= 0));
  if (!is_whole) return static_cast<double>(result);
  if (std::isnan(result) || std::abs(result) >= 0x1p63L)
    refuse_exported("{} of {} and {} gives no integer", op, a.real(), b.real());
  return static_cast<std::int64_t>(result);
}

Scalar evaluate(std::string_view expression,
                const std::function<Scalar(std::string_view)>& value_of) {
  return ExpressionParser(expression, value_of).whole();
}

}  // namespace troupe::detail
