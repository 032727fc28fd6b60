// A product with each class of its axes fused into one, as its kernel counts them.
#pragma once

#include "graph/emit/kernel_text.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {

struct ProductTile {
  std::int64_t block_m;
  std::int64_t block_n;
  std::int64_t block_k;
};

struct FusedProduct {
  FusedProduct(Graph& given_graph, Product product, const Settings& settings);

  // A flattened expression in terms of the fused axes.
  [[nodiscard]] Expr placed(const Expr& expr) const;

  // An element's batch, row and column, and then `more`.
  [[nodiscard]] KernelText::Parameters element(const KernelText::Parameters& more = {}) const;

  // Adds a constant right operand to the graph as [batch, panels, runs, length, width, depth], with zeros past its
  // edges. A run is `inner` of K.
  [[nodiscard]] Tensor& packed(const Size& inner, std::int64_t length, std::int64_t width,
                               std::int64_t depth = 1) const;

  Graph* graph;
  Product parts;  // its K is in the order of the left operand's memory
  DType dtype;    // of the operands
  Expr batch = graph->fresh_axis(count_of(parts.batch));
  Expr row = graph->fresh_axis(count_of(parts.rows));
  Expr column = graph->fresh_axis(count_of(parts.columns));
  Expr k = graph->fresh_axis(count_of(parts.k));
};

// Defines a chain's `score` and `normalized`, and gives them as arguments.
std::string define_weights(KernelText& kernel, const FusedProduct& first, const Chain& chain);

}  // namespace bitlathe::graph
