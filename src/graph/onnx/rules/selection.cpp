// The operators that sort, or whose results' size depends on values. The host runs them, between two stages.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/types/array_view.hpp"
#include "graph/fold.hpp"
#include "graph/onnx/rules/rules.hpp"
#include "graph/program.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t longest_ranked = 128;  // axis, on which each element can count those before it

using Views = std::vector<std::optional<ArrayView>>;

const ArrayView& given_at(const Views& inputs, std::size_t position) {
  if (position >= inputs.size() || !inputs[position]) throw value_error("its input {} is missing", position);
  return *inputs[position];
}

// It holds any 64-bit integer exactly.
long double element_at(const ArrayView& view, std::int64_t i) {
  if (view.dtype == DType::float32) return static_cast<const float*>(view.data)[i];
  if (view.dtype == DType::int64) return static_cast<const std::int64_t*>(view.data)[i];
  if (view.dtype == DType::uint64) return static_cast<const std::uint64_t*>(view.data)[i];
  return load_number(static_cast<const std::byte*>(view.data) + i * size_of(view.dtype), view.dtype);
}

double scalar_at(const Views& inputs, std::size_t position, double otherwise) {
  const bool is_there = position < inputs.size() && inputs[position] && bytes_of(*inputs[position]) > 0;
  return is_there ? static_cast<double>(element_at(*inputs[position], 0)) : otherwise;
}

// NaN is the largest.
bool comes_before(long double a, long double b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

Array array_from(const Shape& values, const Shape& shape) {
  Array array = host_array(DType::int64, shape);
  std::ranges::copy(values, static_cast<std::int64_t*>(array.view.data));
  return array;
}

// An array as [outer, extent, inner]. With no axis it is flat.
struct Along {
  Along(const ArrayView& given, std::optional<std::int64_t> wanted)
      : view(given),
        shape(wanted ? given.shape : Shape{element_count(given.shape)}),
        axis(axis_among(std::ssize(shape), wanted.value_or(0))) {}

  [[nodiscard]] std::int64_t place(std::int64_t line, std::int64_t position) const {
    return (line / inner * extent + position) * inner + line % inner;
  }

  [[nodiscard]] Array picked(const Shape& positions) const {
    Array result = host_array(view.dtype, with_item(shape, axis, std::ssize(positions)));
    const std::int64_t size = inner * size_of(view.dtype);
    auto* next = static_cast<std::byte*>(result.view.data);
    for (std::int64_t i = 0; i < outer; ++i) {
      for (const std::int64_t position : positions)
        next = std::copy_n(static_cast<const std::byte*>(view.data) + (i * extent + position) * size, size, next);
    }
    return result;
  }

  ArrayView view;
  Shape shape;
  int axis;
  std::int64_t extent = shape[axis];
  std::int64_t outer = element_count(spliced(shape, axis, std::ssize(shape)));
  std::int64_t inner = element_count(spliced(shape, 0, axis + 1));
};

std::optional<std::int64_t> optional_axis(const Attributes& node) {
  return node.find("axis") != nullptr ? std::optional(node.integer("axis")) : std::nullopt;
}

Shape nonzero_places(const ArrayView& view) {
  Shape places;
  for (std::int64_t i = 0, count = element_count(view.shape); i < count; ++i) {
    if (element_at(view, i) != 0) places.push_back(i);
  }
  return places;
}

std::vector<Array> nonzero(const Attributes& /*none*/, const Views& inputs) {
  const ArrayView& x = given_at(inputs, 0);
  const Shape places = nonzero_places(x);
  const Shape strides = row_major_strides(x.shape);
  Shape indices;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    for (const std::int64_t place : places) indices.push_back(place / strides[axis] % x.shape[axis]);
  }
  return {array_from(indices, {std::ssize(strides), std::ssize(places)})};
}

std::vector<Array> compress(const Attributes& node, const Views& inputs) {
  const Along x(given_at(inputs, 0), optional_axis(node));
  const Shape positions = nonzero_places(given_at(inputs, 1));
  if (!positions.empty() && positions.back() >= x.extent)
    throw value_error("its condition picks position {} of {}", positions.back(), x.extent);
  return {x.picked(positions)};
}

