// One node of a model, as the rule that turns it into expressions sees it.
#pragma once

#include <variant>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "graph/graph.hpp"
#include "graph/onnx/file.hpp"

namespace bitlathe::graph::onnx {

// An attribute, as a rule writes it.
struct Setting {
  std::string name;
  std::variant<std::int64_t, double, std::string, Shape, Attribute> value;
};

Attribute attribute_of(const Setting& setting);

struct Attributes {
  const Node& node;

  // Without a default, one must be there.
  [[nodiscard]] const Attribute* find(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  [[nodiscard]] double real(std::string_view name, double otherwise) const;
  [[nodiscard]] std::string word(std::string_view name, std::string_view otherwise) const;
  [[nodiscard]] Shape integers(std::string_view name, const Shape& otherwise) const;

  [[nodiscard]] bool flag(std::string_view name, bool otherwise = false) const {
    return integer(name, otherwise ? 1 : 0) != 0;
  }
  [[nodiscard]] const Body& body(std::string_view name) const;
};

struct Operator : Attributes {
  using Attributes::integers;

  Graph& graph;
  const std::vector<Tensor*> inputs;  // null for one that is left out
  const std::function<std::vector<Tensor*>(const Body&, const std::vector<Tensor*>&)> inlined;  // a subgraph's outputs

  [[nodiscard]] bool wants(std::size_t output) const {
    return output < node.outputs.size() && !node.outputs[output].empty();
  }
  [[nodiscard]] bool has(std::size_t position) const { return position < inputs.size() && inputs[position] != nullptr; }
  Tensor& operator[](std::size_t position) const;
  [[nodiscard]] Tensor* optional(std::size_t position) const { return has(position) ? inputs[position] : nullptr; }
  [[nodiscard]] std::vector<Tensor*> all_inputs() const;

  // An input's values, which must follow from numbers and sizes. The plan is tied to those that are taken as numbers.
  [[nodiscard]] Exprs values(std::size_t position) const;
  [[nodiscard]] Sizes sizes(std::size_t position) const;
  [[nodiscard]] Shape integers(std::size_t position) const { return pinned(sizes(position)); }
  [[nodiscard]] Expr value(std::size_t position) const;  // its only one
  [[nodiscard]] Size size(std::size_t position) const { return as_size(value(position)); }

  // What later opsets moved from an attribute to an input.
  [[nodiscard]] std::optional<Sizes> either(std::string_view name, std::size_t position) const;

  // The element of an input that has only one.
  [[nodiscard]] Expr scalar(std::size_t position) const;

  void check_indices(std::size_t position, const Sizes& extents) const;

  // Throws unless the input has so many axes, or that shape.
  void need_rank(std::size_t position, int rank) const;
  void need_shape(std::size_t position, const Sizes& shape) const;

  // What another operator of the newest opset gives.
  Tensor& apply(std::string_view type, std::vector<Tensor*> operands, const std::vector<Setting>& settings = {}) const;
  [[nodiscard]] std::vector<Tensor*> apply_for(std::size_t outputs, std::string_view type,
                                               std::vector<Tensor*> operands,
                                               const std::vector<Setting>& settings = {}) const;

  [[nodiscard]] Tensor& list(const Sizes& values) const { return graph.listed(values, {std::ssize(values)}); }

  // The attribute "axis", among those of the first input.
  [[nodiscard]] int axis(std::optional<std::int64_t> otherwise) const;
};

// Counted from the end if it is negative.
int axis_among(std::int64_t rank, std::int64_t axis);
std::vector<bool> axes_among(std::int64_t rank, const Shape& axes);

// With `others` in the place of the items from `first` to before `last`.
template <typename Items>
Items spliced(const Items& items, std::ptrdiff_t first, std::ptrdiff_t last, const Items& others = {}) {
  Items result(items.begin(), items.begin() + first);
  result.insert(result.end(), others.begin(), others.end());
  result.insert(result.end(), items.begin() + last, items.end());
  return result;
}

template <typename Items>
Items with_item(Items items, std::ptrdiff_t position, const typename Items::value_type& item) {
  items[position] = item;
  return items;
}

Tensor& constant_from(Graph& graph, const Data& data, std::string_view identity);

// Code number `position` of those that are packed into the last axis of `bytes`, from the lowest bit up.
Expr packed_code(Tensor& bytes, Exprs row, const Expr& position, Type type);

struct Results {
  Results(Tensor& only) : tensors{&only} {}                               // NOLINT(*-explicit-*)
  Results(std::vector<Tensor*> several) : tensors(std::move(several)) {}  // NOLINT(*-explicit-*)
  std::vector<Tensor*> tensors;
};

// Of dense arrays on the host.
using HostWork = std::function<std::vector<Array>(const Attributes&, const std::vector<std::optional<ArrayView>>&)>;

struct Rule {
  std::string_view type;        // with a '#' if only an expansion writes it
  std::string_view attributes;  // those that it takes: "axis mode=edge|wrap"
  std::function<Results(Operator&)> import;
  std::function<std::vector<Node>(Node)> expand = {};  // what takes its place when the file is read
  HostWork on_host = {};                               // runs where `import` throws NeedsCut
};

inline constexpr std::int64_t newest_opset = 29;

const std::map<std::string_view, Rule>& rules();

}  // namespace bitlathe::graph::onnx
