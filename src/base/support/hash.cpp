#include "base/support/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/support/text.hpp"

namespace bitlathe {

std::string hash(std::string_view bytes) {
  const XXH128_hash_t digest = XXH3_128bits(bytes.data(), bytes.size());
  return text("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace bitlathe
