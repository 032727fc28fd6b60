// Convolution and pooling, over any number of axes after the batch and the channels.
#include <algorithm>

#include "base/support/integers.hpp"
#include "graph/onnx/rules/rules.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t largest_setting = 1 << 30;

// The attributes of a window's axes.
struct Geometry {
  Geometry(const Operator& op, Shape size, const Sizes& shape) : taps(std::move(size)) {
    if (taps.empty() || taps.size() + 2 != shape.size() || std::ranges::min(taps) < 1 ||
        std::ranges::max(taps) > largest_setting)
      throw value_error("a window of {} does not fit {}", bracketed(taps), bracketed(shape));
    if (op.integers("kernel_shape", taps) != taps) throw value_error("its kernel_shape is not {}", bracketed(taps));
    const auto setting = [&](const char* name, std::size_t count, std::int64_t least) {
      Shape given = op.integers(name, Shape(count, least));
      if (given.size() != count || std::ranges::min(given) < least || std::ranges::max(given) > largest_setting)
        throw value_error("its {} are {}, but must be {} numbers from {} up", name, bracketed(given), count, least);
      return given;
    };
    strides = setting("strides", taps.size(), 1);
    dilations = setting("dilations", taps.size(), 1);
    pads = sizes_of(setting("pads", 2 * taps.size(), 0));
  }

  [[nodiscard]] std::int64_t reach(std::size_t i) const { return (taps[i] - 1) * dilations[i] + 1; }

  Shape taps;
  Shape strides;
  Shape dilations;
  Sizes pads;  // before each axis, and then after each
};

class Window : public Geometry {
 public:
  Window(const Operator& op, Shape size) : Geometry(op, std::move(size), op[0].shape), shape(op[0].shape), x(&op[0]) {
    const std::string mode = op.word("auto_pad", "NOTSET");
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const auto [extent, stride, reach] = std::tuple(shape[2 + i], strides[i], this->reach(i));
      Size& before = pads[i];
      Size& after = pads[taps.size() + i];
      if (mode != "NOTSET") {
        const Size needed = (divided_up(extent, stride) - 1) * stride + reach - extent;
        const Size total = mode == "VALID" ? 0 : std::max<Size>(needed, 0);
        after = total - (before = (total + (mode == "SAME_LOWER" ? 1 : 0)) / 2);
      }
      const bool rounds_up = mode == "NOTSET" && op.integer("ceil_mode", 0) != 0;
      const Size room = extent + before + after - reach + (rounds_up ? stride - 1 : 0);
      if (room < 0 || extent == 0)
        throw value_error("a window of {} does not fit {}", bracketed(taps), bracketed(x->shape));
      shape[2 + i] = room / stride + (rounds_up && room / stride * stride >= extent + before ? 0 : 1);
    }
  }

  // The element under a tap. `index` is the result's, but for the channel.
  [[nodiscard]] Expr element(Exprs index, std::span<const Expr> tap, const Expr& fill) const {
    const Expr is_inside = covers(index, tap, false);
    for (std::size_t i = 0; i < taps.size(); ++i) index[2 + i] = clamped(position(index, tap, i), x->shape[2 + i]);
    return select(is_inside, (*x)(index), fill);
  }

  [[nodiscard]] Expr covers(const Exprs& index, std::span<const Expr> tap, bool with_pads) const {
    Expr all = number(1, DType::boolean);
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const auto [before, after] = with_pads ? std::pair(pads[i], pads[taps.size() + i]) : std::pair<Size, Size>();
      all = all & inside(position(index, tap, i) + whole(before), before + x->shape[2 + i] + after);
    }
    return all;
  }

  [[nodiscard]] Expr position(const Exprs& index, std::span<const Expr> tap, std::size_t i) const {
    return weighted_sum({index[2 + i], tap[i]}, {strides[i], dilations[i]}, -pads[i]);
  }

  // The first and the count of the taps that ever meet the input. With a large dilation the outer ones may not.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> useful_taps(std::size_t i) const {
    const std::int64_t below = pads[i].least() - (shape[2 + i].most() - 1) * strides[i];
    const std::int64_t first = std::min(ceil_div(std::max<std::int64_t>(below, 0), dilations[i]), taps[i] - 1);
    return {first,
            std::clamp(ceil_div(pads[i].most() + x->shape[2 + i].most(), dilations[i]), first + 1, taps[i]) - first};
  }

  // Whether a window may lie wholly in the padding.
  [[nodiscard]] bool may_be_empty() const {
    return std::ranges::max(dilations) > 1 ||
           std::ranges::any_of(pads, [&](const Size& pad) { return pad.most() >= std::ranges::min(taps); });
  }

  Sizes shape;  // of the result
  Tensor* x;
};

