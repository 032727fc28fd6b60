#pragma once

#include <optional>
#include <span>

#include "bitlathe/matmul.hpp"
#include "ops/matmul/bundled_plans.hpp"
#include "ops/matmul/epilogue.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

// A matmul whose arguments have been checked, and that has something to do.
struct MatmulCall {
  const PackedWeight* weight;
  std::vector<ArrayView> xs;               // the rows of x, in matrices
  std::vector<Epilogue> epilogues;         // for the same rows, in as many parts as y needs
  std::optional<ArrayView> x_scales = {};  // [tokens], of an x that has 8 bits already
  std::optional<Activations> activations = {};
  bool batch_invariant = false;
  bool overlapping = false;  // y may overwrite x
  std::int64_t expert = 0;   // of a stack, but not on CUDA
  PlanChooser choose = {};   // in place of `plan_at_hand`
  bool in_precision_of_x = false;

  [[nodiscard]] std::int64_t tokens() const { return std::ssize(xs) * xs[0].shape[0]; }
};

// The array, checked to be floats on the weight's device. `others` are the types that a GPU takes beside the usual
// three.
ArrayView operand(std::string_view name, const ArrayView& given, const Device::Facts& device,
                  std::span<const DType> others = {});

ArrayView checked_indices(std::string_view name, const ArrayView& given, const Device::Facts& device);

// What users write for MatmulOptions::activations.
Activations activations_named(std::string_view name);

DType result_dtype(DType x, const Scheme& scheme, bool has_epilogue);

// What only the library itself asks of a matmul.
struct InnerOptions {
  PlanChooser choose = {};         // for tests and benchmarks, and for bundles
  FoldedNorm norm = {};            // then x and out are matrices
  bool in_precision_of_x = false;  // weights and scales may be rounded to x's type, whatever the result's is
};

// Checks the arguments.
LaunchList matmul_launches(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options,
                           const InnerOptions& inner = {});

// By whichever of the next three suits the weight's device.
void add_matmul(LaunchList& list, const MatmulCall& call);
void add_gpu_matmul(LaunchList& list, const MatmulCall& call);
void add_cpu_matmul(LaunchList& list, const MatmulCall& call);
void add_portable_matmul(LaunchList& list, const MatmulCall& call);

void dense_matmul_on_cpu(const ArrayView& x, const ArrayView& w, const ArrayView& y);  // y = x @ w.T, all float32

// For tests and benchmarks: the plans that a GPU weight can run, best first, and a matmul that uses a given one.
std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant,
                               bool requantized = false);
void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options,
            const GpuPlan* plan);

}  // namespace bitlathe
