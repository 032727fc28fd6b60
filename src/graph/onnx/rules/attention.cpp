#include "graph/onnx/rules/attention.hpp"

#include <cmath>

namespace bitlathe::graph::onnx {
namespace {

// Of the keys or the values, for a head of the queries.
Expr shared_head(const Expr& head, const Size& heads, const Tensor& shared) {
  return quotient(head, heads / shared.shape[1]);
}

void check_shared(const Sizes& own, const Tensor& shared, int axis) {
  if (shared.rank() != 4 || own.size() != 4 || shared.shape[0] != own[0] || shared.shape[1] < 1 ||
      own[1] % shared.shape[1] != 0 || shared.shape[axis] != own[3])
    throw value_error("keys or values of {} do not fit {}", bracketed(shared.shape), bracketed(own));
}

// One that is too short hides the keys that it does not reach.
Tensor& with_mask(Operator& op, Tensor& scores, Tensor& given) {
  const Size keys = scores.shape[3];
  const Size reach = given.rank() > 0 ? given.shape.back() : keys;
  const bool is_short = reach < keys && (reach != 1 || op.node.opset > 23);
  Tensor& mask =
      !is_short ? given
                : op.graph.compute(given.dtype, with_item(given.shape, given.rank() - 1, keys), [&](const Exprs& at) {
                    const Expr element = given(with_item(at, given.rank() - 1, clamped(at.back(), reach)));
                    return select(inside(at.back(), reach), element,
                                  like(element, given.dtype == DType::boolean ? 0 : -infinity));
                  });
  return with_bias(op.graph, scores, mask);
}

Results attention(Operator& op) {
  Graph& graph = op.graph;
  const bool is_merged = op[0].rank() == 3;
  Tensor& queries = split_heads(graph, op[0], op.integer("q_num_heads", 0));
  std::array<Tensor*, 2> cache{};
  for (const int i : {0, 1}) {
    Tensor& fresh = split_heads(graph, op[1 + i], op.integer("kv_num_heads", 0));
    cache.at(i) = op.has(4 + i) ? &graph.join({&op[4 + i], &fresh}, 2) : &fresh;
  }
  std::vector stages{&scores_of(graph, queries, *cache[0], op.real("scale", 0))};
  stages.push_back(&capped(graph, *stages[0], op.real("softcap", 0)));
  if (op.has(6)) op.need_shape(6, {queries.shape[0]});
  stages.push_back(&masked(graph, op.has(3) ? with_mask(op, *stages[1], op[3]) : *stages[1], [&](const Exprs& at) {
    const Expr length = op.has(6) ? wide(op[6]({at[0]})) : nullptr;
    const Expr first = op.has(4) ? whole(op[4].shape[2]) : length ? length - whole(queries.shape[2]) : whole(0);
    const std::int64_t right = op.flag("is_causal") ? 0 : op.integer("right_window_size", -1);
    return is_in_window(at[3], first + at[2], op.integer("left_window_size", -1), right) &
           (length ? less(at[3], length) : truth(true));
  }));
  stages.push_back(&weights_of(graph, *stages[2]));
  Tensor& mixed = converted(graph, mix(graph, *stages[3], *cache[1]), op[0].dtype);
  Tensor* shown =
      op.wants(3) ? &converted(graph, *stages.at(op.integer("qk_matmul_output_mode", 0)), op[0].dtype) : nullptr;
  return std::vector{is_merged ? &merge_heads(graph, mixed) : &mixed, cache[0], cache[1], shown};
}

Results flex_attention(Operator& op) {
  const auto modified = [&](const char* name, Tensor& x) -> Tensor& {
    if (op.find(name) == nullptr) return x;
    const std::vector<Tensor*> results = op.inlined(op.body(name), {&x});
    if (results.size() != 1 || results[0]->shape != x.shape)
      throw value_error("its {} must keep the scores' shape", name);
    return *results[0];
  };
  Tensor& scores = modified("score_mod", scores_of(op.graph, op[0], op[1], op.real("scale", 0)));
  return converted(op.graph, mix(op.graph, modified("prob_mod", op.apply("Softmax", {&scores})), op[2]), op[0].dtype);
}

Results rotary_embedding(Operator& op) {
  Graph& graph = op.graph;
  Tensor& x = split_heads(graph, op[0], op.integer("num_heads", 0));
  const Size half = (op.integer("rotary_embedding_dim", 0) != 0 ? op.integer("rotary_embedding_dim") : x.shape[3]) / 2;
  op.need_rank(1, op.has(3) ? 2 : 3);
  op.need_shape(2, op[1].shape);
  const auto table = [&](int position) -> Tensor& { return part_of(graph, op[position], op[1].rank() - 1, 0, half); };
  const Sizes wanted{x.shape[0], x.shape[2], op[1].shape.back()};
  if (!op.has(3) && broadcast_shape(wanted, op[1].shape) != wanted) op.need_shape(1, wanted);
  Tensor& result = op.has(3) ? rotated(op, x, op[3], table(1), table(2), op.flag("interleaved"))
                             : rotated(graph, x, half, op.flag("interleaved"), [&](const Exprs& at) {
                                 return std::pair(broadcast_load(table(1), at), broadcast_load(table(2), at));
                               });
  return op[0].rank() == 3 ? merge_heads(graph, result) : result;
}

}  // namespace

Tensor& split_heads(Graph& graph, Tensor& x, std::int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1 || x.shape[2] % heads != 0)
    throw value_error("{} cannot be cut into {} heads", bracketed(x.shape), heads);
  const Size size = x.shape[2] / heads;
  return graph.compute(x.dtype, {x.shape[0], heads, x.shape[1], size},
                       [&](const Exprs& at) { return x({at[0], at[2], at[1] * whole(size) + at[3]}); });
}