Results convolution(Operator& op) {
  const Sizes& filters = op[1].shape;
  const std::int64_t groups = op.integer("group", 1);
  if (op[0].rank() < 3 || op[1].rank() != op[0].rank() || groups < 1 || filters[0] % groups != 0 ||
      op[0].shape[1] != filters[1] * groups || (op.has(2) && op[2].shape != Sizes{filters[0]})) {
    throw value_error("filters of {} in {} groups, or their bias, do not fit {}", bracketed(filters), groups,
                      bracketed(op[0].shape));
  }
  Window window(op, pinned(spliced(filters, 0, 2)));
  window.shape[1] = filters[0];
  Sizes reduced{filters[1]};
  Sizes first_taps{0};
  for (std::size_t i = 0; i < window.taps.size(); ++i) {
    const auto [first, count] = window.useful_taps(i);
    first_taps.emplace_back(first);
    reduced.emplace_back(count);
  }
  const auto term = [&](Exprs index, Exprs inner) {
    for (std::size_t i = 0; i < inner.size(); ++i) inner[i] = inner[i] + whole(first_taps[i]);
    const Expr filter = std::exchange(index[1], quotient(index[1], filters[0] / groups) * whole(filters[1]) + inner[0]);
    const Expr x = window.element(index, std::span(inner).subspan(1), number(0, value_type(op[0].dtype)));
    inner.insert(inner.begin(), filter);
    return x * op[1](inner);
  };
  Tensor& sums = op.graph.reduce(Function::add, op[0].dtype, window.shape, reduced, term);
  if (!op.has(2)) return sums;
  return op.graph.compute(sums.dtype, sums.shape, [&](const Exprs& index) { return sums(index) + op[2]({index[1]}); });
}

Tensor& pooled(Operator& op, const Window& window, Function combine, DType dtype) {
  return op.graph.reduce(combine, dtype, window.shape, sizes_of(window.taps),
                         [&](const Exprs& index, const Exprs& tap) {
                           return window.element(index, tap, identity_of(combine, value_type(dtype)));
                         });
}

// Codes are in the order of their values, and a vector holds four times as many.
Tensor& greatest(Operator& op, const Window& window) {
  const Expr& value = op[0].body;
  if (!value || value->kind != Kind::dequantize || !known_number(value->operands[1]) ||
      !(known_number(value->operands[2]) > 0) || window.may_be_empty())
    return pooled(op, window, Function::maximum, op[0].dtype);
  const DType dtype = value->operands[0]->dtype;
  Window of_codes = window;
  of_codes.x = &op.graph.compute(dtype, op[0].shape, [&](const Exprs&) { return value->operands[0]; });
  Tensor& codes = pooled(op, of_codes, Function::maximum, dtype);
  return op.graph.compute(op[0].dtype, window.shape, [&](const Exprs& index) {
    return make({value->kind, value->dtype, {codes(index), value->operands[1], value->operands[2]}, value->numbers});
  });
}

