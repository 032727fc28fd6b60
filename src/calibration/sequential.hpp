// The second pass, which rounds the matrices in the order of their use. The text goes through the float model and the
// rounded one side by side, so each matrix sees the errors of all before it, and makes up for what it can.
#pragma once

#include "calibration/fusions.hpp"

namespace bitlathe::calibration {

// Rounds each fusion that has a job, at its rung, and hands it to `keep`. Gives the KL divergence on the held-out text.
// `progress` is called after each layer.
double round_in_sequence(LayerwiseModel& model, std::span<Fusion> fusions, const Text& text,
                         std::optional<Statistics> of_head, const std::function<void(const Weights&)>& keep,
                         const std::function<void()>& progress);

}  // namespace bitlathe::calibration
