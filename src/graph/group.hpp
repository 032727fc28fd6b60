// The loops of the kernel that computes one tensor.
#pragma once

#include "graph/graph.hpp"

namespace bitlathe::graph {

// A sum of a * b is a matmul once its axes are classed by who has them, and each class is fused into one.
struct Product {
  Expr a;
  Expr b;         // the constant, if one of them is
  DType dtype;    // of the model's tensors; int8 for any codes, whose sums are int32
  Exprs batch;    // both have these,
  Exprs rows;     // only a,
  Exprs columns;  // only b,
  Exprs k;        // and these are summed over
};

// A product's left operand, where each element is made of one of another product's, or is a softmax of a row of those.
struct Chain {
  Product first = {};  // its columns are the other's K
  Expr score = {};     // of its sum, which is `argument(0)`

  // With a softmax, the kernel weighs by exp(score - peak), for a row's peak that is no lower than the lowest float.
  // This is then the true sum, of three arguments: that sum, the peak, and the weights' own sum.
  Expr normalized = {};
};

struct Group {
  Tensor* result = nullptr;
  Exprs index = {};  // of the result, in terms of the loops
  Exprs loops = {};
  Expr body = {};  // with a product, its sum is `argument(0)`
  std::optional<Product> product = {};
  std::optional<Chain> chain = {};
  std::optional<Function> combine = {};  // of a scatter's value with what is there
};

Expr argument(std::int64_t position, DType dtype);

// With `argument(first + i)` in the place of reduction i.
Expr with_arguments(const Expr& root, const Exprs& reductions, std::int64_t first = 0);

inline bool has_codes(const Product& product) { return product.dtype == DType::int8; }

// Whether the right operand is a constant of fixed sizes that needs no decoding, and so can be stored in any order.
bool may_pack(const Product& product);

// A byte that is round(steps) + zero, saturated.
struct Quantized {
  Expr steps;
  int zero;
};

std::optional<Quantized> as_quantized(const Expr& code);

bool is_sum_of_products(const Expr& reduction);

// An axis that an operand divides, as a grouped convolution does its filters, becomes two loops.
Group classify(Graph& graph, Tensor& result, const Expr& body);

// The expression with one axis, which counts through these in row-major order, in their place.
Expr fused(const Expr& expr, const Exprs& axes, const Expr& counter);

inline Exprs bound_axes(const Expr& reduction) { return {reduction->operands.begin() + 1, reduction->operands.end()}; }

// Those of the loops that some reduction depends on, apart from reductions that depend on all. The first kind is
// computed once for each row.
std::optional<Exprs> row_axes(const Exprs& loops, const Exprs& reductions);

}  // namespace bitlathe::graph
