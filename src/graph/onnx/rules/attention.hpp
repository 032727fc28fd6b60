// Attention as two products around a softmax, which chain_products makes one kernel.
#pragma once

#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {

// From [batch, tokens, heads * size] to [batch, heads, tokens, size], and back. One that has four axes stays.
Tensor& split_heads(Graph& graph, Tensor& x, std::int64_t heads);
Tensor& merge_heads(Graph& graph, Tensor& x);

// [batch, heads, queries, keys] in float32. A scale of 0 stands for the usual one.
Tensor& scores_of(Graph& graph, Tensor& queries, Tensor& keys, double scale);
Tensor& capped(Graph& graph, Tensor& scores, double cap);

// A query at `position` sees the keys from `left` before it to `right` after it. A negative bound is none.
Expr is_in_window(const Expr& key, const Expr& position, std::int64_t left, std::int64_t right);

// Throws unless it can be broadcast to the scores.
Tensor& with_bias(Graph& graph, Tensor& scores, Tensor& bias);
Tensor& masked(Graph& graph, Tensor& scores, const Element& is_seen, double otherwise = -infinity);

// A row that sees no key gets zeros. `sinks` has one more score for each head, of a key with no value.
Tensor& weights_of(Graph& graph, Tensor& scores, Tensor* sinks = nullptr);
Tensor& mix(Graph& graph, Tensor& weights, Tensor& values);

// The first 2 * `half` elements of each head turn in pairs. `angle` gives the cosine and the sine for a batch, a token
// and a pair.
Tensor& rotated(Graph& graph, Tensor& x, const Size& half, bool is_interleaved,
                const std::function<std::pair<Expr, Expr>(const Exprs&)>& angle);

// The same by tables [positions, half], and a position for each batch and token.
Tensor& rotated(Operator& op, Tensor& x, Tensor& positions, Tensor& cosines, Tensor& sines, bool is_interleaved);

}  // namespace bitlathe::graph::onnx
