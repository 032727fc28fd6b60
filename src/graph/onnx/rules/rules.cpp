#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {

const std::map<std::string_view, Rule>& rules() {
  static const auto all = [] {
    std::map<std::string_view, Rule> table;
    for (const auto& group :
         {elementwise_rules,   shape_rules,          indexing_rules,     scatter_rules,   reduction_rules,
          normalization_rules, cumulative_rules,     loss_rules,         product_rules,   window_rules,
          sampling_rules,      region_rules,         signal_rules,       attention_rules, recurrent_rules,
          random_rules,        selection_rules,      quantization_rules, integer_rules,   control_rules,
          fused_rules,         fused_attention_rules}) {
      for (const Rule& rule : group()) table.emplace(rule.type, rule);
    }
    return table;
  }();
  return all;
}

Tensor& mapped(Graph& graph, Tensor& x, const std::function<Expr(const Expr&)>& function) {
  return graph.map(value_type(x.dtype), {&x}, [&](const Exprs& one) { return function(one[0]); });
}

Tensor& converted(Graph& graph, Tensor& x, DType dtype) {
  return x.dtype == dtype ? x : graph.map(dtype, {&x}, [&](const Exprs& one) { return cast(one[0], dtype); });
}

void check_lengths(const Operator& op, std::size_t position, const Size& most) {
  Tensor& given = op[position];
  if (!is_integer(given.dtype)) throw type_error("its lengths are {}, but must be integers", name_of(given.dtype));
  Tensor& lengths = op.graph.map(
      DType::int64, {&given}, [&](const Exprs& x) { return select(less(wide(x[0]), 0), whole(most + 1), wide(x[0])); });
  op.graph.check_indices(lengths, {most + 1}, op.node.name);
}

Tensor& part_of(Graph& graph, Tensor& x, int axis, const Size& first, const Size& count) {
  if (first < 0 || first + count > x.shape[axis])
    throw value_error("axis {} of {} has no {} positions from {} on", axis, bracketed(x.shape), count, first);
  return graph.compute(x.dtype, with_item(x.shape, axis, count),
                       [&](const Exprs& index) { return x(with_item(index, axis, index[axis] + whole(first))); });
}

std::vector<Setting> settings_of(const Operator& op, std::initializer_list<const char*> names) {
  std::vector<Setting> settings;
  for (const char* name : names) {
    if (const Attribute* given = op.find(name)) settings.push_back({name, *given});
  }
  return settings;
}

}  // namespace bitlathe::graph::onnx
