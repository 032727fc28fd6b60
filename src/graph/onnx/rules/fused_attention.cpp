// Attention as onnxruntime's optimizer and its builder of language models write it.
#include "graph/onnx/rules/attention.hpp"

namespace bitlathe::graph::onnx {
namespace {

void refuse_inputs(const Operator& op, std::initializer_list<std::size_t> positions) {
  for (const std::size_t position : positions) {
    if (op.has(position)) throw type_error("its input {} is not supported", position);
  }
}

// A mask is the keys' count [batch], their ends and then starts [2 * batch], or marks [batch, keys] or [batch, queries,
// keys]. It lowers a score, but a key from the future has no weight at all.
Tensor& attended(Operator& op, const std::array<Tensor*, 3>& heads, Tensor* mask, Tensor* bias) {
  Graph& graph = op.graph;
  Tensor* scores = &scores_of(graph, *heads[0], *heads[1], op.real("scale", 0));
  const Sizes shape = scores->shape;
  if (bias != nullptr) scores = &with_bias(graph, *scores, *bias);
  const auto is_marked = [&](const Exprs& at) {
    if (mask->shape == Sizes{shape[0]}) return less(at[3], wide((*mask)({at[0]})));
    if (mask->shape == Sizes{2 * shape[0]})
      return less(at[3], wide((*mask)({at[0]}))) & is_at_most(wide((*mask)({at[0] + whole(shape[0])})), at[3]);
    const Sizes wanted = mask->rank() == 3 ? Sizes{shape[0], shape[2], shape[3]} : Sizes{shape[0], shape[3]};
    if (broadcast_shape(wanted, mask->shape) != wanted)
      throw value_error("a mask of {} does not fit scores of {}", bracketed(mask->shape), bracketed(shape));
    return less(whole(0),
                wide(broadcast_load(*mask, mask->rank() == 3 ? Exprs{at[0], at[2], at[3]} : Exprs{at[0], at[3]})));
  };
  if (mask != nullptr) scores = &masked(graph, *scores, is_marked, op.real("mask_filter_value", -10000));
  if (op.flag("unidirectional"))
    scores = &masked(graph, *scores,
                     [&](const Exprs& at) { return is_in_window(at[3], at[2] + whole(shape[3] - shape[2]), -1, 0); });
  return merge_heads(graph, mix(graph, weights_of(graph, *scores), *heads[2]));
}

// From [batch, tokens, all three].
std::array<Tensor*, 3> unpacked_heads(Graph& graph, Tensor& packed, const Sizes& widths, const Shape& heads) {
  if (packed.rank() != 3 || widths.size() != 3 || widths[0] + widths[1] + widths[2] != packed.shape[2])
    throw value_error("{} does not hold queries, keys and values of {}", bracketed(packed.shape), bracketed(widths));
  std::array<Tensor*, 3> all{};
  for (Size first = 0; const int i : {0, 1, 2})
    all.at(i) =
        &split_heads(graph, part_of(graph, packed, 2, std::exchange(first, first + widths[i]), widths[i]), heads[i]);
  return all;
}

// Its past is [2, batch, heads, tokens, size].
Results projected_attention(Operator& op, Tensor& sums, Tensor* mask, Tensor* past, Tensor* bias) {
  Graph& graph = op.graph;
  Tensor& packed = op.has(2) ? op.apply("Add", {&sums, &op[2]}) : sums;
  const Sizes widths = op.find("qkv_hidden_sizes") != nullptr ? sizes_of(op.integers("qkv_hidden_sizes", {}))
                                                              : Sizes(3, packed.shape.back() / 3);
  std::array heads = unpacked_heads(graph, packed, widths, Shape(3, op.integer("num_heads")));
  if (past == nullptr && !op.wants(1)) return attended(op, heads, mask, bias);
  const Sizes shape = spliced(heads[1]->shape, 0, 0, {1});
  Tensor& fresh = graph.join({&graph.reshape(*heads[1], shape), &graph.reshape(*heads[2], shape)}, 0);
  Tensor& present = past != nullptr ? graph.join({past, &fresh}, 3) : fresh;
  for (const int i : {0, 1})
    heads.at(1 + i) = &graph.reshape(part_of(graph, present, 0, i, 1), spliced(present.shape, 0, 1));
  return std::vector{&attended(op, heads, mask, bias), &present};
}

Results self_attention(Operator& op) {
  refuse_inputs(op, {6});
  return projected_attention(op, op.apply("MatMul", {&op[0], &op[1]}), op.optional(3), op.optional(4), op.optional(5));
}

Results quantized_attention(Operator& op) {
  Tensor& sums =
      op.apply("com.microsoft.MatMulIntegerToFloat", {&op[0], &op[1], &op[3], &op[4], op.optional(6), op.optional(7)});
  return projected_attention(op, sums, op.optional(5), op.optional(8), nullptr);
}

// Keys and values that come as heads have their bias already.
Results multi_head_attention(Operator& op) {
  refuse_inputs(op, {8, 9});
  if (!op.has(2)) throw type_error("packed keys and values are not supported");
  op.need_rank(0, 3);
  if (op.has(3)) op.need_rank(3, 1);
  std::array<Tensor*, 3> heads{};
  for (const int i : {0, 1, 2}) {
    Tensor* x = &op[i];
    if (op.has(3) && x->rank() == 3)
      x = &op.apply("Add", {x, &part_of(op.graph, op[3], 0, op[0].shape[2] * i, x->shape[2])});
    x = &split_heads(op.graph, *x, op.integer("num_heads"));
    heads.at(i) = i > 0 && op.has(5 + i) ? &op.graph.join({&op[5 + i], x}, 2) : x;
  }
  return std::vector{&attended(op, heads, op.optional(4), op.optional(5)), heads[1], heads[2]};
}

// The cache may have room beyond the tokens. A first prompt starts at 0 and is padded at its end; any other tokens are
// the last of their sequence.
Results group_query_attention(Operator& op) {
  Graph& graph = op.graph;
  refuse_inputs(op, {12, 13, 14, 15, 16});
  op.need_rank(0, 3);
  const Shape counts{op.integer("num_heads"), op.integer("kv_num_heads"), op.integer("kv_num_heads")};
  const Size size = op[0].shape[2] / (counts[0] + 2 * counts[1]);
  const auto separate = [&](int i) { return &split_heads(graph, op[i], counts[i]); };
  std::array heads = op.has(1) && op[1].count() > 0
                         ? std::array{separate(0), separate(1), separate(2)}
                         : unpacked_heads(graph, op[0], {size * counts[0], size * counts[1], size * counts[1]}, counts);
  const auto [batch, tokens, total] = std::tuple(op[0].shape[0], op[0].shape[1], op.size(6));
  Tensor& lasts = graph.reshape(op[5], {batch});
  Tensor& positions =
      graph.compute(DType::int64, {batch, tokens}, [&, tokens = tokens, total = total](const Exprs& at) {
        const Expr position = wide(lasts({at[0]})) + (at[1] - whole(tokens - 1));
        return tokens == total ? at[1] : select(less(position, 0), whole(total), position);
      });
  graph.check_indices(positions, {total}, op.node.name);
  for (int i = 0; i < 2 && op.flag("do_rotary"); ++i)
    heads.at(i) =
        &rotated(op, *heads.at(i), op.has(9) ? op[9] : positions, op[7], op[8], op.flag("rotary_interleaved"));
  std::vector<Tensor*> results(1);
  for (const int i : {1, 2}) {
    Tensor& fresh = *heads.at(i);
    Tensor& past = op.has(2 + i) ? op[2 + i] : part_of(graph, fresh, 2, 0, 0);
    if (past.rank() != 4 || with_item(past.shape, 2, tokens) != fresh.shape) op.need_shape(2 + i, fresh.shape);
    Tensor& room = past.shape[2] >= total
                       ? past
                       : op.apply("Pad", {&past, &op.list({0, total - past.shape[2]}), nullptr, &op.list({2})});
    const auto place = [&, total = total](const Exprs& at) {
      return with_item(at, 2, checked(positions({at[0], at[2]}), total));
    };
    heads.at(i) = &part_of(graph, *results.emplace_back(&graph.scatter(room, fresh, place, std::nullopt)), 2, 0, total);
  }
  Tensor* scores = &capped(graph, scores_of(graph, *heads[0], *heads[1], op.real("scale", 0)), op.real("softcap", 0));
  if (op.has(10)) op.need_rank(10, 4);
  if (op.has(10)) scores = &with_bias(graph, *scores, part_of(graph, op[10], 3, 0, total));
  scores = &masked(graph, *scores, [&](const Exprs& at) {
    return is_in_window(at[3], positions({at[0], at[2]}), op.integer("local_window_size", -1) - 1, 0) &
           is_at_most(at[3], wide(lasts({at[0]})));
  });
  Tensor* sinks = op.has(11) ? &graph.reshape(op[11], {counts[0]})
                  : op.integer("smooth_softmax", 0) == 1
                      ? &graph.compute(DType::float32, {counts[0]}, [](const Exprs&) { return real(0); })
                      : nullptr;
  results[0] = &merge_heads(graph, mix(graph, weights_of(graph, *scores, sinks), *heads[2]));
  return results;
}

// One position is that of the first token.
Results fused_rotary_embedding(Operator& op) {
  op.need_rank(2, 2);
  const Size half = op[2].shape[1];
  const std::int64_t heads = op.integer("num_heads", 0);
  Tensor& x =
      split_heads(op.graph, op[0], heads > 0 || op[0].rank() != 3 ? heads : (op[0].shape[2] / (2 * half)).pinned());
  if (const std::int64_t turned = op.integer("rotary_embedding_dim", 0); turned != 0)
    op.need_shape(2, {op[2].shape[0], turned / 2});
  Tensor& positions = op[1].rank() == 2 ? op[1] : op.graph.compute(DType::int64, {1, x.shape[2]}, [&](const Exprs& at) {
    return wide(op.scalar(1)) + at[1];
  });
  Tensor& result = rotated(op, x, positions, op[2], op[3], op.flag("interleaved"));
  return op[0].rank() == 3 ? merge_heads(op.graph, result) : result;
}

}  // namespace

std::vector<Rule> fused_attention_rules() {
  constexpr std::string_view projected =
      "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes rotary_embedding_dim scale "
      "unidirectional";
  return {
      {"com.microsoft.Attention", projected, self_attention},
      {"com.microsoft.QAttention", projected, quantized_attention},
      {"com.microsoft.MultiHeadAttention", "mask_filter_value num_heads scale unidirectional", multi_head_attention},
      {"com.microsoft.GroupQueryAttention",
       "causal=1 do_rotary kv_num_heads local_window_size num_heads qk_output=0 rotary_interleaved scale "
       "smooth_softmax softcap",
       group_query_attention},
      {"com.microsoft.RotaryEmbedding", "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale",
       fused_rotary_embedding},
  };
}

}  // namespace bitlathe::graph::onnx