Results max_pool(Operator& op) {
  const Window window(op, op.integers("kernel_shape", {}));
  Tensor& best = greatest(op, window);
  if (!op.wants(1)) return best;
  const Expr none = identity_of(Function::minimum, DType::int64);
  const auto at = [&](const Exprs& index, const Exprs& tap) {
    const Expr x = window.element(index, tap, best(index));
    return select(window.covers(index, tap, false) & (is_equal(x, best(index)) | is_nan(x)),
                  flat(tap, sizes_of(window.taps)), none);
  };
  Tensor& firsts = op.graph.reduce(Function::minimum, DType::int64, window.shape, sizes_of(window.taps), at);
  Tensor& places = op.graph.compute(DType::int64, window.shape, [&](Exprs index) {
    const Exprs tap = digits(checked(firsts(index), count_of(sizes_of(window.taps))), sizes_of(window.taps));
    for (std::size_t i = 0; i < tap.size(); ++i) index[2 + i] = window.position(index, tap, i);
    Sizes shape = op[0].shape;
    if (op.flag("storage_order")) {
      std::reverse(index.begin() + 2, index.end());
      std::reverse(shape.begin() + 2, shape.end());
    }
    return flat(index, shape);
  });
  return std::vector{&best, &places};
}

Results norm_pool(Operator& op) {
  const Window window(op, op.integers("kernel_shape", {}));
  const Expr p = real(static_cast<double>(op.integer("p", 2)));
  const auto term = [&](const Exprs& index, const Exprs& tap) {
    return raised(absolute(window.element(index, tap, zero_of(op[0]))), p);
  };
  Tensor& sums = op.graph.reduce(Function::add, value_type(op[0].dtype), window.shape, sizes_of(window.taps), term);
  return op.graph.map(op[0].dtype, {&sums}, [&](const Exprs& sum) { return raised(sum[0], inverse(p)); });
}

Results max_unpool(Operator& op) {
  const Geometry window(op, op.integers("kernel_shape", {}), op[0].shape);
  op.need_shape(1, op[0].shape);
  Sizes natural = op[0].shape;
  for (std::size_t i = 0; i < window.taps.size(); ++i)
    natural[2 + i] = (natural[2 + i] - 1) * window.strides[i] + window.taps[i] - window.pads[i] -
                     window.pads[window.taps.size() + i];
  const Sizes shape = op.has(2) ? op.sizes(2) : natural;
  Tensor& zeros = op.graph.compute(op[0].dtype, {count_of(shape)}, [](const Exprs&) { return whole(0); });
  Tensor& places = op.graph.reshape(op[1], {op[1].count()});
  return op.graph.reshape(op.apply("ScatterElements", {&zeros, &places, &op.graph.reshape(op[0], places.shape)}),
                          shape);
}

// Position s * q + r of the result takes the taps r, r + s, ... from q, q - 1, ... So for each phase r it is a plain
// convolution, and no product is with the zeros between the inputs.
class TransposedWindow : public Geometry {
 public:
  TransposedWindow(const Operator& op, Shape size, const Sizes& given, Sizes wanted)
      : Geometry(op, std::move(size), given), extents(std::move(wanted)), given_(given.begin() + 2, given.end()) {
    const std::size_t count = taps.size();
    const std::string mode = op.word("auto_pad", "NOTSET");
    const Shape extra = op.integers("output_padding", Shape(count));
    if (extents.size() > count) extents.erase(extents.begin(), extents.end() - static_cast<std::ptrdiff_t>(count));
    if (extra.size() != count || (!extents.empty() && extents.size() != count))
      throw value_error("its output_padding or its output_shape does not fit {}", bracketed(given));
    const bool is_derived = !extents.empty() || mode.starts_with("SAME");
    for (std::size_t i = 0; i < count; ++i) {
      const Size full =
          (given_[i] - 1) * strides[i] + std::clamp<std::int64_t>(extra[i], 0, largest_setting) + reach(i);
      if (extents.size() == i)
        extents.push_back(is_derived ? given_[i] * strides[i] : full - pads[i] - pads[count + i]);
      if (mode.starts_with("SAME") && full < extents[i])
        throw value_error(
            "auto_pad={} would need negative pads, on which runtimes disagree; give pads and output_padding", mode);
      const Size total = std::max<Size>(full - extents[i], 0);
      if (is_derived && op.find("pads") == nullptr) pads[i] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
      steps.push_back(divided_up(extents[i] + pads[i], strides[i]));
      turns.emplace_back(ceil_div(reach(i), strides[i]));
    }
  }

