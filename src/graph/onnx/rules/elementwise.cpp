#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

using OfOne = Expr (*)(const Operator&, const Expr&);
using OfTwo = std::function<Expr(const Expr&, const Expr&)>;

Expr at_least(const Expr& x, double value) { return larger(x, like(x, value)); }
Expr elu(const Expr& x, double alpha) { return select(less(x, 0), exp_minus_one(x) * alpha, x); }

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

template <Expr (*function)(const Expr&)>
Rule unary(std::string_view type) {
  return unary(type, "", [](const Operator&, const Expr& x) { return function(x); });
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
  return op.graph.map(op[0].dtype, {&combined(op, applying(Function::add))},
                      [&](const Exprs& x) { return x[0] / static_cast<double>(op.inputs.size()); });
}

Results modulus(Operator& op) {
  return combined(op, [&](const Expr& a, const Expr& b) { return modulo(a, b, op.flag("fmod")); });
}

Results bit_shift(Operator& op) {
  return combined(
      op, [&](const Expr& x, const Expr& count) { return shifted(x, count, op.word("direction", "") == "LEFT"); });
}

Results bit_cast(Operator& op) {
  const DType dtype = type_numbered(op.integer("to")).dtype;
  if (op[0].bits != 0 || type_numbered(op.integer("to")).bits != 0)
    throw type_error("it is not supported under 8 bits");
  return op.graph.map(dtype, {&op[0]}, [&](const Exprs& x) {
    if (op[0].dtype == DType::boolean) return bitcast(cast(x[0], DType::uint8), dtype);
    return dtype == DType::boolean ? cast(bitcast(x[0], DType::uint8), dtype) : bitcast(cast(x[0], op[0].dtype), dtype);
  });
}

Rule gated(std::string_view type, const char* attribute, std::string_view attributes, std::string_view activation) {
  return {type, attributes, [=](Operator& op) -> Results {
            return op.apply("Mul", {&op.apply(activation, {&op[0]}, settings_of(op, {attribute})), &op[1]});
          }};
}

Results clip(Operator& op) {
  Tensor* x = &op[0];
  for (const auto& [position, name, function] :
       {std::tuple(1, "min", Function::maximum), {2, "max", Function::minimum}}) {
    if (!op.has(position) && op.find(name) == nullptr) continue;
    const auto bound = [&, name = name, function = function](const Exprs& given) {
      return call(function, given[0], given.size() > 1 ? given[1] : like(given[0], op.real(name, 0)));
    };
    x = &op.graph.map(x->dtype, op.has(position) ? std::vector{x, &op[position]} : std::vector{x}, bound);
  }
  return *x;
}

Tensor& cast_to(Operator& op, Type type) {
  if (type.bits != 0) throw type_error("a cast to {} bits is not supported", type.bits);
  return converted(op.graph, op[0], type.dtype);
}

Results dropout(Operator& op) {
  const auto is_zero = [&](int position) {
    return op[position].count() == 1 && known_number(pinned(op.values(position)[0])) == 0;
  };
  if (op.has(2) && !is_zero(2) && !(op.has(1) && is_zero(1))) throw type_error("training is not supported");
  return std::vector{&op[0], &op.graph.compute(DType::boolean, op[0].shape, [](const Exprs&) { return whole(1); })};
}

}  // namespace

