// A group's kernel: its loops fused to two or four, their tiles chosen, and its expressions given to kernels/graph.
#pragma once

#include <bit>

#include "graph/emit/kernel_text.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {

KernelText loops_kernel(Graph& graph, const Group& group, const Settings& settings);
KernelText scatter_kernel(Graph& graph, const Group& group, const Settings& settings);
KernelText cpu_product_kernel(Graph& graph, const Group& group, const Settings& settings);
KernelText cpu_chain_kernel(Graph& graph, const Group& group, const Settings& settings);
KernelText gpu_product_kernel(Graph& graph, const Group& group, const Settings& settings);
KernelText gpu_chain_kernel(Graph& graph, const Group& group, const Settings& settings);

// Tiles follow from these, so that sizes which round alike share a kernel.
inline std::int64_t rounded(const Size& size) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(size.most()));
}

inline constexpr int gpu_threads = 128;  // in a block of a loops kernel

// Whether a flattened reduction is done across lanes, even if nothing is then left for the columns.
bool runs_along_memory(const Expr& reduction, const Exprs& loops);

// Of a flattened expression: the least step in memory that the axis makes in a load of something that is no constant.
std::int64_t step_in_memory(const Expr& expr, const Expr& axis);

// How many of the last axes can be fused with no division left over, and at least one.
std::size_t fusable_suffix(Graph& graph, const Exprs& flattened, const Exprs& axes);

}  // namespace bitlathe::graph
