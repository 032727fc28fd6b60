// From a model's graph to its kernels. plan.cpp runs these in this order.
#pragma once

#include "base/types/dtype.hpp"
#include "graph/group.hpp"
#include "ops/matmul/bundled_plans.hpp"

namespace bitlathe::graph {

struct Settings {
  Device* device = nullptr;                 // null while a bundle is made: plans then only list their launches
  std::optional<std::string> weights = {};  // the format that constant matrices are rounded to
  DType floats = DType::float32;            // what float32 is multiplied as, and stored as around products
  const Target* bundled = nullptr;  // kernels are planned for this, with no regard to the device, as a bundle's were
  PlanChooser choose = {};          // for the library's matmuls

  [[nodiscard]] bool is_for_cpu() const { return facts().target.family == Family::cpu; }
  [[nodiscard]] const Device::Facts& facts() const {
    return bundled != nullptr ? usual_facts(*bundled) : device->facts;
  }
};

// The type of the left operand's codes, where they are multiplied by signed bytes. Other targets widen both.
inline std::optional<DType> quad_codes(const Target& target) {
  if (target.has("avx512") || target.has("avxvnni")) return DType::uint8;
  return target.has("neon") || target.family != Family::cpu ? std::optional(DType::int8) : std::nullopt;
}

// The blocks of a cluster, which can share a product's K.
inline std::int64_t most_split_on(const Target& target) { return target.has("sm_90") ? 8 : 1; }

inline DType operand_type(const Product& product, const Settings& settings) {
  return is_narrow_float(product.dtype) || has_codes(product) ? product.dtype : settings.floats;
}

using RoundedMatrices = std::map<std::string, RoundedMatrix>;  // by the names of the constants that they were

// A product with a low-bit matrix goes to the library's matmul, which chooses where to dequantize.
void choose_library(Graph& graph, const Settings& settings, RoundedMatrices& rounded);

// A product of two dequantized operands becomes one of their codes, and the zero points' share.
void multiply_codes(Graph& graph, const Settings& settings);

// On a CPU, a convolution reads a padded copy of its input, or goes by Winograd's algorithm along one axis. On a GPU,
// one of a model's input reads a copy whose runs can be fetched whole.
void prepare_convolutions(Graph& graph, const Settings& settings);

// Puts a tensor's expression in the place of its loads wherever that adds little work. Leaves only the tensors that are
// stored or are constants.
void fuse(Graph& graph);

// A tensor that is a bias, an activation, a gate and a residual on the library's products, or some of those, becomes
// one matmul with that epilogue.
void fuse_epilogues(Graph& graph, const Settings& settings);

// On a GPU, products of one operand with constant matrices become one, if only products read their results.
void merge_projections(Graph& graph, const Settings& settings);

void remove_unused(Graph& graph);

// The parts of a concatenation are written straight into it.
void place_parts(Graph& graph);

// A constant factor on each column of a product, as of a batch normalization, goes into its constant operand.
void fold_factors(Group& group, const Settings& settings);

// Decides which float32 tensors are stored as `settings.floats`.
void choose_storage(Graph& graph, const std::vector<Group>& groups, const Settings& settings);

// Each kernel asks for an order of the axes of what it reads and writes. The weightiest request wins, and the others
// use the strides that they get. Sets each tensor's strides.
void propagate_layouts(Graph& graph, std::vector<Group>& groups);

// A reduction for each row gets a kernel of its own where the rows have come to lie side by side in memory, or are too
// few for a GPU.
void split_statistics(Graph& graph, std::vector<Group>& groups, const Settings& settings);

// On a GPU, a long reduction with few results is taken in parts, and another kernel combines those.
void split_reductions(Graph& graph, std::vector<Group>& groups, const Settings& settings);

// In a kernel that works on codes, the scales of a requantization are multiplied out, and constants become tables.
void fold_scales(Graph& graph, std::vector<Group>& groups);

// Two products become one kernel where each row of the second's left operand follows from a row of the first's result.
void chain_products(Graph& graph, std::vector<Group>& groups, const Settings& settings);

}  // namespace bitlathe::graph