  // Whether a turn of a step has an input, and its position.
  [[nodiscard]] std::pair<Expr, Exprs> source(std::span<const Expr> step, std::span<const Expr> turn) const {
    std::pair<Expr, Exprs> found{truth(true), {}};
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const Expr position = step[i] + turn[i] - whole(turns[i] - 1);
      found.first = found.first & inside(position, given_[i]);
      found.second.push_back(clamped(position, given_[i]));
    }
    return found;
  }

  // Whether a turn of a phase has a tap, and which.
  [[nodiscard]] std::pair<Expr, Exprs> tap(std::span<const Expr> phase, std::span<const Expr> turn) const {
    std::pair<Expr, Exprs> found{truth(true), {}};
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const Expr offset = phase[i] + (whole(turns[i] - 1) - turn[i]) * whole(strides[i]);
      found.first = found.first & inside(offset, reach(i)) & inside(remainder(offset, dilations[i]), 1);
      found.second.push_back(clamped(quotient(offset, dilations[i]), taps[i]));
    }
    return found;
  }

  // [N, steps..., phases..., channels]
  [[nodiscard]] Sizes phased_shape(const Size& batch, const Size& channels) const {
    Sizes shape = spliced(sizes_of(strides), 0, 0, steps);
    shape.push_back(channels);
    return spliced(shape, 0, 0, {batch});
  }

  Tensor& unphased(Graph& graph, Tensor& phased) const {
    return graph.compute(phased.dtype, spliced(extents, 0, 0, {phased.shape[0], phased.shape.back()}),
                         [&](const Exprs& at) {
                           Exprs index(phased.rank(), at[1]);
                           index[0] = at[0];
                           for (std::size_t i = 0; i < taps.size(); ++i) {
                             index[1 + i] = quotient(at[2 + i] + whole(pads[i]), strides[i]);
                             index[1 + taps.size() + i] = remainder(at[2 + i] + whole(pads[i]), strides[i]);
                           }
                           return phased(index);
                         });
  }

  Sizes extents;  // of the result
  Sizes steps;
  Sizes turns;

 private:
  Sizes given_;
};

Results transposed_convolution(Operator& op) {
  const Sizes& filters = op[1].shape;
  const std::int64_t groups = op.integer("group", 1);
  if (op[0].rank() < 3 || op[1].rank() != op[0].rank() || groups < 1 || filters[0] % groups != 0 ||
      op[0].shape[1] != filters[0] || (op.has(2) && op[2].shape != Sizes{filters[1] * groups})) {
    throw value_error("filters of {} in {} groups, or their bias, do not fit {}", bracketed(filters), groups,
                      bracketed(op[0].shape));
  }
  const TransposedWindow window(op, pinned(spliced(filters, 0, 2)), op[0].shape,
                                sizes_of(op.integers("output_shape", {})));
  const Size depth = filters[0] / groups;
  const auto term = [&](const Exprs& at, const Exprs& inner) {
    const Expr channel = quotient(at.back(), filters[1]) * whole(depth) + inner[0];
    const auto [has_source, position] = window.source(std::span(at).subspan(1), std::span(inner).subspan(1));
    const auto [has_tap, tap] = window.tap(std::span(at).subspan(1 + window.taps.size()), std::span(inner).subspan(1));
    return select(has_source, op[0](spliced(position, 0, 0, {at[0], channel})), zero_of(op[0])) *
           select(has_tap, op[1](spliced(tap, 0, 0, {channel, remainder(at.back(), filters[1])})), zero_of(op[1]));
  };
  Tensor& sums = op.graph.reduce(Function::add, op[0].dtype, window.phased_shape(op[0].shape[0], filters[1] * groups),
                                 spliced(window.turns, 0, 0, {depth}), term);
  return window.unphased(op.graph, op.has(2) ? op.apply("Add", {&sums, &op[2]}) : sums);
}

