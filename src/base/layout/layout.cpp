#include "base/layout/layout.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe {
namespace {

using Axes = std::vector<Layout::Axis>;

std::string show(const Axes& axes) {
  return join(axes, ", ", [](const Layout::Axis& axis) { return text("{}: {}", axis.name, axis.size()); });
}

int axis_named(const Axes& axes, std::string_view name) {
  const auto found = std::ranges::find(axes, name, &Layout::Axis::name);
  if (found == axes.end()) throw value_error("'{}' is not among the layout's axes ({})", name, show(axes));
  return static_cast<int>(found - axes.begin());
}

// The atom's bits of all axes side by side in one word: a vector over F2.
std::uint64_t flatten(const Axes& axes, const Layout::Index& index) {
  std::uint64_t word = 0;
  for (std::size_t axis = axes.size(); axis-- > 0;) word = word << axes[axis].bits | index[axis];
  return word;
}

Layout::Index unflatten(const Axes& axes, std::uint64_t word) {
  Layout::Index index;
  for (const Layout::Axis& axis : axes) {
    index.push_back(static_cast<std::int64_t>(word % (std::uint64_t{1} << axis.bits)));
    word >>= axis.bits;
  }
  return index;
}

int atom_bits(const Axes& axes) {
  int bits = 0;
  for (const Layout::Axis& axis : axes) bits += axis.bits;
  return bits;
}

}  // namespace

Layout::Layout(const std::vector<Input>& inputs, const std::vector<Output>& outputs) {
  for (const Output& output : outputs) {
    if (!is_power_of_two(output.size)) {
      throw value_error("a layout's atom has {} = {}, which is no power of two; use repeat()", output.name,
                        output.size);
    }
    outputs_.push_back({output.name, exact_log2(output.size)});
  }
  for (const Input& input : inputs) {
    for (const Index& basis : input.bases) {
      const auto inside = [](std::int64_t step, const Output& output) { return step >= 0 && step < output.size; };
      if (!std::ranges::equal(basis, outputs, inside)) {
        throw value_error("the basis {} of '{}' lies outside ({})", bracketed(basis), input.name, show(outputs_));
      }
    }
    inputs_.push_back({input.name, static_cast<int>(input.bases.size())});
    bases_.push_back(input.bases);
  }
  check_size();
}

void Layout::check_size() const {
  for (const Axes* axes : {&inputs_, &outputs_}) {
    double bits = 0;
    for (const Axis& axis : *axes) bits += axis.bits + std::log2(axis.atoms);
    if (bits > max_bits) throw value_error("a layout may have at most 2^{} positions", max_bits);
  }
}

int Layout::input_named(std::string_view name) const { return axis_named(inputs_, name); }

Layout::Index Layout::apply(std::span<const std::int64_t> index) const {
  const auto inside = [](std::int64_t value, const Axis& axis) { return value >= 0 && value < axis.size(); };
  if (!std::ranges::equal(index, inputs_, inside)) {
    throw value_error("the index {} lies outside the layout's inputs ({})", bracketed(index), show(inputs_));
  }
  Index result(outputs_.size());
  for (std::size_t input = 0; input < inputs_.size(); ++input) {
    for (int bit = 0; bit < inputs_[input].bits; ++bit) {
      if ((index[input] >> bit & 1) == 0) continue;
      for (std::size_t output = 0; output < result.size(); ++output) result[output] ^= bases_[input][bit][output];
    }
  }
  for (const auto& [count, from, to] : repeats_) {
    const std::int64_t digit = (index[from.axis] >> inputs_[from.axis].bits) / from.place % count;
    result[to.axis] += digit * to.place << outputs_[to.axis].bits;
  }
  return result;
}

