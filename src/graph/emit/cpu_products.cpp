// The text of a product's or a chain's kernel on a CPU.
#include <algorithm>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/fused_product.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t most_cpu_rows = 96;
constexpr std::int64_t fewest_cpu_rows = 24;
constexpr std::int64_t most_cpu_columns = 256;
constexpr std::int64_t most_cpu_block_k = 256;
constexpr std::int64_t most_cpu_scores = 1 << 17;  // of a block, which stay in the second-level cache
constexpr std::int64_t panel_bytes = 32 << 10;     // of b, which stay in the first-level cache with AVX-512; else half

// The columns whose accumulators are in registers at once.
std::int64_t panel_width(const FusedProduct& product, const Target& target) {
  const std::int64_t lanes = std::min(target.vector_size / 4, 16);
  return std::clamp(rounded(extent_of(product.column)), lanes,
                    (target.has("avx512") || target.has("neon") ? 4 : 2) * lanes);
}

ProductTile largest_cpu_tile(const FusedProduct& product, const Target& target) {
  const std::int64_t width = panel_width(product, target);
  return {std::min(rounded(extent_of(product.row)), most_cpu_rows),
          std::clamp(rounded(extent_of(product.column)), width, most_cpu_columns),
          std::min(panel_bytes / (target.has("avx512") ? 4 : 8) / width, most_cpu_block_k)};
}

bool leaves_few_blocks(const FusedProduct& product, const ProductTile& tile, const Device::Facts& facts) {
  return rounded(extent_of(product.batch)) * ceil_div(rounded(extent_of(product.row)), tile.block_m) *
             ceil_div(rounded(extent_of(product.column)), tile.block_n) <
         std::int64_t{4} * facts.processors;
}

// For the class Product. K is cut into an outer part, and an inner one that is a run in memory.
std::string cpu_arguments(KernelText& kernel, const FusedProduct& product, const ProductTile& tile,
                          const Target& target, std::string_view prefix = {}) {
  const Exprs& k = product.parts.k;
  const std::size_t inner_axes = fusable_suffix(*product.graph, {flattened(product.parts.a)}, k);
  const Expr inner = product.graph->fresh_axis(count_of(Exprs(k.end() - inner_axes, k.end())));
  const Expr outer = product.graph->fresh_axis(count_of(k) / extent_of(inner));
  const auto function = [&](std::string_view name, const Expr& side, const Expr& operand) -> std::string {
    if (operand->kind == Kind::argument) return "None";  // the kernel makes it
    FusedProduct in_runs = product;
    in_runs.k = outer * whole(extent_of(inner)) + inner;
    std::string symbol = text("{}{}", prefix, name);
    kernel.define(symbol, {{"b", product.batch}, {"side", side}, {"o", outer}, {"k", inner}}, in_runs.placed(operand));
    return symbol;
  };
  const std::int64_t width = panel_width(product, target);
  const std::int64_t together =
      std::clamp<std::int64_t>(tile.block_k / extent_of(inner).most(), 1, extent_of(outer).most());
  const std::string left = function("left", product.row, product.parts.a);
  const std::string right = product.may_pack() ? kernel.array(product.packed(extent_of(product.k).hint(), width))
                                               : function("right", product.column, product.parts.b);
  return text("{}, ({}), {}, {}",
              kernel.numbers(extents_of({product.batch, product.row, product.column, outer, inner})),
              tiling({tile.block_m, tile.block_n, width, tile.block_k, together}), left, right);
}

void finish_on_cpu(KernelText& kernel, const FusedProduct& product, const Group& group, std::string_view work,
                   std::string_view functions = {}) {
  kernel.define_store(product.element(), *group.result,
                      product.placed(weighted_sum(group.index, group.result->strides)));
  kernel.define("result", product.element({{"total", argument(0, DType::float32)}}),
                product.placed(cast(group.body, group.result->storage)));
  kernel.add_cpu_grid(work, text("{}result, store, T.{}", functions, name_of(group.result->storage)));
}

}  // namespace

KernelText cpu_product_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const Device::Facts& facts = settings.facts();
  const FusedProduct product(graph, *group.product, settings);
  ProductTile tile = largest_cpu_tile(product, facts.target);
  while (leaves_few_blocks(product, tile, facts) && tile.block_n > panel_width(product, facts.target))
    tile.block_n /= 2;
  while (leaves_few_blocks(product, tile, facts) && tile.block_m > fewest_cpu_rows) tile.block_m /= 2;
  KernelText kernel("cpu_product");
  finish_on_cpu(kernel, product, group, text("Product({})", cpu_arguments(kernel, product, tile, facts.target)));
  return kernel;
}

KernelText cpu_chain_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const Device::Facts& facts = settings.facts();
  const FusedProduct first(graph, group.chain->first, settings);
  const FusedProduct second(graph, *group.product, settings);
  const std::int64_t span = rounded(extent_of(first.column));
  ProductTile tile = largest_cpu_tile(second, facts.target);
  tile.block_m = std::min(tile.block_m, most_cpu_scores / span);
  while (leaves_few_blocks(second, tile, facts) && tile.block_m > fewest_cpu_rows) tile.block_m /= 2;
  ProductTile first_tile = largest_cpu_tile(first, facts.target);
  first_tile.block_m = tile.block_m;

  KernelText kernel("cpu_chain");
  const std::string functions = define_weights(kernel, first, *group.chain);
  const std::string before = cpu_arguments(kernel, first, first_tile, facts.target, "first_");
  const std::string after = cpu_arguments(kernel, second, tile, facts.target);
  finish_on_cpu(kernel, second, group, text("Chain(({}), ({}), {})", before, after, tiling({span})), functions);
  return kernel;
}

}  // namespace bitlathe::graph
