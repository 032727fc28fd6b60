#include <algorithm>
#include <bit>

#include "graph/kernels.hpp"
#include "support/integers.hpp"
#include "support/text.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t cpu_rows = 96;
constexpr std::int64_t cpu_columns = 256;
constexpr std::int64_t panel_bytes = 32 << 10;  // of b, which stay in the first-level cache with AVX-512; else half

// Tiles follow from these, so that sizes which round alike share a kernel.
std::int64_t rounded(std::int64_t size) { return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(size)); }

class Writer {
 public:
  Writer(Graph& graph, const Group& group, const Settings& settings)
      : graph_(&graph),
        group_(&group),
        product_(*group.product),
        facts_(&settings.device->facts),
        dtype_(is_narrow_float(product_.dtype) ? product_.dtype : settings.floats),
        a_(flattened(product_.a)) {
    std::ranges::stable_sort(product_.depth, std::greater(), std::bind_front(step_in_memory, a_));
    split_depth(fusable_suffix(graph, {a_}, product_.depth));
  }

  KernelText write() {
    const std::string rest = facts_->target.family == Family::cpu ? for_cpu() : for_gpu();
    const KernelText::Parameters element{{"b", batch_}, {"i", row_}, {"j", column_}};
    kernel_.define_store(element, *group_->result, placed(weighted_sum(group_->index, group_->result->strides)));
    KernelText::Parameters with_sum = element;
    with_sum.emplace_back("total", argument(0, DType::float32));
    kernel_.define("result", with_sum, placed(flattened(cast(group_->body, group_->result->storage))));
    kernel_.add(text("    product = L.Product({}, {})\n",
                     kernel_.numbers(extents_of({batch_, row_, column_, outer_, inner_})), rest));
    kernel_.add(
        text("    with T.grid(product.blocks, threads=product.threads) as block:\n        product.run(block, result, "
             "store, T.{})\n",
             name_of(group_->result->storage)));
    return std::move(kernel_);
  }

 private:
  // The inner part of the depth is a run in memory.
  void split_depth(std::size_t inner_axes) {
    const std::int64_t run = count_of({product_.depth.end() - inner_axes, product_.depth.end()});
    outer_ = graph_->fresh_axis(count_of(product_.depth) / run);
    inner_ = graph_->fresh_axis(run);
  }

  [[nodiscard]] Expr at(const Expr& expr, const Expr& batch, const Expr& row, const Expr& column, const Expr& k) const {
    const Product& p = product_;
    return substitute(expr, p.batch + p.rows + p.columns + p.depth,
                      digits(batch, extents_of(p.batch)) + digits(row, extents_of(p.rows)) +
                          digits(column, extents_of(p.columns)) + digits(k, extents_of(p.depth)));
  }

  [[nodiscard]] Expr placed(const Expr& expr) const {
    return at(expr, batch_, row_, column_, outer_ * whole(extent_of(inner_)) + inner_);
  }

  [[nodiscard]] bool may_pack() const {
    return product_.b->is_constant && find_all(product_.b, Kind::dequantize).empty();
  }

