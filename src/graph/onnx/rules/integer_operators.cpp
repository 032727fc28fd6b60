// Operators on 8-bit codes. Each is written with dequantized views; multiply_codes finds the integer work in those.
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

// A table of one axis runs along that axis of the codes.
Tensor& along(Operator& op, Tensor& table, const Tensor& codes, int axis) {
  if (table.count() == 1 || table.rank() != 1) return table.count() == 1 ? op.graph.reshape(table, {}) : table;
  return op.graph.reshape(table, with_item(Sizes(codes.rank(), 1), axis_among(codes.rank(), axis), table.count()));
}

// With no scale, an int32.
Tensor& decoded(Operator& op, Tensor& codes, Tensor* scale, Tensor* zero, int axis) {
  if (!is_integer(codes.dtype) || size_of(codes.dtype) != 1)
    throw type_error("it is not supported for {}", name_of(codes.dtype));
  for (Tensor** table : {&scale, &zero}) {
    if (*table == nullptr) continue;
    *table = &along(op, **table, codes, axis);
    if (broadcast_shape(codes.shape, (*table)->shape) != codes.shape)
      throw value_error("scales or zero points of {} do not fit {}", bracketed((*table)->shape),
                        bracketed(codes.shape));
  }
  const DType dtype = scale != nullptr ? DType::float32 : DType::int32;
  return op.graph.compute(dtype, codes.shape, [&](const Exprs& at) {
    const auto entry = [&](Tensor* table, double otherwise) {
      return table != nullptr ? real(broadcast_load(*table, at)) : real(otherwise);
    };
    return make(
        {Kind::dequantize, dtype, {codes(at), entry(zero, 0), entry(scale, 1)}, {8, static_cast<int>(DType::float32)}});
  });
}

// The codes, their scale and their zero point are three inputs in a row.
Tensor& decoded_input(Operator& op, std::size_t position, int axis = -1) {
  return decoded(op, op[position], &op[position + 1], op.optional(position + 2), axis);
}

Tensor& encoded(Operator& op, Tensor& x, std::size_t scale, DType otherwise) {
  Tensor* zero = op.has(scale + 1) ? &op[scale + 1] : &op.graph.listed(otherwise, {number(0, otherwise)}, {});
  return op.apply("QuantizeLinear", {&x, &converted(op.graph, op[scale], DType::float32), zero});
}

Tensor& with_integer_bias(Operator& op, Tensor& bias, std::size_t scale, std::size_t other_scale, double factor = 1) {
  return op.graph.map(DType::float32, {&bias, &op.graph.reshape(op[scale], {}), &op[other_scale]},
                      [&](const Exprs& x) { return real(x[0]) * (x[1] * x[2] * factor); });
}

// Two steps, so that the rows are shared among threads. The least element is the greatest of the negated ones.
Results dynamic_quantize(Operator& op) {
  Graph& graph = op.graph;
  const int rank = op[0].rank();
  const auto signed_at = [&](const Exprs& at) { return op[0](spliced(at, rank, rank + 1)) * real(at.back() * 2 - 1); };
  const Axes last = rank > 0 ? axes_among(rank + 1, {rank - 1}) : Axes{false};
  Tensor& of_rows =
      reduced(graph, Function::maximum, DType::float32, spliced(op[0].shape, rank, rank, {2}), last, signed_at);
  Tensor& reach =
      graph.reshape(reduced(graph, Function::maximum, of_rows, with_item(axes_from(0, rank + 1), rank, false)), {2});
  const auto side = [&](int which) { return larger(reach({whole(which)}), real(0)); };
  Expr step = select(is_equal(side(0) + side(1), real(0)), real(1), (side(0) + side(1)) / 255);
  Tensor& scale = graph.compute(DType::float32, {}, [&](const Exprs&) { return step; });
  Tensor& zero = graph.compute(DType::uint8, {}, [&](const Exprs&) { return call(Function::round, side(0) / step); });
  return std::vector{&op.apply("QuantizeLinear", {&op[0], &scale, &zero}), &scale, &zero};
}

Results integer_matmul(Operator& op) {
  return op.apply("MatMul",
                  {&decoded(op, op[0], nullptr, op.optional(2), -2), &decoded(op, op[1], nullptr, op.optional(3), -1)});
}

Results integer_convolution(Operator& op) {
  return op.apply("Conv",
                  {&decoded(op, op[0], nullptr, op.optional(2), 1), &decoded(op, op[1], nullptr, op.optional(3), 0)},
                  window_settings(op));
}

