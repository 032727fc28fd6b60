// The text of a product's or a chain's kernel on a CPU.
#include <algorithm>
#include <ranges>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "graph/emit/fused_product.hpp"
#include "graph/emit/kernels.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t micro_rows = 6;
constexpr std::int64_t most_cpu_rows = 96;
constexpr std::int64_t fewest_cpu_rows = 24;
constexpr std::int64_t rows_for_thread = 48;  // whose work hides the reading of all weights
constexpr std::int64_t most_cpu_columns = 256;
constexpr std::int64_t most_cpu_block_k = 512;  // lanes' worth, of which a panel and a block's rows fit the L2 cache
constexpr std::int64_t shortest_run = 4;        // of K, that is worth a loop of its own

// The columns whose accumulators are in registers at once. Fewer are slower, but may need less padding.
std::int64_t panel_width(const FusedProduct& product, const Target& target) {
  const std::int64_t lanes = std::min(target.vector_size / 4, 16);
  const Size columns = extent_of(product.column);
  const auto time_with = [&](std::int64_t vectors) {
    constexpr std::array time_of_panel{0.0, 1.7, 2.2, 3.1, 4.0};  // by its vectors: an estimate, in full-speed vectors
    return static_cast<double>(ceil_div(columns.is_fixed() ? columns.hint() : rounded(columns), vectors * lanes)) *
           time_of_panel.at(vectors);
  };
  const std::int64_t most_vectors = target.has("avx512") || target.has("neon") ? 4 : 2;
  return lanes * std::ranges::min(std::views::iota(std::int64_t{1}, most_vectors + 1), {}, time_with);
}

bool shares_rows(const FusedProduct& product, const Device::Facts& facts) {
  return may_pack(product.parts) && extent_of(product.row).most() >= rows_for_thread * facts.processors;
}

// The panels are shared evenly. Blocks are small enough for the threads to end together, unless each gathers its rows.
ProductTile cpu_tile(const FusedProduct& product, bool is_in_place, const Device::Facts& facts) {
  const std::int64_t width = panel_width(product, facts.target);
  const std::int64_t panels = ceil_div(extent_of(product.column).most(), width);
  ProductTile tile{std::min(rounded(extent_of(product.row)), most_cpu_rows), most_cpu_columns,
                   may_pack(product.parts) ? most_cpu_block_k : most_cpu_block_k / 4};
  const auto are_few = [&](std::int64_t for_each) {
    return extent_of(product.batch).most() * ceil_div(extent_of(product.row).most(), tile.block_m) *
               ceil_div(panels * width, tile.block_n) <
           for_each * facts.processors;
  };
  while (tile.block_n > width && are_few(is_in_place ? 16 : 4)) tile.block_n /= 2;
  const std::int64_t rows = extent_of(product.row).most();
  const std::int64_t down = round_up(ceil_div(rows, tile.block_m), facts.processors);
  if (shares_rows(product, facts) && extent_of(product.row).is_fixed())
    tile.block_m = round_up(ceil_div(rows, down), micro_rows);
  while (tile.block_m > fewest_cpu_rows && are_few(4)) tile.block_m /= 2;
  tile.block_n = width * ceil_div(panels, ceil_div(panels * width, std::max(tile.block_n, width)));
  return tile;
}

// The arena has slack at its end. A lane's last codes may be any, as the right operand has zeros there.
bool may_read_past(const Graph& graph, Tensor& tensor) {
  const Tensor* root = &root_of(tensor);
  return !root->is_constant && root->role != Tensor::Role::input && std::ranges::count(graph.outputs, root) == 0;
}

