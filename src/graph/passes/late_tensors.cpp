#include "graph/passes/late_tensors.hpp"

#include <algorithm>

namespace bitlathe::graph {

Expr stored_before(const Tensor& user, const Expr& value, const Exprs& axes, Graph& graph, std::vector<Group>& groups) {
  const Sizes shape = extents_of(axes);
  const Expr body = substitute(value, axes, axes_of(shape));
  Tensor made{.dtype = value->dtype, .shape = shape, .name = user.name, .body = body};
  made.order = row_major(made);
  std::tie(made.strides, made.storage) = std::pair(dense_strides(shape), made.dtype);
  if (body->is_constant && are_fixed(shape))
    std::tie(made.is_constant, made.key) =
        std::pair(true, key_of(text("late {} {}", body->key.first, body->key.second)));
  Tensor& tensor = graph.add(std::move(made));
  if (tensor.is_constant) return tensor(axes);
  std::rotate(std::ranges::find(graph.tensors, &user), graph.tensors.end() - 1, graph.tensors.end());
  groups.push_back({&tensor, axes_of(shape), axes_of(shape), body});
  return tensor(axes);
}

}  // namespace bitlathe::graph
