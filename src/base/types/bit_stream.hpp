// Bytes read as one long little-endian number, in which field i has the bits from i * bits on.
#pragma once

#include <cstddef>
#include <span>

#include "base/types/format.hpp"

namespace bitlathe {

// `bits` is 1 to 8, or an even number up to 16. Neither touches a byte after the last field's.
void read_fields(const std::byte* stream, int bits, std::span<Code> fields);
void write_fields(std::byte* stream, int bits, std::span<const Code> fields);

}  // namespace bitlathe
