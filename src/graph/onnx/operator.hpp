// One node of a model, as the rule that turns it into expressions sees it.
#pragma once

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "graph/graph.hpp"
#include "graph/onnx/file.hpp"

namespace bitlathe::graph::onnx {

class Operator {
 public:
  Operator(Graph& target, const Node& given, std::int64_t version, std::vector<Tensor*> operands)
      : graph(target), node(given), opset(version), inputs(std::move(operands)) {}

  Graph& graph;
  const Node& node;
  const std::int64_t opset;
  const std::vector<Tensor*> inputs;  // null for one that is left out

  [[nodiscard]] bool has(std::size_t position) const { return position < inputs.size() && inputs[position] != nullptr; }
  Tensor& operator[](std::size_t position) const;
  [[nodiscard]] std::vector<Tensor*> all_inputs() const;

  // An attribute. Without a default it must be there.
  [[nodiscard]] const Attribute* find(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  [[nodiscard]] double real(std::string_view name, double otherwise) const;
  [[nodiscard]] std::string word(std::string_view name, std::string_view otherwise) const;
  [[nodiscard]] Shape integers(std::string_view name, const Shape& otherwise) const;

  // An input's values, which must be known now.
  [[nodiscard]] Exprs values(std::size_t position) const;
  [[nodiscard]] Shape integers(std::size_t position) const;

  // What later opsets moved from an attribute to an input.
  [[nodiscard]] std::optional<Shape> either(std::string_view name, std::size_t position) const;

  void check_indices(std::size_t position, const Shape& extents) const {
    graph.check_indices((*this)[position], extents, node.outputs[0]);
  }

  // The attribute "axis", among those of the first input.
  [[nodiscard]] int axis(std::optional<std::int64_t> otherwise) const;
};

// Counted from the end if it is negative.
int axis_among(std::int64_t rank, std::int64_t axis);
std::vector<bool> axes_among(std::int64_t rank, const Shape& axes);

Tensor& constant_from(Graph& graph, const Data& data, std::string_view identity);

// Code number `position` of those that are packed into the last axis of `bytes`, from the lowest bit up.
Expr packed_code(Tensor& bytes, Exprs row, const Expr& position, Type type);

struct Results {
  Results(Tensor& only) : tensors{&only} {}                               // NOLINT(*-explicit-*)
  Results(std::vector<Tensor*> several) : tensors(std::move(several)) {}  // NOLINT(*-explicit-*)
  std::vector<Tensor*> tensors;
};

struct Rule {
  std::string_view type;
  std::string_view attributes;  // those that it takes: "axis mode=edge|wrap"
  std::function<Results(Operator&)> import;
};

std::vector<Rule> elementwise_rules();
std::vector<Rule> shape_rules();
std::vector<Rule> indexing_rules();
std::vector<Rule> reduction_rules();
std::vector<Rule> product_rules();
std::vector<Rule> window_rules();
std::vector<Rule> quantization_rules();

}  // namespace bitlathe::graph::onnx