Results linear_matmul(Operator& op) {
  return encoded(op, op.apply("MatMul", {&decoded_input(op, 0, -2), &decoded_input(op, 3)}), 6, op[0].dtype);
}

Results linear_convolution(Operator& op) {
  Tensor* bias = op.has(8) ? &with_integer_bias(op, op[8], 1, 4) : nullptr;
  return encoded(op, op.apply("Conv", {&decoded_input(op, 0, 1), &decoded_input(op, 3, 0), bias}, window_settings(op)),
                 6, op[0].dtype);
}

Results linear_gemm(Operator& op) {
  Tensor* bias = op.has(6) ? &with_integer_bias(op, op[6], 1, 4, op.real("alpha", 1)) : nullptr;
  Tensor& sums = op.apply("Gemm", {&decoded_input(op, 0), &decoded_input(op, 3, op.flag("transB") ? 0 : 1), bias},
                          settings_of(op, {"alpha", "transA", "transB"}));
  return op.has(7) ? encoded(op, sums, 7, op[0].dtype) : sums;
}

Results matmul_to_float(Operator& op) {
  Tensor& sums = op.apply(
      "MatMul", {&decoded(op, op[0], &op[2], op.optional(4), -1), &decoded(op, op[1], &op[3], op.optional(5), -1)});
  return converted(op.graph, op.has(6) ? op.apply("Add", {&sums, &op[6]}) : sums, op[2].dtype);
}

Results dynamic_matmul(Operator& op) {
  const std::vector<Tensor*> x = op.apply_for(3, "DynamicQuantizeLinear", {&op[0]});
  return op.apply("com.microsoft.MatMulIntegerToFloat",
                  {x[0], &op[1], x[1], &op[2], x[2], op.optional(3), op.optional(4)});
}

// The plain operator, between the codes of so many operands and those of its result.
Rule linear_rule(std::string_view type, std::string_view attributes, std::size_t count) {
  return {type, attributes, [=](Operator& op) -> Results {
            std::vector<Tensor*> operands;
            while (operands.size() < count) operands.push_back(&decoded_input(op, 3 * operands.size()));
            Node plain = op.node;
            plain.opset = op.integer("opset", newest_opset);
            Operator inner{{plain}, op.graph, operands, op.inlined};
            const Results results =
                rules().at(type.substr(std::string_view("com.microsoft.QLinear").size())).import(inner);
            return encoded(op, *results.tensors[0], 3 * count, op[0].dtype);
          }};
}

Results linear_concat(Operator& op) {
  std::vector<Tensor*> parts;
  for (std::size_t i = 2; i < std::max<std::size_t>(op.inputs.size(), 3); i += 3)
    parts.push_back(&encoded(op, decoded_input(op, i), 0, op[i].dtype));
  return op.apply("Concat", parts, settings_of(op, {"axis"}));
}

}  // namespace

std::vector<Rule> integer_rules() {
  static const std::array windows{std::string(window_attributes) + " group",
                                  std::string(window_attributes) + " ceil_mode channels_last=0 count_include_pad"};
  return {
      {"DynamicQuantizeLinear", "", dynamic_quantize},
      {"MatMulInteger", "", integer_matmul},
      {"ConvInteger", windows[0], integer_convolution},
      {"QLinearMatMul", "", linear_matmul},
      {"QLinearConv", windows[0], linear_convolution},
      {"com.microsoft.QGemm", "alpha transA transB", linear_gemm},
      {"com.microsoft.MatMulIntegerToFloat", "", matmul_to_float},
      {"com.microsoft.DynamicQuantizeMatMul", "", dynamic_matmul},
      linear_rule("com.microsoft.QLinearAdd", "", 2),
      linear_rule("com.microsoft.QLinearMul", "", 2),
      linear_rule("com.microsoft.QLinearSigmoid", "", 1),
      linear_rule("com.microsoft.QLinearLeakyRelu", "alpha", 1),
      linear_rule("com.microsoft.QLinearSoftmax", "axis opset", 1),
      linear_rule("com.microsoft.QLinearGlobalAveragePool", "channels_last=0", 1),
      linear_rule("com.microsoft.QLinearAveragePool", windows[1], 1),
      {"com.microsoft.QLinearConcat", "axis", linear_concat},
  };
}

}  // namespace bitlathe::graph::onnx