Layout Layout::repeat(std::string_view input, std::string_view output, std::int64_t count) const {
  if (count < 1 || count > 1 << max_bits) throw value_error("a layout cannot be repeated {} times", count);
  Layout result = *this;
  if (std::ranges::find(inputs_, input, &Axis::name) == inputs_.end()) {
    result.inputs_.push_back({std::string(input)});
    result.bases_.emplace_back();
  }
  if (std::ranges::find(outputs_, output, &Axis::name) == outputs_.end()) {
    result.outputs_.push_back({std::string(output)});
    for (std::vector<Index>& bases : result.bases_) {
      for (Index& basis : bases) basis.push_back(0);
    }
  }
  const int from = result.input_named(input);
  const int to = axis_named(result.outputs_, output);
  Axis& source = result.inputs_[from];
  Axis& target = result.outputs_[to];
  for (; count % 2 == 0 && source.atoms == 1 && target.atoms == 1; count /= 2) {  // factors of two join the atom
    Index basis(result.outputs_.size());
    basis[to] = std::int64_t{1} << target.bits++;
    result.bases_[from].push_back(basis);
    ++source.bits;
  }
  if (count > 1) {
    result.repeats_.push_back({count, {from, source.atoms}, {to, target.atoms}});
    source.atoms *= count;
    target.atoms *= count;
  }
  result.check_size();
  return result;
}

Layout Layout::compose(const Layout& inner) const {
  const auto mismatch = [&] {
    return value_error(
        "cannot compose layouts: the inner one gives ({}) but the outer one takes ({}), or they repeat "
        "differently",
        show(inner.outputs_), show(inputs_));
  };
  if (!std::ranges::is_permutation(inner.outputs_, inputs_)) throw mismatch();
  Layout result = inner;
  result.outputs_ = outputs_;
  for (std::vector<Index>& bases : result.bases_) {
    for (Index& basis : bases) {
      Index middle(inputs_.size());
      for (std::size_t axis = 0; axis < basis.size(); ++axis)
        middle[input_named(inner.outputs_[axis].name)] = basis[axis];
      basis = apply(middle);
    }
  }
  for (Repeat& first : result.repeats_) {
    const Digit middle{input_named(inner.outputs_[first.to.axis].name), first.to.place};
    const auto second = std::ranges::find(repeats_, middle, &Repeat::from);
    if (second == repeats_.end() || second->count != first.count) throw mismatch();
    first.to = second->to;
  }
  return result;
}

Layout Layout::inverse() const {
  // Gauss-Jordan elimination on pairs (image, preimage), until each image is a single bit.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> pairs;
  for (const std::vector<Index>& bases : bases_) {
    for (const Index& basis : bases) pairs.emplace_back(flatten(outputs_, basis), std::uint64_t{1} << pairs.size());
  }
  const auto singular = [&] {
    return value_error("the layout {} is not one-to-one, so it has no inverse", to_string());
  };
  if (std::ssize(pairs) != atom_bits(outputs_)) throw singular();
  for (int bit = 0; bit < std::ssize(pairs); ++bit) {
    const auto has_bit = [&](const auto& pair) { return (pair.first >> bit & 1) != 0; };
    const auto pivot = std::find_if(pairs.begin() + bit, pairs.end(), has_bit);
    if (pivot == pairs.end()) throw singular();
    std::swap(pairs[bit], *pivot);
    for (auto& pair : pairs) {
      if (&pair != &pairs[bit] && has_bit(pair))
        pair = {pair.first ^ pairs[bit].first, pair.second ^ pairs[bit].second};
    }
  }
  Layout result;
  result.inputs_ = outputs_;
  result.outputs_ = inputs_;
  auto next = pairs.begin();
  for (const Axis& axis : outputs_) {
    std::vector<Index>& bases = result.bases_.emplace_back();
    for (int bit = 0; bit < axis.bits; ++bit) bases.push_back(unflatten(inputs_, next++->second));
  }
  for (const auto& [count, from, to] : repeats_) result.repeats_.push_back({count, to, from});
  return result;
}

std::string Layout::to_string() const {
  std::string result = text("({}) -> ({})", show(inputs_), show(outputs_));
  for (std::size_t input = 0; input < inputs_.size(); ++input) {
    result += text(" {}={}", inputs_[input].name, join(bases_[input], "", bracketed));
  }
  for (const auto& [count, from, to] : repeats_) {
    result += text(" {} x{} along {}", inputs_[from.axis].name, count, outputs_[to.axis].name);
  }
  return result;
}

}  // namespace bitlathe