std::vector<Array> unique(const Attributes& node, const Views& inputs) {
  const Along x(given_at(inputs, 0), optional_axis(node));
  const auto is_less = [&](std::int64_t a, std::int64_t b) {
    for (std::int64_t line = 0; line < x.outer * x.inner; ++line) {
      const auto [first, second] =
          std::pair(element_at(x.view, x.place(line, a)), element_at(x.view, x.place(line, b)));
      if (comes_before(first, second) || comes_before(second, first)) return comes_before(first, second);
    }
    return false;
  };
  std::set<std::int64_t, decltype(is_less)> distinct(is_less);
  Shape inverse;
  for (std::int64_t i = 0; i < x.extent; ++i) inverse.push_back(*distinct.insert(i).first);
  Shape firsts(distinct.begin(), distinct.end());
  if (!node.flag("sorted", true)) std::ranges::sort(firsts);
  Shape ranks(x.extent);
  Shape counts(firsts.size());
  for (std::int64_t i = 0; i < std::ssize(firsts); ++i) ranks[firsts[i]] = i;
  for (std::int64_t& first : inverse) ++counts[first = ranks[first]];
  return {x.picked(firsts), array_from(firsts, {std::ssize(firsts)}), array_from(inverse, {x.extent}),
          array_from(counts, {std::ssize(counts)})};
}

std::vector<Array> top_on_host(const Attributes& node, const Views& inputs) {
  const Along x(given_at(inputs, 0), node.integer("axis", -1));
  const auto k = static_cast<std::int64_t>(scalar_at(inputs, 1, static_cast<double>(node.integer("k", -1))));
  if (k < 0 || k > x.extent) throw value_error("an axis of {} has no top {}", x.extent, k);
  const Array values = host_array(x.view.dtype, with_item(x.shape, x.axis, k));
  const Array indices = host_array(DType::int64, values.view.shape);
  const Along result(values.view, x.axis);
  const int size = size_of(x.view.dtype);
  const auto is_better = [is_largest = node.flag("largest", true)](const auto& a, const auto& b) {
    const auto [low, high] = is_largest ? std::pair(b.first, a.first) : std::pair(a.first, b.first);
    return comes_before(low, high) || (!comes_before(high, low) && a.second < b.second);
  };
  std::vector<std::pair<long double, std::int64_t>> row(x.extent);
  for (std::int64_t line = 0; line < x.outer * x.inner; ++line) {
    for (std::int64_t i = 0; i < x.extent; ++i) row[i] = {element_at(x.view, x.place(line, i)), i};
    std::ranges::partial_sort(row, row.begin() + k, is_better);
    for (std::int64_t i = 0; i < k; ++i) {
      static_cast<std::int64_t*>(indices.view.data)[result.place(line, i)] = row[i].second;
      std::memcpy(static_cast<std::byte*>(values.view.data) + result.place(line, i) * size,
                  static_cast<const std::byte*>(x.view.data) + x.place(line, row[i].second) * size, size);
    }
  }
  return {values, indices};
}

using Box = std::array<float, 4>;  // two least coordinates, and two greatest

Box box_at(const ArrayView& boxes, std::int64_t number, bool is_centered) {
  Box box{};
  for (const int axis : {0, 1}) {
    const auto a = static_cast<float>(element_at(boxes, 4 * number + axis));
    const auto b = static_cast<float>(element_at(boxes, 4 * number + 2 + axis));
    std::tie(box.at(axis), box.at(2 + axis)) =
        is_centered ? std::pair(a - b / 2, a + b / 2) : std::pair(std::min(a, b), std::max(a, b));
  }
  return box;
}

