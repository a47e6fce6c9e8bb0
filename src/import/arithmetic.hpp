// Python's arithmetic on sizes, and the expressions in which an export states its assumptions.
#pragma once

#include <functional>

#include "import/exported.hpp"

namespace troupe::detail {

/// `op` is a name of Python's `operator` module, such as "floordiv", or "max", "min", "floor",
/// "ceil", "trunc", "sqrt" or "float". One that takes one number ignores `b`. It throws for a
/// division by 0, and for an integer that overflows.
Scalar python_arithmetic(std::string_view op, Scalar a, Scalar b = 0);

/// Takes an expression of Python's, such as `L['x'].size()[0] % 2 == 0`, or of SymPy's, such as
/// `Mul(Integer(2), Symbol('s0'))`. `value_of` gets the symbol, or the text of the whole look-up.
/// It throws for anything else.
Scalar evaluate(std::string_view expression,
                const std::function<Scalar(std::string_view)>& value_of);

}  // namespace troupe::detail
