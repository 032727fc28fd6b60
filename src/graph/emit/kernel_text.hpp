// Expressions as text in the tile language.
#pragma once

#include <array>

#include "graph/emit/runs.hpp"

namespace bitlathe::graph {

inline constexpr std::int64_t most_on_gpu = (std::int64_t{1} << 31) - (1 << 16);  // its kernels count in int32

struct GpuGrid {
  std::int64_t most_blocks;  // over the segment
  int threads;
  std::int64_t cluster = 1;
  int resident = 1;
};

// A kernel's source. Each size that is not fixed becomes an argument.
class KernelText {
 public:
  using Parameters = std::vector<std::pair<std::string, Expr>>;

  explicit KernelText(std::string library) : modules{{"F", "functions"}, {"L", std::move(library)}} {}

  std::string number(const Size& value);
  std::string numbers(const Sizes& values);              // a tuple
  std::string combiner(Function function, DType dtype);  // a reduction's function, a comma, and its identity

  // The name of the parameter that is all of the tensor's memory.
  std::string array(Tensor& tensor);

  // Each load in these has one index, as after `flattened`.
  void define(std::string_view name, const Parameters& parameters, const Expr& value);
  // It works out all that it can, and returns a function of `more`. A C++ compiler would leave much of that in its
  // loop.
  void define_line(std::string_view name, const Parameters& parameters, const Parameters& more, const Expr& value);
  void define_store(const Parameters& parameters, Tensor& tensor, const Expr& offset);

  // Defines `update`, which combines the value with the element at that offset.
  void define_update(const Parameters& parameters, Tensor& tensor, const Expr& offset, const Expr& value,
                     Function combine, bool is_atomic);

  // For a whole run, with the expressions as they were before it was cut. The first does the loads that it can, and
  // returns a function of a lane and of `more`. The second takes a list of values.
  void define_run(std::string_view name, const Parameters& parameters, const Runs& runs, const Parameters& more,
                  const Expr& value);
  void define_run_store(const Parameters& parameters, const Runs& runs, Tensor& tensor, const Expr& offset);

  // These make `work`, of a class of the library, and call its `run` in each block.
  void add_cpu_grid(std::string_view work, std::string_view arguments);
  void add_gpu_grid(std::string_view work, std::string_view arguments, const GpuGrid& grid);

  // The file. Its parameters are the arrays and the sizes, and on a GPU then `backwards`. One that overlaps the kernel
  // before it waits for that only at its end, so that the next waits for both.
  [[nodiscard]] std::string source(bool overlaps) const;

  std::map<std::string, std::string> modules;  // of kernels/graph, by what it calls them
  Sizes sizes;
  std::optional<Size> beyond_gpus;  // an index that they cannot count to
  std::vector<Tensor*> tensors;     // of its arrays

 private:
  void note_index(const Size& bound);
  std::string constant(const Expr& number);
  std::string place(Tensor& tensor, const Expr& offset);
  std::string spell(const Expr& expr);
  std::string value(const Expr& expr);
  std::string compute(const Expr& root, const Parameters& parameters);
  std::array<std::string, 2> compute_run(const Expr& root, const Parameters& parameters, const Runs& runs);

  std::string body_;
  std::map<Key, std::string> names_;
  bool has_direction_ = false;
};

// The sizes of a tile, separated by commas.
std::string tiling(const Shape& sizes);

inline std::string_view spelled(bool truth) { return truth ? "True" : "False"; }

// With each load's indices turned into its offset in memory.
Expr flattened(const Expr& expr);

}  // namespace bitlathe::graph
