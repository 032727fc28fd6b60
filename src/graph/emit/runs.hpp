// An axis cut into runs of neighbours. A GPU's thread moves a run at once wherever it lies together in memory.
#pragma once

#include "graph/graph.hpp"

namespace bitlathe::graph {

class Runs {
 public:
  static constexpr std::int64_t usual_width = 8;

  // Runs have one element if the axis is no multiple of `width`.
  explicit Runs(const Expr& whole, std::int64_t width = usual_width);

  [[nodiscard]] const Expr& run() const { return run_; }
  [[nodiscard]] const Expr& lane() const { return lane_; }
  [[nodiscard]] std::int64_t width() const { return extent_of(lane_).hint(); }

  // With the run and the lane in the place of the axis.
  [[nodiscard]] Expr cut(const Expr& expr) const;

  // The offset of the run's first element, if all of it follows that in one aligned vector of floats or signed bytes.
  [[nodiscard]] Expr start(const Tensor& tensor, const Expr& offset) const;

 private:
  Expr whole_;
  Expr lane_;
  Expr run_;
};

}  // namespace bitlathe::graph
