#include "base/layout/spread.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

#include "base/layout/layout.hpp"
#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe {
namespace {

std::int64_t lowest_bit(std::int64_t number) { return number & -number; }

std::int64_t product_of(const std::vector<Spread::Axis>& axes, bool of_threads) {
  std::int64_t product = 1;
  for (const Spread::Axis& axis : axes) {
    for (const Spread::Digit& digit : axis) product *= (digit.place != 0) == of_threads ? digit.count : 1;
  }
  return product;
}

}  // namespace

// Digits that continue each other are joined, so that equal spreads compare equal.
Spread::Spread(const std::vector<Axis>& axes) {
  for (const Axis& given : axes) {
    Axis& axis = axes_.emplace_back();
    for (const Digit& digit : given) {
      if (!axis.empty() && axis.back().place * axis.back().count == digit.place) {
        axis.back().count *= digit.count;
      } else if (digit.count > 1) {
        axis.push_back(digit);
      }
    }
  }
}

Spread Spread::blocked(std::span<const std::int64_t> shape, std::int64_t threads, std::int64_t run) {
  std::vector<Axis> axes(shape.size());
  std::int64_t outer = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  std::int64_t place = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; run = 1) {
    outer /= shape[axis];
    run = std::min(run, lowest_bit(shape[axis]));
    const std::int64_t runs = shape[axis] / run;
    const std::int64_t spare = threads / place;
    const bool may_be_exact = lowest_bit(runs) >= 4 && lowest_bit(runs) * outer >= spare;
    const std::int64_t wanted = may_be_exact ? lowest_bit(runs) : std::bit_ceil<std::uint64_t>(runs);
    const std::int64_t taken = outer == 1 && runs >= spare ? spare : std::min(wanted, lowest_bit(spare));
    axes[axis] = {{run}, {taken, place}, {ceil_div(runs, taken)}};
    place *= taken;
  }
  return Spread(axes);
}

Spread Spread::of(const Layout& layout, std::span<const std::int64_t> shape, std::int64_t threads) {
  const auto refusal = [&](std::string_view reason) {
    return value_error("a tile of shape {} cannot have the layout {}: {}", bracketed(shape), layout.to_string(),
                       reason);
  };
  if (!std::ranges::equal(layout.outputs(), shape, {}, &Layout::Axis::size))
    throw refusal("its outputs must be the tile's axes");
  std::vector<Axis> axes;
  for (const Layout::Axis& output : layout.outputs()) axes.emplace_back(output.bits);
  for (int input = 0; input < std::ssize(layout.inputs()); ++input) {
    const Layout::Axis& from = layout.inputs()[input];
    const bool is_thread = from.name == "thread";
    if (!is_thread && from.name != "register") throw refusal("its inputs must be 'thread' and 'register'");
    if (is_thread && (from.size() > threads || from.atoms > 1))
      throw refusal(text("its threads must be a power of two, and at most the block's {}", threads));
    for (int bit = 0; bit < from.bits; ++bit) {
      const Layout::Index& basis = layout.basis(input, bit);
      const std::int64_t step = std::reduce(basis.begin(), basis.end());
      const auto axis = std::ranges::find(basis, step) - basis.begin();
      if (step == 0 && is_thread) continue;
      if (!is_power_of_two(step) || axis == std::ssize(basis) || axes[axis][exact_log2(step)].count > 1)
        throw refusal("each basis must be one bit of one axis, and no two the same");
      axes[axis][exact_log2(step)] = {2, is_thread ? std::int64_t{1} << bit : 0};
    }
  }
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (std::ranges::count(axes[axis], Digit{}) > 0) throw refusal("some elements are in no thread");
    axes[axis].push_back({layout.outputs()[axis].atoms});
  }
  return Spread(axes);
}

std::int64_t Spread::local_count() const { return product_of(axes_, false); }
std::int64_t Spread::distinct_threads() const { return product_of(axes_, true); }

Spread::Holder Spread::holder_of(std::span<const std::int64_t> index) const {
  Holder holder;
  std::int64_t step = 1;
  for (std::size_t axis = axes_.size(); axis-- > 0;) {
    std::int64_t rest = index[axis];
    for (const auto& [count, place] : axes_[axis]) {
      holder.thread += rest % count * place;
      if (place == 0) holder.local += rest % count * std::exchange(step, step * count);
      rest /= count;
    }
  }
  return holder;
}

Spread Spread::picked(std::span<const int> axes) const {
  std::vector<Axis> result;
  for (const int axis : axes) result.push_back(axis < 0 ? Axis{} : axes_[axis]);
  return Spread(result);
}

std::string Spread::to_string() const {
  const auto show = [](const Digit& digit) {
    return digit.place == 0 ? text("{} own", digit.count) : text("{} of thread / {}", digit.count, digit.place);
  };
  return join(axes_, " x ", [&](const Axis& axis) { return text("({})", join(axis, ", ", show)); });
}

}  // namespace bitlathe
