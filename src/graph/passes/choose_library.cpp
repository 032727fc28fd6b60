#include <algorithm>
#include <numeric>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "base/types/format.hpp"
#include "graph/fold.hpp"
#include "graph/passes/passes.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t smallest_group = 16;
constexpr std::int64_t fewest_rows = 16;  // of a matrix that is worth rounding
constexpr std::int64_t fewest_columns = 64;
// More rows than this for each column are a vocabulary's, whose errors no later layer averages out.
constexpr std::int64_t vocabulary_ratio = 16;

// For how many steps of the axis the expression stays the same: 0 if for all.
std::int64_t period_along(const Expr& expr, const Expr& axis) {
  if (!depends_on(expr, axis)) return 0;
  if (expr->kind == Kind::quotient && same(expr->operands[0], axis)) return expr->first();
  std::int64_t period = expr->kind == Kind::axis ? 1 : 0;
  for (const Expr& operand : expr->operands) period = std::gcd(period, period_along(operand, axis));
  return period;
}

// `values` is over the axes of [N, K].
void pack_from_codes(Tensor& weight, const Expr& values) {
  const Sizes shape = weight.shape;
  const Exprs axes = axes_of(shape);
  const Expr& zero = values->operands[1];
  const Expr& scale = values->operands[2];
  const std::int64_t period = std::gcd(period_along(zero, axes[1]), period_along(scale, axes[1]));
  if (period != 0 && period < smallest_group) return;
  const Expr& code = values->operands[0];
  const std::int64_t bits = values->first();
  const std::string format = text("{}int{}", is_signed_integer(code->dtype) ? "" : "u", bits);
  weight.name = text("{} in groups of {}", format, period);
  weight.pack = [=] {
    const Sizes groups{shape[0], period != 0 ? divided_up(shape[1], period) : 1};
    const auto table = [&](const Expr& expr, DType dtype) {
      return fold(substitute(expr, {axes[1]}, {axes_of(groups)[1] * whole(period)}), groups, dtype);
    };
    const Array codes = fold(cast(code, DType::uint8) & number((1 << bits) - 1, DType::uint8), shape, DType::uint8);
    const Array scales = table(scale, static_cast<DType>(values->numbers[1].hint()));
    const Array zeros = table(zero, DType::float32);
    return Weight::from_codes(codes.view, format,
                              {.scales = scales.view,
                               .zeros = known_number(zero) != 0 ? std::optional(zeros.view) : std::nullopt,
                               .group_size = period != 0 ? std::optional(period) : std::nullopt});
  };
}

// If the values are all of a named constant, in its order or transposed, a saved model can hold the weight instead.
std::function<Weight(const Weight&)> notes_of(const Expr& values, const Sizes& shape, RoundedMatrices& rounded) {
  const Tensor* source = values->kind == Kind::load ? values->tensor : nullptr;
  if (source == nullptr || source->role != Tensor::Role::given || source->count() != count_of(shape))
    return std::identity();
  const std::optional<Sizes> steps = linear_in(flat(values->operands, source->shape), axes_of(shape));
  const bool is_transposed = steps == Sizes{1, shape[0], 0};
  if (!is_transposed && steps != Sizes{shape[1], 1, 0}) return std::identity();
  return [&rounded, name = source->name, is_transposed](const Weight& weight) {
    return rounded.insert_or_assign(name, RoundedMatrix{weight, is_transposed}).first->second.weight;
  };
}

Tensor* weight_for(Graph& graph, const Product& product, const Settings& settings, RoundedMatrices& rounded) {
  const Sizes shape{count_of(product.columns), count_of(product.k)};
  if (!are_fixed(shape)) return nullptr;
  const Exprs axes = axes_of(shape);
  const Expr values = substitute(product.b, product.columns + product.k,
                                 digits(axes[0], extents_of(product.columns)) + digits(axes[1], extents_of(product.k)));
  if (!values->is_constant) {
    const bool is_weight = values->kind == Kind::load && values->tensor->role == Tensor::Role::weight;
    return is_weight && values->tensor->shape == shape && std::ranges::equal(values->operands, axes, same)
               ? values->tensor
               : nullptr;
  }
  Tensor weight{.role = Tensor::Role::weight, .shape = shape, .is_constant = true};
  const Tensor* whole = copied_source(values, shape);
  if (values->kind == Kind::dequantize) {
    pack_from_codes(weight, values);
  } else if (whole != nullptr && whole->rounded) {
    weight.name = whole->rounded->weight.dtype();
    weight.pack = [rounded = whole->rounded->weight] { return rounded; };
  } else if (settings.weights && shape[0] >= fewest_rows && shape[1] >= fewest_columns) {
    const bool needs_more = shape[0] > vocabulary_ratio * shape[1] && format_named(*settings.weights).bits < 8;
    weight.name = needs_more ? "int8" : *settings.weights;
    weight.pack = [=, format = weight.name, note = notes_of(values, shape, rounded)] {
      return note(quantize(fold(values, shape, DType::float32).view, format, usual_group_size, nullptr, true));
    };
  }
  weight.key = key_of(text("weight {} {} {}", bracketed(shape), values->key.first, values->key.second));
  return weight.pack ? &graph.add(weight) : nullptr;
}

// The library wants a matrix, which for a convolution would be a buffer of patches.
bool repeats_elements(const Product& product) {
  const Exprs loads = find_all(product.a, Kind::load);
  const auto overlaps = [&](const Expr& position) {
    const auto has = [&](const Expr& axis) { return depends_on(position, axis); };
    return std::ranges::any_of(product.rows, has) && std::ranges::any_of(product.k, has);
  };
  return std::ranges::any_of(loads, [&](const Expr& one) { return std::ranges::any_of(one->operands, overlaps); });
}

}  // namespace

void choose_library(Graph& graph, const Settings& settings, RoundedMatrices& rounded) {
  for (Tensor* tensor : std::exchange(graph.tensors, {})) {
    const bool is_candidate = tensor->body && tensor->body->kind == Kind::reduce && !tensor->is_constant;
    const Group group = is_candidate ? classify(graph, *tensor, tensor->body) : Group{};
    const std::optional<Product>& product = group.product;
    Tensor* weight = product && !has_codes(*product) && product->batch.empty() && !repeats_elements(*product)
                         ? weight_for(graph, *product, settings, rounded)
                         : nullptr;
    if (weight != nullptr) {
      const Sizes shape{count_of(product->rows), count_of(product->k)};
      const Exprs axes = axes_of(shape);
      const Expr rows =
          substitute(product->a, product->rows + product->k,
                     digits(axes[0], extents_of(product->rows)) + digits(axes[1], extents_of(product->k)));
      Tensor& x = graph.add({.dtype = product->dtype, .shape = shape, .body = rows, .is_stored = true});
      Tensor& y = graph.add({.role = Tensor::Role::product,
                             .dtype = product->dtype,
                             .shape = {shape[0], weight->shape[0]},
                             .name = tensor->name,
                             .parts = {&x, weight},
                             .operators = std::exchange(tensor->operators, {})});
      // Splitting kept the loops in order, so they are the digits of the tensor's own row-major position.
      const Expr element =
          y({flat(product->rows, extents_of(product->rows)), flat(product->columns, extents_of(product->columns))});
      tensor->body = fused(element, group.loops, flat(axes_of(tensor->shape), tensor->shape));
    }
    graph.tensors.push_back(tensor);
  }
}

}  // namespace bitlathe::graph
