// Attention's queries, keys and values become columns of one product:
//
//   (x @ Wq + bq) * s,  x @ Wk,  x @ Wv + bv    from    (x @ [Wq Wk Wv]) * [s 1 1] + [bq * s, 0, bv]
#include <algorithm>
#include <set>

#include "graph/emit/runs.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

struct Affine {
  Expr scale;
  Expr shift;
};

// Of a product's sum.
std::optional<Affine> as_affine(const Expr& body) {
  if (body->kind == Kind::argument) return Affine{number(1, DType::float32), number(0, DType::float32)};
  if (!applies(body, Function::add) && !applies(body, Function::multiply)) return std::nullopt;
  const std::size_t fixed = body->operands[0]->is_constant ? 0 : 1;
  const Expr& constant = body->operands[fixed];
  const std::optional<Affine> inner = constant->is_constant ? as_affine(body->operands[1 - fixed]) : std::nullopt;
  if (!inner) return std::nullopt;
  if (body->function == Function::add) return Affine{inner->scale, inner->shift + constant};
  return Affine{inner->scale * constant, inner->shift * constant};
}

struct Projection {
  Tensor* result;
  Product product;
  Affine epilogue;

  [[nodiscard]] Expr left(const Expr& row, const Expr& k) const {
    return fused(fused(product.a, product.rows, row), product.k, k);
  }
};

std::optional<Projection> as_projection(Graph& graph, Tensor& tensor) {
  if (!tensor.body || tensor.is_constant || tensor.is_stored) return std::nullopt;
  const Group group = classify(graph, tensor, tensor.body);
  if (!group.product || has_codes(*group.product) || group.loops.size() != tensor.body->axes.size()) return {};
  const Product& product = *group.product;
  const std::optional<Affine> epilogue = as_affine(group.body);
  const bool is_plain = epilogue && product.batch.empty() && product.b->is_constant &&
                        find_all(product.b, Kind::dequantize).empty() &&
                        are_fixed(extents_of(product.columns + product.k)) &&
                        surely_divides(Runs::usual_width, count_of(product.columns)) &&
                        std::ranges::none_of(product.rows, std::bind_front(depends_on, group.body));
  return is_plain ? std::optional(Projection{&tensor, product, *epilogue}) : std::nullopt;
}

// The tensors that only products read. Others might need another type or layout.
std::map<Tensor*, std::vector<Tensor*>> operands_with_users(Graph& graph) {
  std::map<Tensor*, std::vector<Tensor*>> users;
  std::set<Tensor*> others(graph.outputs.begin(), graph.outputs.end());
  for (Tensor* user : graph.tensors) {
    if (user->is_constant) continue;
    const bool is_product = user->body && classify(graph, *user, user->body).product;
    for (Tensor* source : user->sources()) is_product ? users[source].push_back(user) : void(others.insert(source));
  }
  std::erase_if(users, [&](const auto& entry) { return others.contains(entry.first); });
  return users;
}

// Each of them becomes a view of the result.
void merge(Graph& graph, const std::vector<Projection>& all) {
  const Projection& first = all[0];
  const Size depth = count_of(first.product.k);
  std::vector<Tensor*> weights;
  std::vector<Tensor*> scales;
  std::vector<Tensor*> shifts;
  for (const auto& [result, product, epilogue] : all) {
    const auto table = [&, &product = product](const Expr& value, const Size& length) {
      return &graph.compute(DType::float32, {count_of(product.columns), length}, [&](const Exprs& at) {
        return fused(fused(value, product.columns, at[0]), product.k, at[1]);
      });
    };
    weights.push_back(table(product.b, depth));
    scales.push_back(table(epilogue.scale, 1));
    shifts.push_back(table(epilogue.shift, 1));
  }
  Tensor& weight = graph.join(weights, 0);
  Tensor& scale = graph.join(scales, 0);
  Tensor& shift = graph.join(shifts, 0);
  Tensor& merged =
      graph.compute(first.result->dtype, {count_of(first.product.rows), weight.shape[0]}, [&](const Exprs& at) {
        const Expr k = graph.fresh_axis(depth);
        const Expr sum = make({Kind::reduce,
                               DType::float32,
                               {first.left(at[0], k) * weight({at[1], k}), k},
                               {static_cast<int>(first.product.dtype)}});
        return sum * scale({at[1], whole(0)}) + shift({at[1], whole(0)});
      });
  merged.name = first.result->name;
  for (Size start = 0; const auto& [result, product, epilogue] : all) {
    merged.operators.insert(result->operators.begin(), result->operators.end());
    result->body = merged({flat(product.rows, extents_of(product.rows)),
                           flat(product.columns, extents_of(product.columns)) + whole(start)});
    start += count_of(product.columns);
  }
}

}  // namespace

void merge_projections(Graph& graph, const Settings& settings) {
  if (settings.is_for_cpu()) return;
  const std::map<Tensor*, std::vector<Tensor*>> users = operands_with_users(graph);
  std::map<Key, std::vector<Projection>> by_operand;
  std::map<Tensor*, Key> firsts;
  for (Tensor* tensor : graph.tensors) {
    const std::optional<Projection> one = users.contains(tensor) ? as_projection(graph, *tensor) : std::nullopt;
    if (!one) continue;
    const Expr k = axis(1, count_of(one->product.k));
    const Key key = (one->left(axis(0, count_of(one->product.rows)), k) * cast(k, DType::float32))->key;
    if (by_operand[key].empty()) firsts[tensor] = key;
    by_operand[key].push_back(*one);
  }
  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    if (firsts.contains(tensor) && by_operand[firsts[tensor]].size() > 1) {
      merge(graph, by_operand[firsts[tensor]]);
      for (const Projection& one : by_operand[firsts[tensor]]) {
        for (Tensor* user : users.at(one.result)) user->body = with_body_of(*one.result, user->body);
      }
    }
    graph.tensors.push_back(tensor);
  }
  remove_unused(graph);
}

}  // namespace bitlathe::graph
