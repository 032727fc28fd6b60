#pragma once

#include <optional>
#include <vector>

#include "bitlathe/experts.hpp"
#include "ops/matmul/gpu_plan.hpp"
#include "weights/packed_weight.hpp"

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

// A call's pairs, sorted by expert on the host.
struct Routing {
  explicit Routing(const ExpertsCall& call);

  std::vector<std::vector<std::int64_t>> pairs;  // of each expert
  std::vector<std::int64_t> starts;              // how many the experts before each have
  std::vector<std::int32_t> places;              // of each pair, in the sorted order
  std::vector<std::int64_t> chosen;              // the experts that have some
};

void experts_on_cpu(const ExpertsCall& call);
void experts_portably(const ExpertsCall& call);
void experts_on_gpu(const ExpertsCall& call, const GpuPlan* plan);

// A plan for single tokens needs no sorting, but reads an expert again for each of its pairs.
inline bool is_direct(const GpuPlan& plan) { return plan.tokens == 1; }
GpuPlan experts_plan(const PackedWeight& weight, std::int64_t pairs, DType x, DType y, bool must_sort);

// For tests and benchmarks: the plans for so many pairs, best first, and a call that uses a given one.
std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t pairs, DType x, DType y);
void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options, const GpuPlan* plan);

}  // namespace bitlathe
