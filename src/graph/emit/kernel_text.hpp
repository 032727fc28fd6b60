// Expressions as text in the tile language.
#pragma once

#include <array>

#include "graph/emit/runs.hpp"

namespace bitlathe::graph {

// A kernel with a hole for each number that may follow from a shape. So those of two shapes can be compared, and the
// numbers that differ made arguments. The sizes of its tiles are holes too, but always stay constants.
class KernelText {
 public:
  using Parameters = std::vector<std::pair<std::string, Expr>>;

  explicit KernelText(std::string library) : modules{{"F", "functions"}, {"L", std::move(library)}} {}

  std::string number(std::int64_t value);
  std::string numbers(const Shape& values);              // a tuple
  std::string tiling(const Shape& sizes);                // separated by commas
  std::string combiner(Function function, DType dtype);  // a reduction's function, a comma, and its identity

  // The name of the parameter that is all of the tensor's memory.
  std::string array(Tensor& tensor);

  // Each load in these has one index, as after `flattened`.
  void define(std::string_view name, const Parameters& parameters, const Expr& value);
  void define_store(const Parameters& parameters, Tensor& tensor, const Expr& offset);

  // For a whole run, with the expressions as they were before it was cut. The first does the loads that it can, and
  // returns a function of a lane and of `more`. The second takes a list of values.
  void define_run(std::string_view name, const Parameters& parameters, const Runs& runs, const Parameters& more,
                  const Expr& value);
  void define_run_store(const Parameters& parameters, const Runs& runs, Tensor& tensor, const Expr& offset);

  // These make `work`, of a class of the library, and call its `run` in each block.
  void add_cpu_grid(std::string_view work, std::string_view arguments);
  void add_gpu_grid(std::string_view work, std::string_view arguments, int threads, std::int64_t cluster = 1,
                    int resident = 1);

  // The file, with the numbers that are `open` as parameters after the arrays. A GPU's then takes `backwards`.
  [[nodiscard]] std::string source(const std::vector<bool>& open) const;

  std::map<std::string, std::string> modules;  // of kernels/graph, by what it calls them
  std::string form;
  Shape values;
  std::int64_t largest_index = 0;  // in size, of all that it computes
  std::vector<Tensor*> tensors;    // of its arrays

 private:
  std::string constant(const Expr& number);
  std::string place(Tensor& tensor, const Expr& offset);
  std::string spell(const Expr& expr);
  std::string value(const Expr& expr);
  std::string compute(const Expr& root, const Parameters& parameters);
  std::array<std::string, 2> compute_run(const Expr& root, const Parameters& parameters, const Runs& runs);

  std::vector<std::string> tilings_;
  std::map<Key, std::string> names_;
  bool has_direction_ = false;
};

inline std::string_view spelled(bool truth) { return truth ? "True" : "False"; }

// With each load's indices turned into its offset in memory.
Expr flattened(const Expr& expr);

}  // namespace bitlathe::graph