Tensor& merge_heads(Graph& graph, Tensor& x) {
  return graph.compute(x.dtype, {x.shape[0], x.shape[2], x.shape[1] * x.shape[3]}, [&](const Exprs& at) {
    return x({at[0], quotient(at[2], x.shape[3]), at[1], remainder(at[2], x.shape[3])});
  });
}

// The product's own type is its operands', which says what a GPU multiplies in.
Tensor& scores_of(Graph& graph, Tensor& queries, Tensor& keys, double scale) {
  check_shared(queries.shape, keys, 3);
  const auto term = [&](const Exprs& at, const Exprs& k) {
    return queries({at[0], at[1], at[2], k[0]}) *
           keys({at[0], shared_head(at[1], queries.shape[1], keys), at[3], k[0]});
  };
  Tensor& sums =
      graph.reduce(Function::add, queries.dtype, with_item(queries.shape, 3, keys.shape[2]), {queries.shape[3]}, term);
  return mapped(graph, sums, [&](const Expr& sum) {
    return sum * (scale != 0 ? like(sum, scale) : cast(inverse(sqrt_of(real(whole(queries.shape[3])))), sum->dtype));
  });
}

Tensor& capped(Graph& graph, Tensor& scores, double cap) {
  return cap <= 0 ? scores : mapped(graph, scores, [&](const Expr& x) { return call(Function::tanh, x / cap) * cap; });
}

Expr is_in_window(const Expr& key, const Expr& position, std::int64_t left, std::int64_t right) {
  constexpr std::int64_t widest = std::int64_t{1} << 30;
  const auto is_near = [&](const Expr& distance, std::int64_t bound) {
    if (bound < 0 || bound > widest || (distance->is_index && surely_at_most(distance->high, bound)))
      return truth(true);
    return distance->is_index ? inside(whole(bound) - distance, bound + 1 - distance->low)
                              : is_at_most(distance, whole(bound));
  };
  return is_near(position - key, left) & is_near(key - position, right);
}

Tensor& with_bias(Graph& graph, Tensor& scores, Tensor& bias) {
  if (broadcast_shape(scores.shape, bias.shape) != scores.shape)
    throw value_error("a mask of {} does not fit scores of {}", bracketed(bias.shape), bracketed(scores.shape));
  return graph.map(scores.dtype, {&scores, &bias}, [&](const Exprs& x) {
    return bias.dtype == DType::boolean ? select(x[1], x[0], like(x[0], -infinity)) : x[0] + cast(x[1], x[0]->dtype);
  });
}

Tensor& masked(Graph& graph, Tensor& scores, const Element& is_seen, double otherwise) {
  return graph.compute(scores.dtype, scores.shape, [&](const Exprs& at) {
    const Expr score = scores(at);
    return select(is_seen(at), score, std::isinf(otherwise) ? like(score, otherwise) : score + otherwise);
  });
}

