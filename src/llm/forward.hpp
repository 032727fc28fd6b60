#pragma once

#include "llm/cache_layout.hpp"
#include "llm/step.hpp"

namespace bitlathe::llm {

// All that a step's launches point at, beside the weights.
struct StepMemory {
  StepInputs inputs;
  StepArrays arrays;
  CacheLayout cache;
  std::optional<ArrayView> histories;
};

// The most rows in a QueryTile.
std::int64_t tile_rows(const Decoder& model);

// From the step's tokens to the next ones.
LaunchList step_launches(const Decoder& model, const StepShape& shape, const StepMemory& memory);

}  // namespace bitlathe::llm