std::vector<Rule> elementwise_rules() {
  using Op = const Operator&;
  using X = const Expr&;
  return {
      binary("Add", applying(Function::add)),
      binary("Sub", applying(Function::subtract)),
      binary("Mul", applying(Function::multiply)),
      binary("Div", divided),
      binary("Pow", raised),
      binary("And", applying(Function::bit_and)),
      binary("Or", applying(Function::bit_or)),
      binary("Xor", applying(Function::bit_xor)),
      binary("BitwiseAnd", applying(Function::bit_and)),
      binary("BitwiseOr", applying(Function::bit_or)),
      binary("BitwiseXor", applying(Function::bit_xor)),
      unary("BitwiseNot", "", [](Op, X x) { return call(Function::bit_xor, x, cast(whole(-1), x->dtype)); }),
      {"BitShift", "direction=LEFT|RIGHT", bit_shift},
      {"BitCast", "to", bit_cast},
      binary("PRelu", [](X x, X slope) { return select(less(x, 0), x * slope, x); }),
      binary("Equal", applying(Function::equal), true),
      binary("Less", applying(Function::less), true),
      binary("LessOrEqual", applying(Function::less_equal), true),
      binary("Greater", applying(Function::less, true), true),
      binary("GreaterOrEqual", applying(Function::less_equal, true), true),
      variadic("Sum", Function::add),
      variadic("Min", Function::minimum),
      variadic("Max", Function::maximum),
      {"Mean", "", mean_of_inputs},
      {"Mod", "fmod", modulus},
      unary<Function::exp>("Exp"),
      unary<Function::log>("Log"),
      unary<Function::sqrt>("Sqrt"),
      unary<Function::erf>("Erf"),
      unary<Function::tanh>("Tanh"),
      unary<Function::sin>("Sin"),
      unary<Function::cos>("Cos"),
      unary<Function::floor>("Floor"),
      unary<Function::round>("Round"),
      unary<Function::atan>("Atan"),
      unary("Tan", "", [](Op, X x) { return call(Function::sin, x) / call(Function::cos, x); }),
      unary<arcsine>("Asin"),
      unary<arccosine>("Acos"),
      unary<hyperbolic_sine>("Sinh"),
      unary<hyperbolic_cosine>("Cosh"),
      unary<area_sine>("Asinh"),
      unary<area_cosine>("Acosh"),
      unary<area_tangent>("Atanh"),
      unary<log_of_one_plus>("Log1p"),
      unary<exp_minus_one>("Expm1"),
      unary<ceiling_of>("Ceil"),
      unary<negated>("Neg"),
      unary<absolute>("Abs"),
      unary("Sign", "",
            [](Op, X x) { return select(less(x, 0), like(x, -1), select(less(like(x, 0), x), like(x, 1), x)); }),
      unary<inverse>("Reciprocal"),
      unary("Not", "", [](Op, X x) { return call(Function::equal, x, like(x, 0)); }),
      unary("Relu", "", [](Op, X x) { return at_least(x, 0); }),
      unary("LeakyRelu", "alpha", [](Op op, X x) { return select(less(x, 0), x * op.real("alpha", 0.01), x); }),
      unary("Elu", "alpha", [](Op op, X x) { return elu(x, op.real("alpha", 1)); }),
      unary("Selu", "alpha gamma",
            [](Op op, X x) { return elu(x, op.real("alpha", 1.6732632)) * op.real("gamma", 1.050701); }),
      unary<sigmoid>("Sigmoid"),
      unary("Swish", "alpha", [](Op op, X x) { return x * sigmoid(x * op.real("alpha", 1)); }),
      unary("HardSigmoid", "alpha beta",
            [](Op op, X x) { return between(x * op.real("alpha", 0.2) + op.real("beta", 0.5), 0, 1); }),
      unary("HardSwish", "", [](Op, X x) { return x * between(x * (1.0 / 6) + 0.5, 0, 1); }),
      unary<softplus>("Softplus"),
      unary("Gelu", "approximate=none|tanh", [](Op op, X x) { return gelu(x, op.word("approximate", "") == "tanh"); }),
      unary("Celu", "alpha", [](Op op, X x) { return elu(x / op.real("alpha", 1), 1) * op.real("alpha", 1); }),
      unary("Mish", "", [](Op, X x) { return x * call(Function::tanh, softplus(x)); }),
      unary("Softsign", "", [](Op, X x) { return x / (absolute(x) + 1); }),
      unary("ThresholdedRelu", "alpha",
            [](Op op, X x) { return select(less(like(x, op.real("alpha", 1)), x), x, like(x, 0)); }),
      unary("Shrink", "bias lambd",
            [](Op op, X given) {
              const Expr x = is_float(given->dtype) ? given : cast(given, DType::float64);
              const double bias = op.real("bias", 0);
              return select(less(like(x, op.real("lambd", 0.5)), absolute(x)), select(less(x, 0), x + bias, x - bias),
                            like(x, 0));
            }),
      gated("SwiGLU", "alpha", "alpha", "Swish"),
      gated("GeGLU", "approximate", "approximate=none|tanh", "Gelu"),
      unary(
          "IsNaN", "", [](Op, X x) { return call(Function::not_equal, x, x); }, true),
      unary(
          "IsInf", "detect_negative detect_positive",
          [](Op op, X x) {
            const auto is = [&](const char* name, double value) {
              return call(Function::equal, x, like(x, value)) &
                     number(op.integer(name, 1) != 0 ? 1 : 0, DType::boolean);
            };
            return call(Function::bit_or, is("detect_negative", -infinity), is("detect_positive", infinity));
          },
          true),
      {"Clip", "min max", clip},
      {"Where", "",
       [](Operator& op) -> Results {
         return op.graph.map(op[1].dtype, {&op[0], &op[1], &op[2]},
                             [](const Exprs& x) { return select(x[0], x[1], x[2]); });
       }},
      {"Cast", "to saturate round_mode",
       [](Operator& op) -> Results { return cast_to(op, type_numbered(op.integer("to"))); }},
      {"CastLike", "saturate round_mode",
       [](Operator& op) -> Results { return cast_to(op, {op[1].dtype, op[1].bits}); }},
      {"Identity", "", [](Operator& op) -> Results { return op[0]; }},
      {"Dropout", "ratio seed", dropout},
  };
}

}  // namespace bitlathe::graph::onnx
