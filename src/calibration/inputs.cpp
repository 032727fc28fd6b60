#include "calibration/inputs.hpp"

#include <cmath>

namespace bitlathe::calibration {

std::vector<float> token_weights(Algebra& algebra, const ArrayView& residual) {
  std::vector<float> weights = algebra.row_dots(residual, residual);
  std::vector<float> sorted = weights;
  std::erase_if(sorted, [](float square) { return !(square > 0); });
  const auto middle = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, middle);
  for (float& weight : weights) weight = sorted.empty() ? 1 : std::sqrt(*middle / std::max(weight, *middle / 4));
  return weights;
}

Inputs::Inputs(LayerwiseModel& model, const LayerwiseModel::Use& use, const HiddenStates& states, std::size_t sublayer,
               std::span<const float> of_tokens)
    : algebra_(&model.algebra()), experts_(use.is_routed ? model.config().experts.count : 1) {
  for (const Chunk chunk : model.chunks(states)) {
    const ArrayView x = model.input_of(use.job, states, chunk, sublayer, false);
    const std::int64_t for_token = x.shape.size() == 3 ? x.shape[1] : 1;
    if (!x_.memory) x_ = algebra_->empty(x.dtype, {states.rows() * for_token, x.shape.back()});
    algebra_->copy(x, slice(x_.view, chunk.first * for_token, chunk.rows * for_token));
    if (use.is_routed) route(model, chunk, for_token, of_tokens);
  }
  for (std::int32_t row = 0; row < states.rows() && !use.is_routed; ++row) {
    experts_[0].rows.push_back(row);
    experts_[0].weights.push_back(use.is_normed ? 1 : of_tokens[row]);
  }
}

void Inputs::route(LayerwiseModel& model, Chunk chunk, std::int64_t rows_for_token, std::span<const float> of_tokens) {
  const std::int64_t top_k = model.config().experts.top_k;
  const auto ids = algebra_->downloaded<std::int32_t>(slice(model.arrays().expert_ids, 0, chunk.rows));
  const std::vector<float> shares = algebra_->downloaded(slice(model.arrays().expert_weights, 0, chunk.rows));
  for (std::int64_t i = 0, pair = chunk.first * top_k; i < std::ssize(ids); ++i, ++pair) {
    if (ids[i] < 0 || ids[i] >= std::ssize(experts_)) continue;
    experts_[ids[i]].rows.push_back(static_cast<std::int32_t>(pair * rows_for_token / top_k));
    experts_[ids[i]].weights.push_back(shares[i] * of_tokens[pair / top_k]);
  }
}

Statistics Inputs::statistics(std::int64_t expert) const {
  const std::int64_t at_once = algebra_->is_on_cpu() ? longest_sequence : 8 * longest_sequence;
  Statistics statistics(*algebra_, x_.view.shape[1]);
  const Array rows = algebra_->uploaded(experts_[expert].rows);
  const Array weights = algebra_->uploaded(experts_[expert].weights);
  for (std::int64_t first = 0; first < rows.view.shape[0]; first += at_once) {
    const Chunk some{first, std::min(at_once, rows.view.shape[0] - first)};
    statistics.add({x_.view, some.of(weights.view), some.of(rows.view)});
  }
  return statistics;
}

}  // namespace bitlathe::calibration
