#include <algorithm>

#include "graph/kernels.hpp"
#include "graph/product_writer.hpp"
#include "support/text.hpp"
#include "types/dtype.hpp"

namespace bitlathe::graph {
namespace {

using Tile = ProductWriter::Tile;

constexpr std::int64_t fewest_cpu_rows = 24;
constexpr std::int64_t fewest_gpu_rows = 64;  // wgmma's
constexpr std::int64_t fewest_gpu_columns = 32;
constexpr std::int64_t most_cpu_scores = 1 << 17;  // of a block, which stay in the second-level cache

void add_grid(KernelText& kernel, std::string_view work, std::string_view functions, const Group& group) {
  kernel.add(
      text("    work = L.{}\n    with T.grid(work.blocks, threads=work.threads) as block:\n"
           "        work.run(block, {}result, store, T.{})\n",
           work, functions, name_of(group.result->storage)));
}

}  // namespace

KernelText product_kernel(Graph& graph, const Group& group, const Settings& settings) {
  KernelText kernel;
  ProductWriter writer(graph, kernel, *group.product, settings);
  Tile tile = writer.largest_tile();
  if (writer.is_on_cpu()) {
    writer.shrink(tile, &Tile::breadth, writer.panel_width());
    writer.shrink(tile, &Tile::height, fewest_cpu_rows);
  } else {
    writer.shrink(tile, &Tile::height, fewest_gpu_rows);
    writer.shrink(tile, &Tile::breadth, fewest_gpu_columns);
  }
  kernel.library = writer.is_on_cpu() ? "cpu_product" : "gpu_product";
  writer.define_ending(group);
  add_grid(kernel, text("Product({})", writer.arguments(tile)), "", group);
  return kernel;
}

KernelText chain_kernel(Graph& graph, const Group& group, const Settings& settings) {
  const Chain& chain = *group.chain;
  KernelText kernel;
  ProductWriter first(graph, kernel, chain.first, settings, "first_");
  ProductWriter second(graph, kernel, *group.product, settings);
  const std::int64_t span = rounded(count_of(chain.first.columns));
  Tile first_tile = first.largest_tile();
  Tile tile = second.largest_tile();
  if (second.is_on_cpu()) {
    tile.height = std::min(tile.height, most_cpu_scores / span);
    second.shrink(tile, &Tile::height, fewest_cpu_rows);
  } else {
    tile = {std::min(tile.height, fewest_gpu_rows), std::max(tile.breadth, rounded(count_of(group.product->columns))),
            first_tile.breadth};
  }
  first_tile.height = tile.height;

  kernel.library = second.is_on_cpu() ? "cpu_chain" : "gpu_chain";
  KernelText::Parameters known{{"s", argument(0, DType::float32)}};
  first.define("score", known, chain.score);
  std::string statistics;
  for (const auto& [combine, term] : chain.statistics) {
    const std::int64_t position = std::ssize(known);
    first.define(text("term{}", position), known, term);
    statistics += text("(term{}, {}), ", position, kernel.combiner(combine, term->dtype));
    known.emplace_back(text("r{}", position), argument(position, term->dtype));
  }
  first.define("weight", known, chain.weight);
  second.define_ending(group);
  const std::string first_arguments = first.arguments(first_tile);  // both add to the text, so their order is fixed
  add_grid(kernel, text("Chain(({}), ({}), {})", first_arguments, second.arguments(tile), span),
           text("score, [{}], weight, ", statistics), group);
  return kernel;
}

}  // namespace bitlathe::graph
