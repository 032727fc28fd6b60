// Convolution and pooling, over any number of axes after the batch and the channels.
#include <algorithm>

#include "base/support/integers.hpp"
#include "graph/onnx/operator.hpp"

namespace bitlathe::graph::onnx {
namespace {

constexpr std::int64_t largest_setting = 1 << 30;

class Window {
 public:
  Window(const Operator& op, Shape size) : taps(std::move(size)), shape(op[0].shape), x_(&op[0]) {
    if (taps.empty() || taps.size() + 2 != shape.size() || std::ranges::min(taps) < 1 ||
        std::ranges::max(taps) > largest_setting)
      throw value_error("a window of {} does not fit {}", bracketed(taps), bracketed(shape));
    const auto setting = [&](const char* name, std::size_t count, std::int64_t least) {
      Shape given = op.integers(name, Shape(count, least));
      if (given.size() != count || std::ranges::min(given) < least || std::ranges::max(given) > largest_setting)
        throw value_error("its {} are {}, but must be {} numbers from {} up", name, bracketed(given), count, least);
      return given;
    };
    strides_ = setting("strides", taps.size(), 1);
    dilations_ = setting("dilations", taps.size(), 1);
    pads_ = setting("pads", 2 * taps.size(), 0);
    const std::string mode = op.word("auto_pad", "NOTSET");
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const auto [extent, stride, reach] = std::tuple(shape[2 + i], strides_[i], (taps[i] - 1) * dilations_[i] + 1);
      std::int64_t& before = pads_[i];
      std::int64_t& after = pads_[taps.size() + i];
      if (mode != "NOTSET") {
        const std::int64_t needed = (ceil_div(extent, stride) - 1) * stride + reach - extent;
        const std::int64_t total = mode == "VALID" ? 0 : std::max<std::int64_t>(needed, 0);
        after = total - (before = (total + (mode == "SAME_LOWER" ? 1 : 0)) / 2);
      }
      const bool rounds_up = mode == "NOTSET" && op.integer("ceil_mode", 0) != 0;
      const std::int64_t room = extent + before + after - reach + (rounds_up ? stride - 1 : 0);
      if (room < 0 || extent == 0)
        throw value_error("a window of {} does not fit {}", bracketed(taps), bracketed(x_->shape));
      shape[2 + i] = room / stride + (rounds_up && room / stride * stride >= extent + before ? 0 : 1);
    }
  }

  // The element under a tap. `index` is the result's, but for the channel.
  [[nodiscard]] Expr element(Exprs index, std::span<const Expr> tap, const Expr& fill) const {
    const Expr is_inside = covers(index, tap, false);
    for (std::size_t i = 0; i < taps.size(); ++i) index[2 + i] = clamped(position(index, tap, i), x_->shape[2 + i]);
    return select(is_inside, (*x_)(index), fill);
  }

  [[nodiscard]] Expr covers(const Exprs& index, std::span<const Expr> tap, bool with_pads) const {
    Expr all = number(1, DType::boolean);
    for (std::size_t i = 0; i < taps.size(); ++i) {
      const auto [before, after] = with_pads ? std::pair(pads_[i], pads_[taps.size() + i]) : std::pair(0L, 0L);
      all = all & inside(position(index, tap, i) + whole(before), before + x_->shape[2 + i] + after);
    }
    return all;
  }

  Shape taps;
  Shape shape;  // of the result

 private:
  [[nodiscard]] Expr position(const Exprs& index, std::span<const Expr> tap, std::size_t i) const {
    return weighted_sum({index[2 + i], tap[i]}, {strides_[i], dilations_[i]}, -pads_[i]);
  }

  Tensor* x_;
  Shape strides_;
  Shape dilations_;
  Shape pads_;
};

Results convolution(Operator& op) {
  const Shape& filters = op[1].shape;
  const std::int64_t groups = op.integer("group", 1);
  if (op[0].rank() < 3 || op[1].rank() != op[0].rank() || groups < 1 || filters[0] % groups != 0 ||
      op[0].shape[1] != product(filters[1], groups) || (op.has(2) && op[2].shape != Shape{filters[0]})) {
    throw value_error("filters of {} in {} groups, or their bias, do not fit {}", bracketed(filters), groups,
                      bracketed(op[0].shape));
  }
  Window window(op, {filters.begin() + 2, filters.end()});
  if (op.integers("kernel_shape", window.taps) != window.taps)
    throw value_error("its kernel_shape is not that of {}", bracketed(filters));
  window.shape[1] = filters[0];
  const auto term = [&](Exprs index, Exprs inner) {
    const Expr filter = std::exchange(index[1], quotient(index[1], filters[0] / groups) * whole(filters[1]) + inner[0]);
    const Expr x = window.element(index, std::span(inner).subspan(1), number(0, value_type(op[0].dtype)));
    inner.insert(inner.begin(), filter);
    return x * op[1](inner);
  };
  Tensor& sums = op.graph.reduce(Function::add, op[0].dtype, window.shape, {filters.begin() + 1, filters.end()}, term);
  if (!op.has(2)) return sums;
  return op.graph.compute(sums.dtype, sums.shape, [&](const Exprs& index) { return sums(index) + op[2]({index[1]}); });
}

Tensor& pooled(Operator& op, const Window& window, Function combine, DType dtype) {
  return op.graph.reduce(combine, dtype, window.shape, window.taps, [&](const Exprs& index, const Exprs& tap) {
    return window.element(index, tap, identity_of(combine, value_type(dtype)));
  });
}

Results max_pool(Operator& op) {
  return pooled(op, Window(op, op.integers("kernel_shape", {})), Function::maximum, op[0].dtype);
}

Results average_pool(Operator& op) {
  const Window window(op, op.integers("kernel_shape", {}));
  const bool counts_pads = op.integer("count_include_pad", 0) != 0;
  Shape plane = window.shape;
  plane[0] = plane[1] = 1;
  Tensor& sums = pooled(op, window, Function::add, value_type(op[0].dtype));
  Tensor& counts =
      op.graph.reduce(Function::add, sums.dtype, plane, window.taps,
                      [&](const Exprs& index, const Exprs& tap) { return window.covers(index, tap, counts_pads); });
  return op.graph.map(op[0].dtype, {&sums, &counts}, [](const Exprs& x) { return x[0] / x[1]; });
}

}  // namespace

std::vector<Rule> window_rules() {
  static const std::string shared = "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID dilations kernel_shape pads strides ";
  static const std::array attributes{shared + "group", shared + "ceil_mode storage_order",
                                     shared + "ceil_mode count_include_pad"};
  return {{"Conv", attributes[0], convolution},
          {"MaxPool", attributes[1], max_pool},
          {"AveragePool", attributes[2], average_pool}};
}

}  // namespace bitlathe::graph::onnx
