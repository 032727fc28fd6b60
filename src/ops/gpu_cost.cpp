// The cost model. The slowest of three things sets a plan's pace: memory, the work of the busiest multiprocessor, and
// the chain of one warp's steps. Times are microseconds, fitted to `bitlathe tune --json` on an H100.
#include <algorithm>
#include <cmath>

#include "ops/gpu_plan.hpp"
#include "support/integers.hpp"

namespace bitlathe {
namespace {

// A maximum that rises a little where two limits come close.
double slowest(double a, double b, double c, double sharpness) {
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness) + std::pow(c, sharpness), 1 / sharpness);
}

struct Schedule {
  Schedule(const GpuPlan& plan, const GpuProblem& problem)
      : tiles(plan.warps_n * plan.row_tiles), token_tiles(std::ceil(plan.tokens / 8.0)) {
    const Packing& packing = *problem.packing;
    const std::int64_t row_tiles = ceil_div(problem.rows, tile_rows);
    const double tile_size = 4.0 * packing.tile_words;
    const double by_registers = (plan.row_tiles * token_tiles >= 4 ? 16.0 : 32.0) / (plan.warps_n * plan.warps_k);
    const double by_memory =
        std::floor((problem.target->shared_limit + 1024.0) / (shared_size(plan, problem) + 1024.0));
    resident = plan.kernel == GpuPlan::warpgroups ? plan.resident : std::max(std::min(by_memory, by_registers), 1.0);

    // A cluster lies within one group of multiprocessors, so large ones leave some idle.
    const double for_clusters = resident > 1
                                    ? 0.97 * problem.processors
                                    : std::max(std::floor(0.91 * problem.processors / plan.split), 1.0) * plan.split;
    const double blocks = std::ceil(row_tiles / tiles) * plan.split * ceil_div(1 << problem.segment, plan.tokens);
    mean_blocks = blocks / (plan.split > 2 ? for_clusters : problem.processors);
    most_blocks = std::ceil(mean_blocks);
    waves = std::ceil(most_blocks / resident);
    steps = ceil_div(packing.k_tiles, plan.split * plan.warps_k);
    step_kib = (tiles * tile_size + (problem.int8_x ? 128.0 : 256.0) * plan.tokens) / 1024;
    memory = row_tiles * packing.k_tiles * tile_size / 3e6;
  }

  double tiles;  // of rows, in a block
  double token_tiles;
  double resident;
  double mean_blocks;  // for each multiprocessor
  double most_blocks;
  double waves;
  double steps;
  double step_kib;
  double memory;
};

double with_mma(const GpuPlan& plan, const Schedule& s) {
  const double blocks = 0.41 * s.most_blocks + 0.59 * std::max(s.mean_blocks, 1.0);
  const double busiest =
      blocks * s.steps * plan.warps_k * (s.tiles * (0.01444 + 0.01173 * s.token_tiles) + 0.00127 * s.step_kib);
  const double step = 0.607 / (plan.stages - 1) + plan.row_tiles * (0.142 + 0.0124 * s.token_tiles) +
                      0.00093 * s.step_kib / plan.warps_n;
  const double exchange =
      (plan.split > 1 ? 0.18 : 0) +
      s.waves * (0.459 * std::log2(plan.split) + 0.00078 * plan.warps_k * plan.row_tiles * s.token_tiles);
  const double no_overlap = 2 * s.most_blocks > s.resident ? 0.2 : 0;  // the next kernel finds no room to start in
  const double uneven = s.most_blocks > 1 && s.waves == 1 && plan.warps_n > 1 ? 0.265 * s.memory : 0;
  return slowest(s.memory, busiest, s.waves * (2.35 + s.steps * step), 3) + exchange + no_overlap + uneven;
}

double with_wgmma(const GpuPlan& plan, const Schedule& s) {
  const double busiest = s.most_blocks * s.steps * (s.tiles * (0.0286 + 0.00032 * plan.tokens) + 0.00133 * s.step_kib);
  const double step = 0.0172 + 1.64 / (plan.stages - 1) + plan.row_tiles * (0.0149 + 0.00014 * plan.tokens);
  const double exchange = plan.split > 1 ? 2.45 + 0.00617 * s.tiles * plan.tokens : 0;
  return slowest(s.memory, busiest, s.waves * s.steps * step, 4) + 0.54 + s.waves * (0.21 + exchange);
}

}  // namespace

double estimated_time(const GpuPlan& plan, const GpuProblem& problem) {
  return (plan.kernel == GpuPlan::warpgroups ? with_wgmma : with_mma)(plan, Schedule(plan, problem));
}

}  // namespace bitlathe
