#pragma once

#include <optional>
#include <vector>

#include "bitlathe/experts.hpp"
#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/epilogue.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

// What only the library itself asks of a mixture of experts.
struct InnerExpertsOptions {
  PlanChooser choose = {};
  int activation = 0;  // these two as in Epilogue, for each pair. They take no routing weights.
  bool gated = false;
  bool batch_invariant = false;
};

// A call whose arguments have been checked, and that has something to do. A pair is a token and one of its experts.
struct ExpertsCall {
  const PackedWeight* weight;
  ArrayView x;  // with a row for each token, or for each pair
  ArrayView ids;
  std::optional<ArrayView> routing_weights;
  std::optional<ArrayView> bias;
  ArrayView y;  // a dense matrix, with a row for each pair, or with routing weights for each token
  std::optional<Activations> activations;
  InnerExpertsOptions inner;

  [[nodiscard]] std::int64_t pairs() const { return ids.shape[0] * ids.shape[1]; }
  [[nodiscard]] Epilogue epilogue(ArrayView results, std::optional<ArrayView> biases) const {
    return {.y = std::move(results), .bias = std::move(biases), .activation = inner.activation, .gated = inner.gated};
  }
};

// Of a matrix on the host, counted row by row.
double entry_of(const ArrayView& matrix, std::int64_t number);

// A call's pairs, sorted by expert on the host.
struct Routing {
  Routing(const ExpertsCall& call, Stream stream);

  std::vector<std::vector<std::int64_t>> pairs;  // of each expert
  std::vector<std::int64_t> starts;              // how many the experts before each have
  std::vector<std::int32_t> places;              // of each pair, in the sorted order
  std::vector<std::int64_t> chosen;              // the experts that have some
};

// Checks the arguments.
LaunchList experts_launches(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
                            const ExpertsOptions& options, const InnerExpertsOptions& inner = {});
void add_cuda_experts(LaunchList& list, const ExpertsCall& call);
void add_cpu_experts(LaunchList& list, const ExpertsCall& call);
void add_portable_experts(LaunchList& list, const ExpertsCall& call);

// A matmul for each expert that has pairs, from their sorted rows of x into those of `parts`, on any device but CUDA.
void multiply_each(const ExpertsCall& call, const Routing& routing, const ArrayView& rows, const ArrayView& parts,
                   Stream stream);

// A plan for single tokens needs no sorting, but reads an expert again for each of its pairs.
inline bool is_direct(const GpuPlan& plan) { return plan.tokens == 1; }

// Calls with equal ones get the same plans.
struct ExpertsLoad {
  ExpertsLoad(const PackedWeight& weight, std::int64_t given_pairs, bool must_sort);
  auto operator<=>(const ExpertsLoad&) const = default;

  std::int64_t pairs;  // rounded up to a power of two
  int width;           // how many an expert block holds
};
inline constexpr std::int64_t most_planned_pairs = 1 << 16;  // more get the same plans

// `ids` is their type.
PlanQuestion experts_question(const PackedWeight& weight, ExpertsLoad load, const GpuOperands& operands, DType ids);
Request experts_request(const PackedWeight& weight, const GpuPlan& plan, const GpuOperands& operands, DType ids);

// For tests and benchmarks: the plans for so many pairs, best first, and a call that uses a given one.
std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t pairs, DType x, DType y);
void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options, const GpuPlan* plan);

}  // namespace bitlathe
