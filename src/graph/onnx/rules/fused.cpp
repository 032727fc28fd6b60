// What onnxruntime's optimizer fuses, taken apart again. fused_attention.cpp has its kinds of attention.
#include <numeric>

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

Tensor& sum_of(Operator& op, std::vector<Tensor*> terms) {
  std::erase(terms, nullptr);
  return op.apply("Sum", terms);
}

Rule gelu_rule(std::string_view type, const char* approximation) {
  return {type, "", [=](Operator& op) -> Results {
            return op.apply("Gelu", {&sum_of(op, {&op[0], op.optional(1)})}, {{"approximate", approximation}});
          }};
}

Rule skip_norm(std::string_view type, bool is_centered) {
  return {type, "epsilon", [=](Operator& op) -> Results {
            Tensor& sum = sum_of(op, {&op[0], &op[1], op.optional(is_centered ? 4 : 3)});
            Tensor& result = op.apply(is_centered ? "LayerNormalization" : "RMSNormalization",
                                      {&sum, &op[2], is_centered ? op.optional(3) : nullptr},
                                      {{"epsilon", op.real("epsilon", 1e-12)}});
            return std::vector<Tensor*>{&result, nullptr, nullptr, &sum};
          }};
}

Results embedding_norm(Operator& op) {
  op.need_rank(0, 2);
  op.need_rank(3, 2);
  Tensor& positions = op.has(8) ? op.apply("Gather", {&op[3], &op[8]}) : part_of(op.graph, op[3], 0, 0, op[0].shape[1]);
  Tensor& sum = sum_of(op, {&op.apply("Gather", {&op[2], &op[0]}), &positions,
                            op.has(1) ? &op.apply("Gather", {&op[4], &op[1]}) : nullptr});
  if (op.has(7)) op.need_shape(7, op[0].shape);
  Tensor& lengths = op.graph.reduce(Function::add, DType::int32, {op[0].shape[0]}, {op[0].shape[1]},
                                    [&](const Exprs& at, const Exprs& k) {
                                      return op.has(7) ? is_equal(wide(op[7]({at[0], k[0]})), whole(1)) : truth(false);
                                    });
  return std::vector{&op.apply("LayerNormalization", {&sum, &op[5], &op[6]}, {{"epsilon", op.real("epsilon", 1e-12)}}),
                     &lengths, &sum};
}

Results fused_matmul(Operator& op) {
  std::vector<Tensor*> operands;
  for (const std::string side : {"A", "B"}) {
    Tensor& x = op[operands.size()];
    Shape order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    if (op.flag("transBatch" + side) && x.rank() > 2) std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
    if (op.flag("trans" + side) && x.rank() > 1) std::swap(order.end()[-2], order.back());
    operands.push_back(&op.apply("Transpose", {&x}, {{"perm", order}}));
  }
  Tensor& sums = op.apply("MatMul", operands);
  return op.graph.map(sums.dtype, {&sums}, [&](const Exprs& x) { return x[0] * op.real("alpha", 1); });
}

// `numbers` are its own attributes, in their order.
Tensor& with_activation(Operator& op, Tensor& x, const std::vector<double>& numbers) {
  const std::string type = op.word("activation", "Identity");
  std::vector<Setting> settings;
  for (std::size_t i = 0; i < std::min<std::size_t>(numbers.size(), 2); ++i) {
    const std::array names =
        type == "Clip" ? std::array{"min", "max"} : std::array{"alpha", type == "Selu" ? "gamma" : "beta"};
    settings.push_back({names.at(i), numbers[i]});
  }
  return op.apply(type, {&x}, settings);
}

Results fused_gemm(Operator& op) {
  std::vector<double> numbers;
  for (const char* name : {"activation_alpha", "activation_beta", "activation_gamma"}) {
    if (op.find(name) != nullptr) numbers.push_back(op.real(name, 0));
  }
  return with_activation(op, op.apply("Gemm", op.inputs, settings_of(op, {"alpha", "beta", "transA", "transB"})),
                         numbers);
}

Results fused_convolution(Operator& op) {
  Tensor& sums = op.apply("Conv", {&op[0], &op[1], op.optional(2)}, window_settings(op));
  const Attribute* numbers = op.find("activation_params");
  return with_activation(op, sum_of(op, {&sums, op.optional(3)}),
                         numbers != nullptr ? numbers->reals : std::vector<double>{});
}

}  // namespace

std::vector<Rule> fused_rules() {
  static const std::string activations =
      " activation=Relu|LeakyRelu|Tanh|Sigmoid|HardSigmoid|HardSwish|Clip|Elu|Selu|Softplus|Softsign|ThresholdedRelu";
  static const std::array attributes{
      "activation_alpha activation_beta activation_gamma alpha beta transA transB" + activations,
      std::string(window_attributes) + " group activation_params" + activations};
  return {
      gelu_rule("com.microsoft.Gelu", "none"),
      gelu_rule("com.microsoft.BiasGelu", "none"),
      gelu_rule("com.microsoft.FastGelu", "tanh"),
      {"com.microsoft.QuickGelu", "alpha",
       [](Operator& op) -> Results { return op.apply("Swish", {&op[0]}, {{"alpha", op.real("alpha", 1.702)}}); }},
      skip_norm("com.microsoft.SkipLayerNormalization", true),
      skip_norm("com.microsoft.SkipSimplifiedLayerNormalization", false),
      {"com.microsoft.EmbedLayerNormalization", "epsilon mask_index_type", embedding_norm},
      {"com.microsoft.FusedMatMul", "alpha transA transB transBatchA transBatchB", fused_matmul},
      {"com.microsoft.FusedGemm", attributes[0], fused_gemm},
      {"com.microsoft.FusedConv", attributes[1], fused_convolution},
  };
}

}  // namespace bitlathe::graph::onnx
