// A product's part of a kernel's text: its axes fused to batch, rows, columns and depth, and how its operands are read.
#pragma once

#include "graph/kernel_text.hpp"
#include "graph/passes.hpp"

namespace bitlathe::graph {

class ProductWriter {
 public:
  struct Tile {
    std::int64_t height;
    std::int64_t breadth;
    std::int64_t step;  // along the depth
  };

  // The functions that it defines have `prefix` before their names.
  ProductWriter(Graph& graph, KernelText& kernel, Product product, const Settings& settings, std::string prefix = {});

  [[nodiscard]] Tile largest_tile() const;

  // On a CPU, the columns whose sums are in registers at once.
  [[nodiscard]] std::int64_t panel_width() const;

  // Halves one side while some processors would lack work, until it is `least` or under.
  void shrink(Tile& tile, std::int64_t Tile::* side, std::int64_t least) const;

  // For the class Product of kernels/model. It adds a constant operand to the graph, in the order in which it is read.
  std::string arguments(const Tile& tile);

  // A function of an element's batch, row and column, and then of `more`.
  void define(std::string_view name, const KernelText::Parameters& more, const Expr& value);

  // Defines `result` and `store`.
  void define_ending(const Group& group);

  [[nodiscard]] bool is_on_cpu() const { return facts_->target.family == Family::cpu; }

 private:
  [[nodiscard]] bool leaves_few_blocks(const Tile& tile) const;
  void split_depth(std::size_t inner_axes);
  [[nodiscard]] Expr at(const Expr& expr, const Expr& batch, const Expr& row, const Expr& column, const Expr& k) const;
  [[nodiscard]] Expr placed(const Expr& expr) const;
  [[nodiscard]] bool may_pack() const;
  Tensor& packed(std::int64_t width);
  std::string function(std::string_view name, const Expr& side, const Expr& operand);
  std::optional<std::string> matrix(const Expr& operand, const Exprs& first, const Exprs& second);
  std::string for_cpu(const Tile& tile);
  std::string for_gpu(const Tile& tile);

  Graph* graph_;
  KernelText* kernel_;
  Product product_;
  const Device::Facts* facts_;
  std::string prefix_;
  DType dtype_;  // of the operands
  Expr a_;
  Expr batch_ = graph_->fresh_axis(count_of(product_.batch));
  Expr row_ = graph_->fresh_axis(count_of(product_.rows));
  Expr column_ = graph_->fresh_axis(count_of(product_.columns));
  Expr outer_;
  Expr inner_;  // a run of the depth in memory
};

}  // namespace bitlathe::graph
