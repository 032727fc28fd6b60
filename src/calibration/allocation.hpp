// Spends a budget of bits where they gain the most.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace bitlathe::calibration {

struct Rung {
  double size;
  double loss;
};

// A rung of each ladder, for a small total loss at a total size within the budget. No ladder's sizes may fall, and the
// first rungs must fit.
std::vector<std::size_t> allocate(std::span<const std::vector<Rung>> ladders, double budget);

}  // namespace bitlathe::calibration
