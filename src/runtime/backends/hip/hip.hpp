// AMD's runtime and compiler are opened at first use, so nothing of ROCm is needed to build or to import.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/device.hpp"

namespace bitlathe::hip {

std::unique_ptr<Device> open(std::int64_t ordinal);

// A code object for a card such as "gfx942": by the Clang that BITLATHE_HIP_CLANG names, or else by hiprtc where that
// is installed, or else by clang-19.
std::string compile(const std::string& source, const std::string& card);

// A number of a code object's notes, such as ".vgpr_count".
std::optional<std::int64_t> figure_in(std::string_view code, std::string_view key);

}  // namespace bitlathe::hip
