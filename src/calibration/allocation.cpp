#include "calibration/allocation.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <queue>

namespace bitlathe::calibration {
namespace {

constexpr std::size_t most_searched = 3;
constexpr double large_share = 0.02;  // of the budget

class Allocator {
 public:
  explicit Allocator(std::span<const std::vector<Rung>> ladders)
      : best(ladders.size()), ladders_(ladders), order_(ladders.size()), chosen_(ladders.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](std::size_t i) { return ladders[i][0].size; });
  }

  // A greedy choice goes wrong where one step takes much of the budget, as an embedding's does. So for the largest
  // few, every rung is tried. `left` is what the first rungs of the others leave.
  void search(std::size_t done, double left, double large) {
    if (done == std::min(most_searched, order_.size()) || ladders_[order_[done]].back().size < large)
      return climb(std::span(order_).subspan(done), left);
    const std::vector<Rung>& ladder = ladders_[order_[done]];
    for (std::size_t rung = 0; rung < ladder.size() && (rung == 0 || ladder[rung].size - ladder[0].size <= left);
         ++rung) {
      chosen_[order_[done]] = rung;
      search(done + 1, left - (ladder[rung].size - ladder[0].size), large);
    }
  }

  std::vector<std::size_t> best;

 private:
  struct Step {
    double gain;  // for each bit
    std::size_t ladder;
    std::size_t rung;

    auto operator<=>(const Step&) const = default;
  };

  [[nodiscard]] double cost(const Step& step) const {
    return ladders_[step.ladder][step.rung].size - ladders_[step.ladder][chosen_[step.ladder]].size;
  }

  // It may skip rungs.
  void offer_best_step(std::size_t number, double left) {
    const std::vector<Rung>& ladder = ladders_[number];
    Step found{0, number, 0};
    for (Step step{0, number, chosen_[number] + 1}; step.rung < ladder.size() && cost(step) <= left; ++step.rung) {
      step.gain = (ladder[chosen_[number]].loss - ladder[step.rung].loss) / std::max(cost(step), 1.0);
      if (step.gain > found.gain) found = step;
    }
    if (found.rung > 0) steps_.push(found);
  }

  void climb(std::span<const std::size_t> numbers, double left) {
    for (const std::size_t number : numbers) {
      chosen_[number] = 0;
      offer_best_step(number, left);
    }
    while (!steps_.empty()) {
      const Step step = steps_.top();
      steps_.pop();
      if (cost(step) <= left) {
        left -= cost(step);
        chosen_[step.ladder] = step.rung;
      }
      offer_best_step(step.ladder, left);
    }
    double loss = 0;
    for (std::size_t i = 0; i < chosen_.size(); ++i) loss += ladders_[i][chosen_[i]].loss;
    if (loss < least_loss_) std::tie(least_loss_, best) = std::pair(loss, chosen_);
  }

  std::span<const std::vector<Rung>> ladders_;
  std::vector<std::size_t> order_;  // from the largest
  std::vector<std::size_t> chosen_;
  std::priority_queue<Step> steps_;
  double least_loss_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::vector<std::size_t> allocate(std::span<const std::vector<Rung>> ladders, double budget) {
  double left = budget;
  for (const std::vector<Rung>& ladder : ladders) left -= ladder[0].size;
  Allocator allocator(ladders);
  allocator.search(0, left, large_share * budget);
  return allocator.best;
}

}  // namespace bitlathe::calibration
