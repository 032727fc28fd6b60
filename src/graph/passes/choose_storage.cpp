#include <algorithm>
#include <set>

#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

using Roots = std::set<const Tensor*>;

void add_loads(const Expr& expr, Roots& roots) {
  for (const Expr& load : find_all(expr, Kind::load)) roots.insert(&root_of(*load->tensor));
}

// A sum of squares, say, is far larger than its terms.
bool is_a_total(const Group& group) {
  return std::ranges::any_of(find_all(group.body, Kind::reduce), [&](const Expr& reduction) {
    return reduction->axes.size() == group.loops.size() &&
           (reduction->function == Function::add || reduction->function == Function::multiply);
  });
}

// Products round these anyway, or have left errors of that size in them. Positions and masks are not among them.
Roots around_products(const Graph& graph, const std::vector<Group>& groups) {
  Roots operands;
  Roots results;
  for (const Group& group : groups) {
    if (!group.product) continue;
    for (const Expr& operand : {group.product->a, group.product->b}) add_loads(operand, operands);
    results.insert(&root_of(*group.result));
  }
  const auto is_result = [&](Tensor* source) { return results.contains(&root_of(*source)); };
  for (Tensor* tensor : graph.tensors) {
    if (tensor->role == Tensor::Role::product) {
      operands.insert(tensor->parts[0]);
      if (tensor->parts[0]->body && is_view(tensor->parts[0]->body)) add_loads(tensor->parts[0]->body, operands);
    }
    if (tensor->role == Tensor::Role::product || std::ranges::any_of(tensor->sources(), is_result))
      results.insert(&root_of(*tensor));
  }
  for (const Group& group : groups) {
    if (is_a_total(group)) results.erase(&root_of(*group.result));
  }
  results.merge(operands);
  return results;
}

// These functions turn the error of a large argument into a wrong result, and masked scores would overflow.
Roots delicate(const std::vector<Group>& groups) {
  Roots roots;
  for (const Group& group : groups) {
    for (const Expr& one : find_all(group.body, Kind::apply)) {
      if (one->function == Function::exp || one->function == Function::sin || one->function == Function::cos)
        add_loads(one, roots);
    }
  }
  return roots;
}

}  // namespace

void choose_storage(Graph& graph, const std::vector<Group>& groups, const Settings& settings) {
  const Roots narrow = around_products(graph, groups);
  Roots wide = delicate(groups);
  wide.insert(graph.inputs.begin(), graph.inputs.end());
  wide.insert(graph.outputs.begin(), graph.outputs.end());
  for (Tensor* tensor : graph.tensors) {
    const Tensor& root = root_of(*tensor);
    const bool is_narrowed =
        root.dtype == DType::float32 && !root.is_constant && narrow.contains(&root) && !wide.contains(&root);
    tensor->storage = is_narrowed ? settings.floats : root.dtype;
  }
}

}  // namespace bitlathe::graph
