#pragma once

#include <optional>
#include <span>

#include "bitlathe/matmul.hpp"
#include "ops/matmul/gpu_plan.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

// A matmul whose arguments have been checked, and that has something to do.
struct MatmulCall {
  std::span<const ArrayView> xs;  // the rows of x, in matrices
  std::span<const ArrayView> ys;  // likewise
  std::int64_t tokens;
  const PackedWeight* weight;
  std::optional<ArrayView> bias;
  std::optional<ArrayView> x_scales;  // [tokens]
  const MatmulOptions* options;
  bool overlapping;         // y may overwrite x
  std::int64_t expert = 0;  // of a stack, but not on CUDA
};

// The array, checked to be floats on the weight's device. `others` are the types that a GPU takes beside the usual
// three.
ArrayView operand(std::string_view name, const ArrayView& given, const Device& device,
                  std::span<const DType> others = {});

// What users write for MatmulOptions::activations.
Activations activations_named(std::string_view name);

DType result_dtype(DType x, const Scheme& scheme, bool scaled_or_biased);

// On whichever of the next three suits the weight's device.
void run_matmul(const MatmulCall& call, const GpuPlan* plan = nullptr);
void matmul_portably(const MatmulCall& call);
void matmul_on_cpu(const MatmulCall& call);
void narrow_on_cpu(const PackedWeight& weight, const ArrayView& sums, const ArrayView& y);  // float32 to y's type
void dense_matmul_on_cpu(const ArrayView& x, const ArrayView& w, const ArrayView& y);       // y = x @ w.T, all float32
void matmul_on_gpu(const MatmulCall& call, const GpuPlan* plan);

// For tests and benchmarks: the plans that a GPU weight can run, best first, and a matmul that uses a given one.
std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant);
void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options,
            const GpuPlan* plan);

}  // namespace bitlathe
