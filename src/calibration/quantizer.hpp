// Quantizes a checkpoint's matrices: takes a text, measures their sensitivities, spends the bits, and rounds them.
#pragma once

#include "base/types/weight_source.hpp"
#include "bitlathe/llm.hpp"
#include "calibration/ladders.hpp"

namespace bitlathe::calibration {

struct Recipe {
  Ladder ladder;
  std::optional<double> bits = {};                  // the mean, at most. A ladder of one rung needs none.
  bool calibrates = true;                           // if the engine runs the model
  std::optional<std::vector<Token>> document = {};  // or else the model writes the text
  std::optional<std::int64_t> tokens = {};
  std::string device = {};  // empty: the best one present
  std::vector<std::string> ignore = {};
  std::function<void(std::size_t done, std::size_t count)> progress = {};
};

struct Outcome {
  std::int64_t tokens = 0;  // that it was calibrated on
  std::int64_t held_out_tokens = 0;
  std::optional<double> divergence = {};  // KL, on those
  std::string obstacle = {};              // to calibrating
};

using Keep = std::function<void(const std::string& module, const WeightSource& weight)>;

// Hands each weight to `keep` as soon as it is done, and holds only about a layer at a time.
Outcome quantize(const checkpoints::Checkpoint& checkpoint, const std::vector<Matrix>& matrices, const Recipe& recipe,
                 const Keep& keep);

}  // namespace bitlathe::calibration
