#include <limits>
#include <numbers>

#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

using enum Function;

constexpr double infinity = std::numeric_limits<double>::infinity();

using OfOne = Expr (*)(const Operator&, const Expr&);
using OfTwo = std::function<Expr(const Expr&, const Expr&)>;

Expr like(const Expr& x, double value) { return number(value, x->dtype); }
Expr at_least(const Expr& x, double value) { return call(maximum, x, like(x, value)); }
Expr between(const Expr& x, double low, double high) { return call(minimum, at_least(x, low), like(x, high)); }
Expr negated(const Expr& x) { return is_float(x->dtype) ? x * -1 : like(x, 0) - x; }
Expr absolute(const Expr& x) { return select(call(less_equal, x, like(x, 0)), like(x, 0) - x, x); }
Expr sigmoid(const Expr& x) { return like(x, 1) / (call(exp, negated(x)) + 1); }
Expr elu(const Expr& x, double alpha) { return select(graph::less(x, 0), (call(exp, x) - 1) * alpha, x); }

Expr gelu(const Operator& op, const Expr& x) {
  if (op.word("approximate", "none") == "none") return x * 0.5 * (call(erf, x / std::numbers::sqrt2) + 1);
  return x * sigmoid((x + x * x * x * 0.044715) * (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
}

// Integers round towards zero.
Expr divided(const Expr& a, const Expr& b) {
  if (is_float(a->dtype)) return a / b;
  const Expr below = call(floor_divide, a, b);
  return below + cast(graph::less(below, 0) & call(not_equal, call(modulo, a, b), like(a, 0)), a->dtype);
}

Expr raised(const Expr& base, const Expr& exponent) {
  const std::optional<double> known = known_number(exponent);
  if (known == 0.5 && is_float(base->dtype)) return call(sqrt, base);
  for (Expr result = base; const double count : {1, 2, 3, 4}) {
    if (known == count) return result;
    result = result * base;
  }
  return call(power, base, cast(exponent, base->dtype));
}

Rule unary(std::string_view type, std::string_view attributes, OfOne function, bool is_test = false) {
  return {type, attributes, [=](Operator& op) -> Results {
            return op.graph.map(is_test ? DType::boolean : op[0].dtype, {&op[0]},
                                [&](const Exprs& x) { return function(op, x[0]); });
          }};
}

template <Function function>
Rule unary(std::string_view type) {
  return unary(type, "", [](const Operator&, const Expr& x) { return call(function, x); });
}

Tensor& combined(Operator& op, const OfTwo& function, bool is_test = false) {
  Tensor* total = op.all_inputs()[0];
  for (std::size_t i = 1; i < op.inputs.size(); ++i) {
    total = &op.graph.map(is_test ? DType::boolean : total->dtype, {total, &op[i]},
                          [&](const Exprs& x) { return function(x[0], x[1]); });
  }
  return *total;
}

Rule binary(std::string_view type, const OfTwo& function, bool is_test = false) {
  return {type, "", [=](Operator& op) -> Results {
            if (op.inputs.size() != 2) throw value_error("it takes 2 inputs, not {}", op.inputs.size());
            return combined(op, function, is_test);
          }};
}

OfTwo applying(Function function, bool swapped = false) {
  return [=](const Expr& a, const Expr& b) { return swapped ? call(function, b, a) : call(function, a, b); };
}

Rule variadic(std::string_view type, Function function) {
  return {type, "", [=](Operator& op) -> Results { return combined(op, applying(function)); }};
}

Results mean_of_inputs(Operator& op) {
  return op.graph.map(op[0].dtype, {&combined(op, applying(add))},
                      [&](const Exprs& x) { return x[0] / static_cast<double>(op.inputs.size()); });
}

Results modulus(Operator& op) {
  if (is_float(op[0].dtype)) throw type_error("it is not supported for {}", name_of(op[0].dtype));
  const bool truncates = op.integer("fmod", 0) != 0;
  return combined(op,
                  [&](const Expr& a, const Expr& b) { return truncates ? a - divided(a, b) * b : call(modulo, a, b); });
}

Results clip(Operator& op) {
  Tensor* x = &op[0];
  for (const auto& [position, name, function] : {std::tuple(1, "min", maximum), {2, "max", minimum}}) {
    if (!op.has(position) && op.find(name) == nullptr) continue;
    const auto bound = [&, name = name, function = function](const Exprs& given) {
      return call(function, given[0], given.size() > 1 ? given[1] : like(given[0], op.real(name, 0)));
    };
    x = &op.graph.map(x->dtype, op.has(position) ? std::vector{x, &op[position]} : std::vector{x}, bound);
  }
  return *x;
}

Tensor& converted(Operator& op, Type type) {
  if (type.bits != 0) throw type_error("a cast to {} bits is not supported", type.bits);
  if (type.dtype == op[0].dtype) return op[0];
  return op.graph.map(type.dtype, {&op[0]}, [&](const Exprs& x) { return cast(x[0], type.dtype); });
}

Results dropout(Operator& op) {
  const auto is_zero = [&](int position) {
    return op[position].count() == 1 && known_number(op.values(position)[0]) == 0;
  };
  if (op.has(2) && !is_zero(2) && !(op.has(1) && is_zero(1))) throw type_error("training is not supported");
  return std::vector{&op[0], &op.graph.compute(DType::boolean, op[0].shape, [](const Exprs&) { return whole(1); })};
}

}  // namespace

std::vector<Rule> elementwise_rules() {
  using Op = const Operator&;
  using X = const Expr&;
  return {
      binary("Add", applying(add)),
      binary("Sub", applying(subtract)),
      binary("Mul", applying(multiply)),
      binary("Div", divided),
      binary("Pow", raised),
      binary("And", applying(bit_and)),
      binary("Or", applying(bit_or)),
      binary("Xor", applying(bit_xor)),
      binary("PRelu", [](X x, X slope) { return select(graph::less(x, 0), x * slope, x); }),
      binary("Equal", applying(equal), true),
      binary("Less", applying(Function::less), true),
      binary("LessOrEqual", applying(less_equal), true),
      binary("Greater", applying(Function::less, true), true),
      binary("GreaterOrEqual", applying(less_equal, true), true),
      variadic("Sum", add),
      variadic("Min", minimum),
      variadic("Max", maximum),
      {"Mean", "", mean_of_inputs},
      {"Mod", "fmod", modulus},
      unary<exp>("Exp"),
      unary<log>("Log"),
      unary<sqrt>("Sqrt"),
      unary<erf>("Erf"),
      unary<tanh>("Tanh"),
      unary<sin>("Sin"),
      unary<cos>("Cos"),
      unary<floor>("Floor"),
      unary<round>("Round"),
      unary("Ceil", "", [](Op, X x) { return negated(call(floor, negated(x))); }),
      unary("Neg", "", [](Op, X x) { return negated(x); }),
      unary("Abs", "", [](Op, X x) { return absolute(x); }),
      unary("Sign", "",
            [](Op, X x) {
              return select(graph::less(x, 0), like(x, -1), select(graph::less(like(x, 0), x), like(x, 1), x));
            }),
      unary("Reciprocal", "", [](Op, X x) { return like(x, 1) / x; }),
      unary("Not", "", [](Op, X x) { return call(equal, x, like(x, 0)); }),
      unary("Relu", "", [](Op, X x) { return at_least(x, 0); }),
      unary("LeakyRelu", "alpha", [](Op op, X x) { return select(graph::less(x, 0), x * op.real("alpha", 0.01), x); }),
      unary("Elu", "alpha", [](Op op, X x) { return elu(x, op.real("alpha", 1)); }),
      unary("Selu", "alpha gamma",
            [](Op op, X x) { return elu(x, op.real("alpha", 1.6732632)) * op.real("gamma", 1.050701); }),
      unary("Sigmoid", "", [](Op, X x) { return sigmoid(x); }),
      unary("Swish", "alpha", [](Op op, X x) { return x * sigmoid(x * op.real("alpha", 1)); }),
      unary("HardSigmoid", "alpha beta",
            [](Op op, X x) { return between(x * op.real("alpha", 0.2) + op.real("beta", 0.5), 0, 1); }),
      unary("HardSwish", "", [](Op, X x) { return x * between(x * (1.0 / 6) + 0.5, 0, 1); }),
      unary("Softplus", "",
            [](Op, X x) {
              const Expr rest = call(exp, negated(absolute(x)));  // where it is small, adding 1 would lose its digits
              return at_least(x, 0) + select(graph::less(rest, 0.01), rest - rest * rest * 0.5 + rest * rest * rest / 3,
                                             call(log, rest + 1));
            }),
      unary("Gelu", "approximate=none|tanh", gelu),
      unary(
          "IsNaN", "", [](Op, X x) { return call(not_equal, x, x); }, true),
      unary(
          "IsInf", "detect_negative detect_positive",
          [](Op op, X x) {
            const auto is = [&](const char* name, double value) {
              return call(equal, x, like(x, value)) & number(op.integer(name, 1) != 0 ? 1 : 0, DType::boolean);
            };
            return call(bit_or, is("detect_negative", -infinity), is("detect_positive", infinity));
          },
          true),
      {"Clip", "min max", clip},
      {"Where", "",
       [](Operator& op) -> Results {
         return op.graph.map(op[1].dtype, {&op[0], &op[1], &op[2]},
                             [](const Exprs& x) { return select(x[0], x[1], x[2]); });
       }},
      {"Cast", "to saturate round_mode",
       [](Operator& op) -> Results { return converted(op, type_numbered(op.integer("to"))); }},
      {"CastLike", "saturate round_mode",
       [](Operator& op) -> Results { return converted(op, {op[1].dtype, op[1].bits}); }},
      {"Identity", "", [](Operator& op) -> Results { return op[0]; }},
      {"Dropout", "ratio seed", dropout},
  };
}

}  // namespace bitlathe::graph::onnx
