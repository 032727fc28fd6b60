// The text of a product's or a chain's kernel on a GPU.
#include <algorithm>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/gpu_operands.hpp"
#include "graph/emit/gpu_tiles.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {
namespace {

bool has_neighbouring_sides(const Expr& operand, const Exprs& sides, const Exprs& k) {
  const Expr value = flattened(operand);
  return !sides.empty() && !k.empty() &&
         (extent_of(k.back()).most() < Runs::usual_width ||
          step_in_memory(value, sides.back()) < step_in_memory(value, k.back()));
}

GpuOperand left_of(const FusedProduct& p) {
  return {p.placed(p.parts.a),
          p.batch,
          p.row,
          p.k,
          p.dtype,
          false,
          has_neighbouring_sides(p.parts.a, p.parts.rows, p.parts.k)};
}

// A panel of one column is a row along K, which is padded to whole runs.
GpuOperand right_of(const FusedProduct& p) {
  if (!may_pack(p.parts)) {
    return {p.placed(p.parts.b),
            p.batch,
            p.column,
            p.k,
            p.dtype,
            !has_codes(p.parts),
            has_neighbouring_sides(p.parts.b, p.parts.columns, p.parts.k)};
  }
  const Exprs index{p.batch, p.column,
                    p.graph->fresh_axis(round_up(extent_of(p.k).hint(), has_codes(p.parts) ? 16 : Runs::usual_width))};
  const Expr value = make({.kind = Kind::load,
                           .dtype = value_type(p.dtype),
                           .operands = {flat(index, extents_of(index))},
                           .tensor = &p.packed(extent_of(p.k), extent_of(index[2]).hint(), 1)});
  return {value, p.batch, p.column, index[2], p.dtype, false, false};
}

// For the class Factors.
std::string gpu_arguments(KernelText& kernel, const FusedProduct& product, const ProductTile& tile,
                          const std::string& prefix = {}) {
  const std::string left = left_of(product).write(kernel, prefix + "left");
  const std::string right = right_of(product).write(kernel, prefix + "right");
  return text("({}, ({}), T.{}, {}, {})",
              kernel.numbers(extents_of({product.batch, product.row, product.column, product.k})),
              tiling({tile.block_m, tile.block_n, tile.block_k}), name_of(product.dtype), left, right);
}

void finish_on_gpu(KernelText& kernel, const FusedProduct& product, const Group& group, std::string_view work,
                   const GpuTiling& plan, std::string_view functions = {}) {
  const Runs runs(product.column);
  const KernelText::Parameters parameters{{"b", product.batch}, {"i", product.row}, {"j", runs.run()}};
  kernel.define_run_store(parameters, runs, *group.result,
                          product.placed(weighted_sum(group.index, group.result->strides)));
  kernel.define_run("result", parameters, runs,
                    {{"total", argument(0, has_codes(product.parts) ? DType::int32 : DType::float32)}},
                    product.placed(group.body));
  kernel.add_gpu_grid(work, text("{}{}, result, store", functions, runs.width()),
                      {most_blocks(product, plan), plan.threads, plan.cluster, plan.resident});
}

}  // namespace

KernelText gpu_product_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const FusedProduct product(graph, *group.product, settings);
  const GpuTiling plan = tile_product(product, left_of(product).is_copied(), settings.facts());
  KernelText kernel("gpu_product");
  const std::string factors = gpu_arguments(kernel, product, plan.tile);
  finish_on_gpu(kernel, product, group, text("Product({}, {})", factors, tiling({plan.stages, plan.cluster})), plan);
  return kernel;
}

KernelText gpu_chain_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const FusedProduct first(graph, group.chain->first, settings);
  const FusedProduct second(graph, *group.product, settings);
  const GpuTiling plan = tile_chain(first, second, settings.facts());
  KernelText kernel("gpu_chain");
  const std::string functions = define_weights(kernel, first, *group.chain);
  const std::string before =
      gpu_arguments(kernel, first, {plan.tile.block_m, plan.tile.block_k, whole_side(first.k)}, "first_");
  const std::string after = gpu_arguments(kernel, second, plan.tile);
  finish_on_gpu(kernel, second, group, text("Chain({}, {}, {})", before, after, tiling({plan.cluster})), plan,
                functions);
  return kernel;
}

}  // namespace bitlathe::graph
