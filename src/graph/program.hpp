// A function of arrays, and what its plans may know of a call.
#pragma once

#include <set>
#include <variant>

#include "graph/graph.hpp"

namespace bitlathe::graph {

using Input = std::variant<ArrayView, Weight>;

// A program cannot go on until earlier kernels have run, so whoever made it must cut it there.
struct NeedsCut {
  std::size_t node;
  std::string name;  // of the tensor whose values decide a shape
};

struct Program {
  std::string label;               // no other program of its executor has it
  std::vector<std::string> names;  // of its inputs

  // Adds to a graph what follows from its inputs, and returns the outputs. May throw NeedsValues.
  std::function<std::vector<Tensor*>(Graph&, const std::vector<Tensor*>&)> build;

  std::set<std::size_t> shaping = {};  // the inputs on whose values a shape has been found to depend
};

// Calls of one form differ only in numbers: extents, the strides of what is used in place, and shaping values.
struct Outline {
  Key form;
  Shape numbers;

  bool operator==(const Outline&) const = default;
};

struct Call {
  Program* program;
  std::span<const Input> inputs;
  std::vector<Shape> pitches = {};           // for each input and output, its strides if those are not row-major
  std::map<std::size_t, Array> values = {};  // of the shaping inputs, dense and on the host

  [[nodiscard]] Outline outline() const;

  // Gives the graph its inputs and outputs, with `sizes` in the place of the outline's numbers. Returns false if more
  // inputs have become shaping, and the graph is of no use.
  bool build(Graph& graph, const Sizes& sizes) const;
};

}  // namespace bitlathe::graph