  // [batch, panels, depth, width], with zeros past the last column.
  Tensor& packed(std::int64_t width) {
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

  std::string function(const char* name, const Expr& side, const Expr& operand) {
    kernel_.define(name, {{"b", batch_}, {"side", side}, {"o", outer_}, {"k", inner_}}, placed(operand));
    return name;
  }

  std::string for_cpu() {
    const Target& target = facts_->target;
    const std::int64_t lanes = std::min(target.vector_size / 4, 16);
    const std::int64_t most_vectors = target.has("avx512") || target.has("neon") ? 4 : 2;
    const std::int64_t width = std::clamp(rounded(extent_of(column_)), lanes, most_vectors * lanes);
    const std::int64_t step = std::min<std::int64_t>(panel_bytes / (target.has("avx512") ? 4 : 8) / width, 256);
    std::int64_t height = std::min(cpu_rows, rounded(extent_of(row_)));
    std::int64_t breadth = std::clamp(rounded(extent_of(column_)), width, cpu_columns);
    const auto are_few = [&] {
      return rounded(extent_of(batch_)) * ceil_div(rounded(extent_of(row_)), height) *
                 ceil_div(rounded(extent_of(column_)), breadth) <
             4 * facts_->processors;
    };
    while (are_few() && breadth > width) breadth /= 2;
    while (are_few() && height > 24) height /= 2;
    const std::int64_t together = std::clamp<std::int64_t>(step / extent_of(inner_), 1, extent_of(outer_));

    kernel_.library = "cpu_product";
    const std::string left = function("left", row_, a_);
    std::string right;
    if (may_pack()) {
      Tensor& panels = packed(width);
      right = kernel_.array({&panels, {panels.count()}, {1}});
    } else {
      right = function("right", column_, flattened(product_.b));
    }
    return text("({}, {}, {}, {}, {}), {}, {}", height, breadth, width, step, together, left, right);
  }

  // An array [batch axes..., first, second], if the operand is a plain load that is linear in those.
  std::optional<std::string> matrix(const Expr& operand, const Exprs& first, const Exprs& second) {
    if (operand->kind != Kind::load || product_.batch.size() > 2) return std::nullopt;
    const Exprs axes =
        product_.batch + Exprs{graph_->fresh_axis(count_of(first)), graph_->fresh_axis(count_of(second))};
    std::optional<Shape> strides =
        linear_in(fused(fused(operand->operands[0], first, axes.end()[-2]), second, axes.back()), axes);
    if (!strides) return std::nullopt;
    return kernel_.array({operand->tensor, extents_of(axes), {strides->begin(), strides->end() - 1}, strides->back()});
  }

  std::string for_gpu() {
    const bool is_narrow = dtype_ != DType::float32;
    if (extent_of(inner_) % 16 != 0) split_depth(product_.depth.size());
    const std::int64_t run =
        extent_of(outer_) > 1 ? extent_of(inner_) & -extent_of(inner_) : rounded(extent_of(inner_));
    const std::int64_t step = std::clamp<std::int64_t>(run, 16, is_narrow ? 64 : 32);
    std::int64_t height = std::clamp<std::int64_t>(rounded(extent_of(row_)), 16, is_narrow ? 128 : 64);
    std::int64_t breadth = std::clamp<std::int64_t>(rounded(extent_of(column_)), 16, is_narrow ? 128 : 64);
    const auto are_few = [&] {
      return rounded(extent_of(batch_)) * ceil_div(rounded(extent_of(row_)), height) *
                 ceil_div(rounded(extent_of(column_)), breadth) <
             facts_->processors;
    };
    while (are_few() && height > 64) height /= 2;
    while (are_few() && breadth > 32) breadth /= 2;

    kernel_.library = "gpu_product";
    const Product& p = product_;
    std::optional<std::string> left = matrix(a_, p.rows, p.depth);
    if (!left) left = function("left", row_, a_);
    bool k_is_last = true;
    std::optional<std::string> right;
    if (may_pack()) {
      Tensor& rows = packed(1);
      const Shape shape = extents_of(p.batch + Exprs{column_, graph_->fresh_axis(count_of(p.depth))});
      right = kernel_.array({&rows, shape, row_major_strides(shape)});
    } else {
      const Expr b = flattened(p.b);
      k_is_last = step_in_memory(b, p.depth.back()) <= step_in_memory(b, p.columns.back());
      right = k_is_last ? matrix(b, p.columns, p.depth) : matrix(b, p.depth, p.columns);
      if (!right) right = function("right", column_, b);
    }
    return text("({}, {}, {}), T.{}, {}, {}, {}", height, breadth, step, name_of(dtype_), *left, *right,
                k_is_last ? "True" : "False");
  }

  Graph* graph_;
  const Group* group_;
  Product product_;
  const Device::Facts* facts_;
  DType dtype_;  // of the operands
  Expr a_;
  KernelText kernel_;
  Expr batch_ = graph_->fresh_axis(count_of(product_.batch));
  Expr row_ = graph_->fresh_axis(count_of(product_.rows));
  Expr column_ = graph_->fresh_axis(count_of(product_.columns));
  Expr outer_;
  Expr inner_;
};

}  // namespace

KernelText product_kernel(Graph& graph, const Group& group, const Settings& settings) {
  return Writer(graph, group, settings).write();
}

}  // namespace bitlathe::graph
