// Expressions as text in the tile language.
#pragma once

#include "graph/graph.hpp"

namespace bitlathe::graph {

// A kernel's array: part of a tensor's memory.
struct Window {
  Tensor* tensor;
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;  // from the tensor's first element
};

// A kernel with a hole for each number that may follow from a shape. So those of two shapes can be compared, and the
// numbers that differ made arguments.
class KernelText {
 public:
  using Parameters = std::vector<std::pair<std::string, Expr>>;

  std::string number(std::int64_t value);
  std::string numbers(const Shape& values);              // a tuple
  std::string combiner(Function function, DType dtype);  // a reduction's function, a comma, and its identity

  // The name of a new parameter.
  std::string array(Window window);

  // Each load in these has one index, as after `flattened`.
  void define(std::string_view name, const Parameters& parameters, const Expr& value);
  void define_store(const Parameters& parameters, Tensor& tensor, const Expr& offset);

  void add(std::string_view lines) { form += lines; }

  // The file, with the numbers that are `open` as parameters after the arrays.
  [[nodiscard]] std::string source(const std::vector<bool>& open) const;

  std::string library;  // the module of kernels/model that it calls L
  std::string form;
  Shape values;
  std::vector<Window> windows;

 private:
  std::string constant(const Expr& number);
  std::string whole_array(Tensor& tensor);
  std::string spell(const Expr& expr);
  std::string value(const Expr& expr);
  std::string compute(const Expr& root, const Parameters& parameters);

  std::map<const Tensor*, std::string> arrays_;
  std::map<Key, std::string> names_;
};

// With each load's indices turned into its offset in memory.
Expr flattened(const Expr& expr);

}  // namespace bitlathe::graph
