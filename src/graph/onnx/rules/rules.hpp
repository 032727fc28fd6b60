// The groups of rules, and what they share.
#pragma once

#include "graph/onnx/operator.hpp"
#include "graph/onnx/rules/math.hpp"

namespace bitlathe::graph::onnx {

std::vector<Rule> elementwise_rules();
std::vector<Rule> shape_rules();
std::vector<Rule> indexing_rules();
std::vector<Rule> scatter_rules();
std::vector<Rule> reduction_rules();
std::vector<Rule> normalization_rules();
std::vector<Rule> cumulative_rules();
std::vector<Rule> loss_rules();
std::vector<Rule> product_rules();
std::vector<Rule> window_rules();
std::vector<Rule> sampling_rules();
std::vector<Rule> region_rules();
std::vector<Rule> signal_rules();
std::vector<Rule> attention_rules();
std::vector<Rule> recurrent_rules();
std::vector<Rule> random_rules();
std::vector<Rule> selection_rules();
std::vector<Rule> quantization_rules();
std::vector<Rule> integer_rules();
std::vector<Rule> control_rules();
std::vector<Rule> fused_rules();
std::vector<Rule> fused_attention_rules();

using Axes = std::vector<bool>;  // which of a tensor's are meant

Axes axes_from(int first, int rank);

// The axes stay, with one element. `element` gets an index of `shape`.
Tensor& reduced(Graph& graph, Function combine, DType dtype, const Sizes& shape, const Axes& axes,
                const Element& element);

// Sums of 16-bit floats may not fit one, and are kept in float32.
Tensor& reduced(Graph& graph, Function combine, Tensor& x, const Axes& axes);
Tensor& mean(Graph& graph, Tensor& x, const Axes& axes);

// In the type that it is computed in.
Tensor& mapped(Graph& graph, Tensor& x, const std::function<Expr(const Expr&)>& function);
Tensor& converted(Graph& graph, Tensor& x, DType dtype);

// `count` positions of an axis.
Tensor& part_of(Graph& graph, Tensor& x, int axis, const Size& first, const Size& count);

// Those of an input must be from 0 to `most`. Unlike an index, none counts from the end.
void check_lengths(const Operator& op, std::size_t position, const Size& most);

// Each position of the axis combines those up to it, or with `is_exclusive` those before it.
Tensor& cumulative(Graph& graph, Function combine, Tensor& x, int axis, bool is_exclusive = false);

// The node's attributes of these names, for another operator.
std::vector<Setting> settings_of(const Operator& op, std::initializer_list<const char*> names);

inline constexpr std::string_view window_attributes =
    "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID dilations kernel_shape pads strides";

inline std::vector<Setting> window_settings(const Operator& op) {
  return settings_of(op, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"});
}

}  // namespace bitlathe::graph::onnx
