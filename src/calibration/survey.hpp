// The first pass through the float model, which finds what must be known before anything is rounded.
//
// A sublayer's sensitivity is the KL divergence of a probe: a few tokens that have met its matrices coarsely rounded,
// with the statistics of other tokens, and all others in floats. Its fusions share that by the errors that each alone
// leaves in the residual. Losses of different fusions nearly add up, and grow with their weights' squared errors.
#pragma once

#include "calibration/fusions.hpp"

namespace bitlathe::calibration {

// Sets the sensitivity of each fusion that has a job and a choice. Gives the statistics of the head, if that has a
// fusion. `progress` is called after each layer.
std::optional<Statistics> survey(LayerwiseModel& model, std::span<Fusion> fusions, const Sequences& text,
                                 const std::function<void()>& progress);

}  // namespace bitlathe::calibration