float overlap_of(const Box& a, const Box& b) {
  const auto area = [](const Box& box) { return std::max(box[2] - box[0], 0.0F) * std::max(box[3] - box[1], 0.0F); };
  const float both = area({std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
  return both > 0 ? both / (area(a) + area(b) - both) : 0;
}

std::vector<Array> suppress(const Attributes& node, const Views& inputs) {
  const auto& [boxes, scores] = std::tie(given_at(inputs, 0), given_at(inputs, 1));
  if (scores.shape.size() != 3 || boxes.shape != Shape{scores.shape[0], scores.shape[2], 4})
    throw value_error("boxes of {} do not fit scores of {}", bracketed(boxes.shape), bracketed(scores.shape));
  const auto [most, overlap, least] =
      std::tuple(scalar_at(inputs, 2, 0), scalar_at(inputs, 3, 0), scalar_at(inputs, 4, -infinity));
  const auto [classes, count] = std::pair(scores.shape[1], scores.shape[2]);
  Shape chosen;
  for (std::int64_t line = 0; line < scores.shape[0] * classes; ++line) {
    std::vector<std::pair<long double, std::int64_t>> order;
    for (std::int64_t i = 0; i < count; ++i) {
      if (const long double score = element_at(scores, line * count + i); score > least) order.emplace_back(-score, i);
    }
    std::ranges::sort(order);
    std::vector<Box> kept;
    for (auto next = order.begin(); next != order.end() && static_cast<double>(kept.size()) < most; ++next) {
      const Box box = box_at(boxes, line / classes * count + next->second, node.flag("center_point_box"));
      if (std::ranges::any_of(kept, [&, bound = overlap](const Box& other) { return overlap_of(box, other) > bound; }))
        continue;
      kept.push_back(box);
      chosen.insert(chosen.end(), {line / classes, line % classes, next->second});
    }
  }
  return {array_from(chosen, {std::ssize(chosen) / 3, 3})};
}

Results folded_or_cut(Operator& op) {
  std::vector<Array> arrays;
  Views views;
  for (Tensor* input : op.inputs) {
    if (input != nullptr && (!input->is_constant || !are_fixed(input->shape))) throw NeedsCut{0, op.node.name};
    views.push_back(input != nullptr ? std::optional(arrays.emplace_back(values_of(*input)).view) : std::nullopt);
  }
  std::vector<Tensor*> results;
  for (const Array& array : rules().at(op.node.type).on_host(op, views))
    results.push_back(&op.graph.constant(array, {}));
  return results;
}

Results top(Operator& op) {
  const int axis = op.axis(-1);
  const Size extent = op[0].shape[axis];
  if (extent.most() > longest_ranked) return folded_or_cut(op);
  const Size k = op.has(1) ? op.size(1) : op.integer("k");
  if (k < 0 || k > extent) throw value_error("an axis of {} has no top {}", extent, k);
  const auto is_less = [](const Expr& a, const Expr& b) { return less(a, b) | (is_nan(b) & is_equal(a, a)); };
  Tensor& ranks =
      op.graph.reduce(Function::add, DType::int32, op[0].shape, {extent}, [&](const Exprs& at, const Exprs& other) {
        Expr low = op[0](at);
        Expr high = op[0](with_item(at, axis, other[0]));
        if (!op.flag("largest", true)) std::swap(low, high);
        return select(less(other[0], at[axis]), is_equal(is_less(high, low), truth(false)), is_less(low, high));
      });
  const Sizes shape = with_item(op[0].shape, axis, k);
  Tensor& indices =
      op.graph.reduce(Function::add, DType::int64, shape, {extent}, [&](const Exprs& at, const Exprs& other) {
        return select(is_equal(wide(ranks(with_item(at, axis, other[0]))), at[axis]), other[0], whole(0));
      });
  Tensor& values = op.graph.compute(
      op[0].dtype, shape, [&](const Exprs& at) { return op[0](with_item(at, axis, checked(indices(at), extent))); });
  return std::vector{&values, &indices};
}

}  // namespace

std::vector<Rule> selection_rules() {
  return {
      {"NonZero", "", folded_or_cut, {}, nonzero},
      {"Compress", "axis", folded_or_cut, {}, compress},
      {"Unique", "axis sorted", folded_or_cut, {}, unique},
      {"NonMaxSuppression", "center_point_box", folded_or_cut, {}, suppress},
      {"TopK", "axis k largest sorted", top, {}, top_on_host},
  };
}

}  // namespace bitlathe::graph::onnx
