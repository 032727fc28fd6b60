// Which processors are here, and the target for each. The runtime and the probe both ask this.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "compiler/ir/target.hpp"

namespace bitlathe {

struct Hardware {
  std::string name;  // "cuda:0"
  std::string model;
  std::string architecture;  // as its compiler knows it: "sm_87" or "gfx1101"
  Target target;
  int processors = 1;
  std::int64_t cache_size = 0;  // of the last level, in bytes
  double bandwidth = 0;         // a CUDA card's peak, in bytes a second; 0 if it is not known
};

// 90 for "sm_90a" and for "compute_90".
int version_of(std::string_view architecture);

// Each follows BITLATHE_TARGET, and throws with the reason if it cannot. None makes a context.
const Target& cpu_target();
Hardware cuda_card(std::int64_t ordinal);
Hardware hip_card(std::int64_t ordinal);

// The target that BITLATHE_TARGET asks for, if any; or only if it is one of this family's.
const Target* forced_target();
const Target* forced_target(Family family);

// How well code that was built for one target suits a processor. The best comes first.
enum class Fit : std::uint8_t { exact, compatible, portable, none };
Fit fit_of(const Target& built, bool is_portable, const Target& actual, std::string_view architecture);

// PTX or SPIR-V. What only sm_90 has is of no use to any other card.
inline bool has_portable_form(const Target& target) {
  return target.has("spirv") || (target.family == Family::cuda && !target.has("sm_90a"));
}

}  // namespace bitlathe
