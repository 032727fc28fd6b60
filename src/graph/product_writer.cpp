#include "graph/product_writer.hpp"

#include <algorithm>

#include "graph/kernels.hpp"
#include "support/integers.hpp"
#include "support/text.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t cpu_rows = 96;
constexpr std::int64_t cpu_columns = 256;
constexpr std::int64_t cpu_depth = 256;
constexpr std::int64_t gpu_side = 128;          // of a tile of 16-bit floats
constexpr std::int64_t panel_bytes = 32 << 10;  // of b, which stay in the first-level cache with AVX-512; else half

}  // namespace

ProductWriter::ProductWriter(Graph& graph, KernelText& kernel, Product product, const Settings& settings,
                             std::string prefix)
    : graph_(&graph),
      kernel_(&kernel),
      product_(std::move(product)),
      facts_(&settings.device->facts),
      prefix_(std::move(prefix)),
      dtype_(is_narrow_float(product_.dtype) ? product_.dtype : settings.floats),
      a_(flattened(product_.a)) {
  std::ranges::stable_sort(product_.depth, std::greater(), std::bind_front(step_in_memory, a_));
  split_depth(fusable_suffix(graph, {a_}, product_.depth));
  if (!is_on_cpu() && extent_of(inner_) % 16 != 0) split_depth(product_.depth.size());
}

ProductWriter::Tile ProductWriter::largest_tile() const {
  const std::int64_t rows = rounded(extent_of(row_));
  const std::int64_t columns = rounded(extent_of(column_));
  if (is_on_cpu()) {
    const std::int64_t width = panel_width();
    return {std::min(rows, cpu_rows), std::clamp(columns, width, cpu_columns),
            std::min<std::int64_t>(panel_bytes / (facts_->target.has("avx512") ? 4 : 8) / width, cpu_depth)};
  }
  const std::int64_t side = dtype_ == DType::float32 ? gpu_side / 2 : gpu_side;
  const std::int64_t run = extent_of(outer_) > 1 ? extent_of(inner_) & -extent_of(inner_) : rounded(extent_of(inner_));
  return {std::clamp<std::int64_t>(rows, 16, side), std::clamp<std::int64_t>(columns, 16, side),
          std::clamp<std::int64_t>(run, 16, side / 2)};
}

bool ProductWriter::leaves_few_blocks(const Tile& tile) const {
  const std::int64_t blocks = rounded(extent_of(batch_)) * ceil_div(rounded(extent_of(row_)), tile.height) *
                              ceil_div(rounded(extent_of(column_)), tile.breadth);
  return blocks < (is_on_cpu() ? 4 : 1) * facts_->processors;
}

void ProductWriter::shrink(Tile& tile, std::int64_t Tile::* side, std::int64_t least) const {
  while (leaves_few_blocks(tile) && tile.*side > least) tile.*side /= 2;
}

std::string ProductWriter::arguments(const Tile& tile) {
  const std::string rest = is_on_cpu() ? for_cpu(tile) : for_gpu(tile);
  return text("{}, {}", kernel_->numbers(extents_of({batch_, row_, column_, outer_, inner_})), rest);
}

void ProductWriter::define(std::string_view name, const KernelText::Parameters& more, const Expr& value) {
  KernelText::Parameters parameters{{"b", batch_}, {"i", row_}, {"j", column_}};
  parameters.insert(parameters.end(), more.begin(), more.end());
  kernel_->define(name, parameters, placed(flattened(value)));
}

void ProductWriter::define_ending(const Group& group) {
  kernel_->define_store({{"b", batch_}, {"i", row_}, {"j", column_}}, *group.result,
                        placed(weighted_sum(group.index, group.result->strides)));
  define("result", {{"total", argument(0, DType::float32)}}, cast(group.body, group.result->storage));
}

void ProductWriter::split_depth(std::size_t inner_axes) {
  const std::int64_t run = count_of({product_.depth.end() - inner_axes, product_.depth.end()});
  outer_ = graph_->fresh_axis(count_of(product_.depth) / run);
  inner_ = graph_->fresh_axis(run);
}

Expr ProductWriter::at(const Expr& expr, const Expr& batch, const Expr& row, const Expr& column, const Expr& k) const {
  const Product& p = product_;
  return substitute(expr, p.batch + p.rows + p.columns + p.depth,
                    digits(batch, extents_of(p.batch)) + digits(row, extents_of(p.rows)) +
                        digits(column, extents_of(p.columns)) + digits(k, extents_of(p.depth)));
}

