// A float32 x with many rows, on CUDA: a slab of the weight's rows is dequantized once into the workspace, and
// kernels/matmul/cuda/dense.py multiplies it.
//
// Its plan has blocks of `tokens` by 16 * `warps_n` rows, steps of 16 * `warp_k_tiles` columns, and slabs of
// 16 * `row_tiles` rows.
#pragma once

#include <utility>
#include <vector>

#include "ops/matmul/matmul.hpp"

namespace bitlathe {

bool may_dequantize_first(const MatmulCall& call);

// With its estimated time. Its kernels do not depend on the weight's shape.
std::pair<GpuPlan, double> best_dense_plan(const PackedWeight& weight, const GpuProblem& problem, std::int64_t tokens);

std::vector<Request> dense_requests(const PackedWeight& weight, const GpuPlan& plan, const EpilogueForm& epilogue);

void add_dense_matmul(LaunchList& list, const MatmulCall& call, const GpuPlan& plan);

}  // namespace bitlathe