Tensor& weights_of(Graph& graph, Tensor& scores, Tensor* sinks) {
  const Axes keys{false, false, false, true};
  const auto sink = [&](const Exprs& at) { return cast((*sinks)({at[1]}), scores.dtype); };
  Tensor& peaks = reduced(graph, Function::maximum, scores, keys);
  Tensor& shifts = graph.compute(scores.dtype, peaks.shape, [&](const Exprs& at) {
    return larger(peaks(at), sinks != nullptr ? sink(at) : number(std::numeric_limits<float>::lowest(), scores.dtype));
  });
  Tensor& terms = graph.map(scores.dtype, {&scores, &shifts}, [](const Exprs& x) { return exp_of(x[0] - x[1]); });
  Tensor& sums = reduced(graph, Function::add, terms, keys);
  Tensor& factors = graph.compute(scores.dtype, sums.shape, [&](const Exprs& at) {
    return inverse(larger(sinks != nullptr ? sums(at) + exp_of(sink(at) - shifts(at)) : sums(at), like(sums(at), 0.5)));
  });
  return graph.map(scores.dtype, {&terms, &factors}, [](const Exprs& x) { return x[0] * x[1]; });
}

Tensor& mix(Graph& graph, Tensor& weights, Tensor& values) {
  check_shared(weights.shape, values, 2);
  const auto term = [&](const Exprs& at, const Exprs& k) {
    return weights({at[0], at[1], at[2], k[0]}) *
           values({at[0], shared_head(at[1], weights.shape[1], values), k[0], at[3]});
  };
  return graph.reduce(Function::add, values.dtype, with_item(weights.shape, 3, values.shape[3]), {weights.shape[3]},
                      term);
}

// The side of a pair is an axis, so that loads need no division.
Tensor& rotated(Graph& graph, Tensor& x, const Size& half, bool is_interleaved,
                const std::function<std::pair<Expr, Expr>(const Exprs&)>& angle) {
  if (half < 1 || 2 * half > x.shape[3]) throw value_error("{} pairs cannot turn in heads of {}", half, x.shape[3]);
  const Sizes pairs = is_interleaved ? Sizes{half, 2} : Sizes{2, half};
  Tensor& turned = graph.compute(x.dtype, spliced(x.shape, 3, 4, pairs), [&](const Exprs& at) {
    const auto [side, pair] = is_interleaved ? std::pair(at[4], at[3]) : std::pair(at[3], at[4]);
    const auto element = [&, pair = pair](const Expr& which) {
      return x({at[0], at[1], at[2], flat(is_interleaved ? Exprs{pair, which} : Exprs{which, pair}, pairs)});
    };
    const auto [cosine, sine] = angle({at[0], at[2], pair});
    const Expr own = element(side);
    return own * cast(cosine, own->dtype) +
           element(whole(1) - side) * cast(sine, own->dtype) * cast(side * 2 - 1, own->dtype);
  });
  Tensor& front = graph.reshape(turned, with_item(x.shape, 3, 2 * half));
  return graph.join({&front, &part_of(graph, x, 3, 2 * half, x.shape[3] - 2 * half)}, 3);
}

Tensor& rotated(Operator& op, Tensor& x, Tensor& positions, Tensor& cosines, Tensor& sines, bool is_interleaved) {
  const Sizes tokens{x.shape[0], x.shape[2]};
  if (cosines.rank() != 2 || sines.shape != cosines.shape || broadcast_shape(tokens, positions.shape) != tokens) {
    throw value_error("tables of {} and positions of {} do not fit {}", bracketed(cosines.shape),
                      bracketed(positions.shape), bracketed(x.shape));
  }
  op.graph.check_indices(positions, {cosines.shape[0]}, op.node.name);
  return rotated(op.graph, x, cosines.shape[1], is_interleaved, [&](const Exprs& at) {
    const Exprs entry{checked(broadcast_load(positions, {at[0], at[1]}), cosines.shape[0]), at[2]};
    return std::pair(cosines(entry), sines(entry));
  });
}

std::vector<Rule> attention_rules() {
  return {
      {"Attention",
       "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode=0|1|2|3 right_window_size scale "
       "softcap "
       "softmax_precision",
       attention},
      {"ai.onnx.preview.FlexAttention", "prob_mod scale score_mod softmax_precision=1", flex_attention},
      {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding},
  };
}

}  // namespace bitlathe::graph::onnx