Results columns_to_image(Operator& op) {
  op.need_rank(0, 3);
  const Sizes image = op.sizes(1);
  const Geometry blocks(op, op.integers(2), spliced(image, 0, 0, {1, 1}));
  const Sizes taps = sizes_of(blocks.taps);
  Sizes places{op[0].shape[0], op[0].shape[1] / count_of(taps)};
  for (std::size_t i = 0; i < image.size(); ++i)
    places.push_back((image[i] + blocks.pads[i] + blocks.pads[image.size() + i] - blocks.reach(i)) / blocks.strides[i] +
                     1);
  Tensor& x = op.graph.reshape(op[0], spliced(places, 2, 2, taps));
  const TransposedWindow window(op, blocks.taps, places, image);
  const auto term = [&](const Exprs& at, const Exprs& turn) {
    const auto [has_source, position] = window.source(std::span(at).subspan(1), turn);
    const auto [has_tap, tap] = window.tap(std::span(at).subspan(1 + image.size()), turn);
    return select(has_source & has_tap, x(Exprs{at[0], at.back()} + tap + position), zero_of(x));
  };
  return window.unphased(
      op.graph, op.graph.reduce(Function::add, x.dtype, window.phased_shape(places[0], places[1]), window.turns, term));
}

Results causal_convolution(Operator& op) {
  Graph& graph = op.graph;
  op.need_rank(0, 3);
  op.need_rank(1, 3);
  const Sizes& x = op[0].shape;
  const Sizes kept{x[0], x[1], (op[1].shape[2] - 1) * op.integer("dilation", 1)};
  if (op.has(3)) op.need_shape(3, kept);
  Tensor& past = op.has(3) ? op[3] : graph.compute(op[0].dtype, kept, [](const Exprs&) { return whole(0); });
  Tensor& all = graph.join({&past, &op[0]}, 2);
  const std::vector<Setting> settings{{"group", x[1].pinned()}, {"dilations", Shape{op.integer("dilation", 1)}}};
  Tensor& y = x[2] == 0 ? op[0] : op.apply("Conv", {&all, &op[1], op.optional(2)}, settings);
  return std::vector{op.word("activation", "none") == "none" ? &y : &op.apply("Swish", {&y}),
                     &part_of(graph, all, 2, x[2], kept[2])};
}

Results average_pool(Operator& op) {
  const Window window(op, op.integers("kernel_shape", {}));
  const bool counts_pads = op.integer("count_include_pad", 0) != 0;
  Sizes plane = window.shape;
  plane[0] = plane[1] = 1;
  Tensor& sums = pooled(op, window, Function::add, value_type(op[0].dtype));
  Tensor& counts =
      op.graph.reduce(Function::add, sums.dtype, plane, sizes_of(window.taps),
                      [&](const Exprs& index, const Exprs& tap) { return window.covers(index, tap, counts_pads); });
  return op.graph.map(op[0].dtype, {&sums, &counts}, [](const Exprs& x) { return x[0] / x[1]; });
}

}  // namespace

std::vector<Rule> window_rules() {
  static const std::string shared = text("{} ", window_attributes);
  static const std::array attributes{shared + "group", shared + "ceil_mode storage_order",
                                     shared + "ceil_mode count_include_pad", shared + "ceil_mode p",
                                     shared + "group output_padding output_shape"};
  return {{"Conv", attributes[0], convolution},
          {"MaxPool", attributes[1], max_pool},
          {"AveragePool", attributes[2], average_pool},
          {"LpPool", attributes[3], norm_pool},
          {"ConvTranspose", attributes[4], transposed_convolution},
          {"MaxUnpool", "kernel_shape pads strides", max_unpool},
          {"Col2Im", "dilations pads strides", columns_to_image},
          {"CausalConvWithState", "activation=none|silu|swish dilation", causal_convolution}};
}

}  // namespace bitlathe::graph::onnx