// For the class Product. K is cut into an outer part, and an inner one that is a run in memory. A lane holds `depth`
// codes of that.
std::string cpu_arguments(KernelText& kernel, FusedProduct product, const Device::Facts& facts) {
  const std::int64_t depth = !has_codes(product.parts) ? 1 : quad_codes(facts.target) ? 4 : 2;
  const DType left_type = depth == 1 ? DType::float32 : quad_codes(facts.target).value_or(DType::int16);
  if (depth > 1) product.dtype = depth == 4 ? DType::int8 : DType::int16;
  const Exprs& k = product.parts.k;
  const std::size_t inner_axes = fusable_suffix(*product.graph, {flattened(product.parts.a)}, k);
  const Expr inner = product.graph->fresh_axis(count_of(Exprs(k.end() - inner_axes, k.end())));
  const Expr outer = product.graph->fresh_axis(count_of(k) / extent_of(inner));
  FusedProduct in_runs = product;
  in_runs.k = outer * whole(extent_of(inner)) + inner;
  const auto function = [&](const char* name, const Expr& side, const Expr& value) -> std::string {
    kernel.define(name, {{"b", product.batch}, {"side", side}, {"o", outer}, {"k", inner}}, value);
    return name;
  };

  const Expr a = in_runs.placed(product.parts.a);
  const Expr& load = a->kind == Kind::cast && depth > 1 ? a->operands[0] : a;
  const Expr start = load->kind == Kind::load ? load->operands[0] - inner : nullptr;
  const bool is_in_place = start && !depends_on(start, inner) && load->tensor->storage == left_type &&
                           extent_of(inner).most() >= shortest_run &&
                           (surely_divides(depth, extent_of(inner)) || may_read_past(*product.graph, *load->tensor));
  const std::string left =
      is_in_place ? text("L.InPlace({}, {})", kernel.array(*load->tensor), function("left", product.row, start))
                  : text("L.Gathered({}, T.{})", function("left", product.row, a), name_of(left_type));
  const std::int64_t width = panel_width(product, facts.target);
  const ProductTile tile = cpu_tile(product, is_in_place, facts);
  const std::int64_t length = divided_up(extent_of(inner), depth).most();
  const std::string right = may_pack(product.parts)
                                ? kernel.array(product.packed(extent_of(inner), length, width, depth))
                                : function("right", product.column, in_runs.placed(product.parts.b));
  const std::int64_t stretch = ceil_div(length, ceil_div(length, tile.block_k));
  const std::int64_t together = std::clamp<std::int64_t>(tile.block_k / length, 1, extent_of(outer).most());
  return text("{}, ({}), {}, {}, {}",
              kernel.numbers(extents_of({product.batch, product.row, product.column, outer, inner})),
              tiling({tile.block_m, tile.block_n, width, stretch, together, depth}),
              spelled(shares_rows(product, facts)), left, right);
}

void finish_on_cpu(KernelText& kernel, const FusedProduct& product, const Group& group, std::string_view work,
                   std::string_view functions = {}) {
  const Expr total = argument(0, has_codes(product.parts) ? DType::int32 : DType::float32);
  kernel.define_store(product.element(), *group.result,
                      product.placed(weighted_sum(group.index, group.result->strides)));
  kernel.define_line("result", {{"b", product.batch}, {"i", product.row}}, {{"j", product.column}, {"total", total}},
                     product.placed(cast(group.body, group.result->storage)));
  kernel.add_cpu_grid(work, text("{}result, store, T.{}", functions, name_of(group.result->storage)));
}

}  // namespace

KernelText cpu_product_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const FusedProduct product(graph, *group.product, settings);
  KernelText kernel("cpu_product");
  finish_on_cpu(kernel, product, group, text("Product({})", cpu_arguments(kernel, product, settings.facts())));
  return kernel;
}

KernelText cpu_chain_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const FusedProduct first(graph, group.chain->first, settings);
  const FusedProduct second(graph, *group.product, settings);
  KernelText kernel("cpu_chain");
  const auto define = [&](const char* name, const FusedProduct& product, const Expr& side, const Expr& operand) {
    kernel.define(name, {{"b", product.batch}, {"side", side}, {"k", product.k}}, product.placed(operand));
  };
  define("query", first, first.row, first.parts.a);
  define("key", first, first.column, first.parts.b);
  define("entry", second, second.column, second.parts.b);
  const Sizes sizes = extents_of({first.batch, first.row, first.column, first.k, second.column});
  finish_on_cpu(kernel, second, group,
                text("Chain({}, ({}), {}, (query, key, entry))", kernel.numbers(sizes),
                     tiling({sizes[3].most(), sizes[4].most()}), spelled(sizes[1].least() >= 16)),
                define_weights(kernel, first, *group.chain));
  return kernel;
}

}  // namespace bitlathe::graph