Expr ProductWriter::placed(const Expr& expr) const {
  return at(expr, batch_, row_, column_, outer_ * whole(extent_of(inner_)) + inner_);
}

std::int64_t ProductWriter::panel_width() const {
  const Target& target = facts_->target;
  const std::int64_t lanes = std::min(target.vector_size / 4, 16);
  return std::clamp(rounded(extent_of(column_)), lanes, (target.has("avx512") || target.has("neon") ? 4 : 2) * lanes);
}

bool ProductWriter::may_pack() const {
  return product_.b->is_constant && find_all(product_.b, Kind::dequantize).empty();
}

// [batch, panels, depth, width], with zeros past the last column.
Tensor& ProductWriter::packed(std::int64_t width) {
  const std::int64_t columns = extent_of(column_);
  const Shape shape{extent_of(batch_), ceil_div(columns, width), count_of(product_.depth), width};
  Tensor& panels = graph_->compute(dtype_, shape, [&](const Exprs& index) {
    const Expr column = index[1] * whole(width) + index[3];
    return select(inside(column, columns), at(product_.b, index[0], row_, clamped(column, columns), index[2]),
                  number(0, DType::float32));
  });
  std::tie(panels.order, panels.strides, panels.storage) =
      std::tuple(std::vector{0, 1, 2, 3}, row_major_strides(shape), dtype_);
  return panels;
}

// An operand that is an argument comes from the kernel itself.
std::string ProductWriter::function(std::string_view name, const Expr& side, const Expr& operand) {
  if (operand->kind == Kind::argument) return "None";
  std::string own = text("{}{}", prefix_, name);
  kernel_->define(own, {{"b", batch_}, {"side", side}, {"o", outer_}, {"k", inner_}}, placed(operand));
  return own;
}

// An array [batch axes..., first, second], if the operand is a plain load that is linear in those.
std::optional<std::string> ProductWriter::matrix(const Expr& operand, const Exprs& first, const Exprs& second) {
  if (operand->kind != Kind::load || product_.batch.size() > 2) return std::nullopt;
  const Exprs axes = product_.batch + Exprs{graph_->fresh_axis(count_of(first)), graph_->fresh_axis(count_of(second))};
  std::optional<Shape> strides =
      linear_in(fused(fused(operand->operands[0], first, axes.end()[-2]), second, axes.back()), axes);
  if (!strides) return std::nullopt;
  return kernel_->array({operand->tensor, extents_of(axes), {strides->begin(), strides->end() - 1}, strides->back()});
}

std::string ProductWriter::for_cpu(const Tile& tile) {
  const std::int64_t width = panel_width();
  const std::int64_t together = std::clamp<std::int64_t>(tile.step / extent_of(inner_), 1, extent_of(outer_));
  const std::string left = function("left", row_, a_);
  std::string right;
  if (may_pack()) {
    Tensor& panels = packed(width);
    right = kernel_->array({&panels, {panels.count()}, {1}});
  } else {
    right = function("right", column_, flattened(product_.b));
  }
  return text("({}, {}, {}, {}, {}), {}, {}", tile.height, tile.breadth, width, tile.step, together, left, right);
}

std::string ProductWriter::for_gpu(const Tile& tile) {
  const Product& p = product_;
  std::optional<std::string> left = matrix(a_, p.rows, p.depth);
  if (!left) left = function("left", row_, a_);
  bool k_is_last = true;
  std::optional<std::string> right;
  if (may_pack()) {
    Tensor& rows = packed(1);  // a panel of one column is a row along the depth
    const Shape shape = extents_of(p.batch + Exprs{column_, graph_->fresh_axis(count_of(p.depth))});
    right = kernel_->array({&rows, shape, row_major_strides(shape)});
  } else {
    const Expr b = flattened(p.b);
    k_is_last = step_in_memory(b, p.depth.back()) <= step_in_memory(b, p.columns.back());
    right = k_is_last ? matrix(b, p.columns, p.depth) : matrix(b, p.depth, p.columns);
    if (!right) right = function("right", column_, b);
  }
  return text("({}, {}, {}), T.{}, {}, {}, {}", tile.height, tile.breadth, tile.step, name_of(dtype_), *left, *right,
              k_is_last ? "True" : "False");
}

}  // namespace bitlathe::graph
