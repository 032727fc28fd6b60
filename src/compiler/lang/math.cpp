// Python's math module, for constants.
#include <array>
#include <cmath>
#include <numbers>

#include "compiler/lang/elaborator.hpp"

namespace bitlathe::lang {
namespace {

struct MathFunction {
  const char* name;
  double (*compute)(double);
  bool gives_integer = false;
};

constexpr std::array<MathFunction, 10> functions{{
    {"sqrt", std::sqrt},
    {"exp", std::exp},
    {"log", std::log},
    {"log2", std::log2},
    {"log10", std::log10},
    {"sin", std::sin},
    {"cos", std::cos},
    {"tanh", std::tanh},
    {"floor", std::floor, true},
    {"ceil", std::ceil, true},
}};

Object apply(Elaborator& e, const MathFunction& function, const Object& number) {
  if (!number.is_constant_number())
    throw e.error("math.{} takes a number that is known while compiling, not {}", function.name, e.describe(number));
  if (function.gives_integer && !number.is<double>()) return whole(e.constant_integer(number));
  const double given = number.is<double>() ? *number.get<double>() : static_cast<double>(e.constant_integer(number));
  const double result = function.compute(given);
  const bool exists =
      function.gives_integer ? std::abs(result) < 0x1p63 : std::isfinite(result) || !std::isfinite(given);
  if (!exists) throw e.error("math.{} has no result for {}", function.name, e.describe(number));
  return function.gives_integer ? whole(static_cast<std::int64_t>(result)) : Object{result};
}

}  // namespace

void add_math(Scope& scope) {
  scope.names = {{"pi", {std::numbers::pi}},
                 {"tau", {2 * std::numbers::pi}},
                 {"e", {std::numbers::e}},
                 {"inf", {HUGE_VAL}},
                 {"nan", {std::nan("")}}};
  for (const MathFunction& function : functions) {
    add_builtin(scope, function.name,
                [&function](Elaborator& e, Arguments& arguments) { return apply(e, function, arguments.next("x")); });
  }
}

}  // namespace bitlathe::lang
