// A weight as plain arrays, the same for every device. docs/checkpoints.md describes them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "base/types/scheme.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {

inline constexpr int own_version = 1;
inline constexpr std::array<std::string_view, 7> own_parts{"bitlathe", "codes",        "scales", "zeros",
                                                           "offsets",  "global_scale", "g_idx"};

// Throws if the setting's `version` is not one that this release reads.
void check_version(const Settings& setting, std::int64_t version);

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
