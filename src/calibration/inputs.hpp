#pragma once

#include "calibration/layerwise.hpp"

namespace bitlathe::calibration {

// How much each token counts, by the residual that a sublayer leaves. The next norm divides by that, so an error counts
// the less, the larger it is. Otherwise the few tokens with massive activations would decide all.
std::vector<float> token_weights(Algebra& algebra, const ArrayView& residual);

// What a matmul gets for a whole text, with the model's matrices as they are.
class Inputs {
 public:
  Inputs(LayerwiseModel& model, const LayerwiseModel::Use& use, const HiddenStates& states, std::size_t sublayer,
         std::span<const float> of_tokens);

  [[nodiscard]] Statistics statistics(std::int64_t expert) const;  // a dense matmul has only expert 0

 private:
  struct Tokens {
    std::vector<std::int32_t> rows;
    std::vector<float> weights;
  };

  void route(LayerwiseModel& model, Chunk chunk, std::int64_t rows_for_token, std::span<const float> of_tokens);

  Algebra* algebra_;
  Array x_;
  std::vector<Tokens> experts_;
};

}  // namespace bitlathe::calibration
