// Attention's queries, keys and values become columns of one product:
//
//   (x @ Wq + bq) * s,  x @ Wk,  x @ Wv + bv    from    (x @ [Wq Wk Wv]) * [s 1 1] + [bq * s, 0, bv]
#include <algorithm>
#include <set>

#include "graph/emit/runs.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

using Users = std::map<Tensor*, std::vector<Tensor*>>;

struct Affine {
  Expr scale;
  Expr shift;
};

// The epilogue as scale * sum + shift, if it is no more than that.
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

  // Projections can be merged if this is the same: the left operand, K, and the types of the operands and the result.
  using Signature = std::tuple<Key, std::int64_t, DType, DType>;
  [[nodiscard]] Signature signature() const {
    const Size k = count_of(product.k);
    return {left(axis(0, count_of(product.rows)), axis(1, k))->key, k.hint(), product.dtype, result->dtype};
  }
};

std::optional<Projection> as_projection(Graph& graph, Tensor& tensor) {
  if (!tensor.body || tensor.is_constant || tensor.is_stored) return std::nullopt;
  const Group group = classify(graph, tensor, tensor.body);
  if (!group.product || has_codes(*group.product) || group.loops.size() != tensor.body->axes.size()) return {};
  const Product& product = *group.product;
  const std::optional<Affine> epilogue = as_affine(group.body);
  const bool is_plain = epilogue && product.batch.empty() && may_pack(product) &&
                        surely_divides(Runs::usual_width, count_of(product.columns)) &&
                        std::ranges::none_of(product.rows, std::bind_front(depends_on, group.body));
  return is_plain ? std::optional(Projection{&tensor, product, *epilogue}) : std::nullopt;
}

// The tensors that only products read. Others might need another type or layout.
Users operands_with_users(Graph& graph) {
  Users users;
  std::set<Tensor*> others(graph.outputs.begin(), graph.outputs.end());
  for (Tensor* user : graph.tensors) {
    if (user->is_constant) continue;
    const bool is_product = user->body && classify(graph, *user, user->body).product;
    for (Tensor* source : user->sources()) {
      users[source].push_back(user);
      if (!is_product) others.insert(source);
    }
  }
  std::erase_if(users, [&](const auto& entry) { return others.contains(entry.first); });
  return users;
}

// The projections' users then read columns of one result.
void merge(Graph& graph, const std::vector<Projection>& all, const Users& users) {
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
    for (Tensor* user : users.at(result)) user->body = with_body_of(*result, user->body);
    start += count_of(product.columns);
  }
}

}  // namespace

void merge_projections(Graph& graph, const Settings& settings) {
  if (settings.is_for_cpu()) return;
  const Users users = operands_with_users(graph);
  std::map<Projection::Signature, std::vector<Projection>> groups;
  for (Tensor* tensor : graph.tensors) {
    const std::optional<Projection> one = users.contains(tensor) ? as_projection(graph, *tensor) : std::nullopt;
    if (one) groups[one->signature()].push_back(*one);
  }
  std::map<Tensor*, const std::vector<Projection>*> by_first;
  for (const auto& [signature, alike] : groups) {
    if (alike.size() > 1) by_first[alike[0].result] = &alike;
  }
  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    if (by_first.contains(tensor)) merge(graph, *by_first[tensor], users);
    graph.tensors.push_back(tensor);
  }
  remove_unused(graph);
}

}  // namespace bitlathe::graph
