#pragma once

#include <optional>
#include <vector>

#include "bitlathe/experts.hpp"
#include "ops/gpu_plan.hpp"
#include "ops/packed_weight.hpp"

namespace bitlathe {

// A call whose arguments have been checked, and that has something to do. A pair is a token and one of its experts.
struct ExpertsCall {
  const PackedWeight* weight;
  ArrayView x;  // with a row for each token, or for each pair
  ArrayView ids;
  std::optional<ArrayView> routing_weights;
  std::optional<ArrayView> bias;
  ArrayView y;  // a dense matrix, with a row for each pair, or with routing weights for each token
  const ExpertsOptions* options;

  [[nodiscard]] std::int64_t pairs() const { return ids.shape[0] * ids.shape[1]; }
  [[nodiscard]] std::optional<ArrayView> bias_of(std::int64_t expert) const;
};

// Of a matrix on the host, counted row by row.
double entry_of(const ArrayView& matrix, std::int64_t number);
std::vector<std::vector<std::int64_t>> pairs_by_expert(const ArrayView& ids, std::int64_t experts);

void experts_on_cpu(const ExpertsCall& call);
void experts_portably(const ExpertsCall& call);
void experts_on_gpu(const ExpertsCall& call, const GpuPlan* plan);

// For tests and benchmarks: the plans for so many pairs, best first, and a call that uses a given one.
std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t pairs, DType x, DType y);
void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options, const GpuPlan* plan);

}  // namespace bitlathe
