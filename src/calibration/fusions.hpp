// Matrices that get one width, so that they can be multiplied as one: q, k and v; gate and up; or a layer's experts.
#pragma once

#include "calibration/ladders.hpp"
#include "calibration/layerwise.hpp"

namespace bitlathe::calibration {

struct Fusion {
  struct Member {
    Matrix matrix;
    std::vector<Scheme> ladder;
    std::int64_t expert = 0;  // if they are stored apart
  };

  // For the inputs of one expert, or of expert 0 where there are none.
  using StatisticsOf = std::function<Statistics(std::int64_t expert)>;

  [[nodiscard]] double weights() const;             // how many
  [[nodiscard]] double bits(std::size_t at) const;  // of all of them, at a rung
  [[nodiscard]] double error(std::size_t at) const;

  [[nodiscard]] Weights rounded_at(std::size_t at, Algebra& algebra, const StatisticsOf& statistics = {}) const;

  std::vector<Member> members;
  std::optional<std::size_t> job = {};     // of the model, if that reads them
  std::optional<double> sensitivity = {};  // KL divergence, over `error`
  std::size_t rung = 0;
};

// Of those that have a ladder. They are grouped by the model's jobs, and failing that by their names.
std::vector<Fusion> fusions_of(const std::vector<Matrix>& matrices, const Ladder& ladder, const LayerwiseModel* model);

// Null if it has none.
Fusion* fusion_of_job(std::span<Fusion> fusions, std::size_t job);

}  // namespace bitlathe::calibration
