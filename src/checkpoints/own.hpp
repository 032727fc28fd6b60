// A weight as plain arrays, the same for every device. docs/checkpoints.md describes them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "base/types/scheme.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {

// A weight with sub-scales has version 2. Any other, and a file as a whole, has version 1.
inline constexpr int own_version = 1;
inline constexpr int two_level_version = 2;
// Version 1 let users give an array any name but those of its own parts, so a later part has our name in front.
inline constexpr std::string_view sub_scales_part = "bitlathe_sub_scales";
inline constexpr std::array<std::string_view, 8> own_parts{"bitlathe", "codes",        "scales", "zeros",
                                                           "offsets",  "global_scale", "g_idx",  sub_scales_part};

// Throws if the setting's `version` is not one that this release reads.
void check_version(const Settings& setting, std::int64_t version, int newest);

class OwnParts {
 public:
  OwnParts(const Shape& shape, Scheme scheme);

  // Threads may put different rows at once.
  void put(std::int64_t first_row, const Slab& slab) const;

  std::map<std::string, Array, std::less<>> arrays;  // by what follows the layer's name

 private:
  std::int64_t rows_;
  Scheme scheme_;
};

}  // namespace bitlathe::checkpoints
